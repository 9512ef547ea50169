"""Every use of torch's private API, so that a new release of torch is checked in one place.

schemas    what an op takes, writes and returns
tensors    what a tensor does not say in public, and a tensor with no data
modes      the dispatcher's state, and a mode that sees every op
sym_nodes  what C++ asks of a symbolic number
pytree     flattening nested arguments
names      the private modules and attributes that `jit` must know by name
host       the fast paths that plans call
compiler   Dynamo and AOTAutograd. Only this folder imports them, or SymPy, which takes seconds
"""
