"""Builds a dynamic graph, for every front end.

values    the tensors and scalars that stand for nodes, with Python's operators
recorder  adds one node at a time, and holds the inputs, outputs and current line
movement  ops under torch's names, made of those nodes
indexing  the same, for reads and updates of part of a tensor
ops       the same, for arithmetic and reductions; `Ops` has them all, and is `fd.ops`
source    finds the user's line
"""
