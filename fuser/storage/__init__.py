"""What outlives a process. Nothing here unpickles or evaluates what it reads.

fusions    a dynamic graph as JSON
entries    one compiled kernel as checksummed bytes
disk       the folder of entries that processes share
claims     which process writes an entry
bundles    many entries as one file
version    the digest of fuser's own code, for keys
"""
