"""What outlives a process. Nothing here unpickles or evaluates what it reads.

fusions    a dynamic graph as JSON
attributes the attributes of its ops
calls      its calls to torch's ops
plans      a plan as JSON
entries    one compiled kernel as checksummed bytes
disk       the folder of entries that processes share
claims     which process writes an entry
bundles    many entries as one file
files      writing a file whole or not at all
version    the digest of fuser's own code, for keys
"""
