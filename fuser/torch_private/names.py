"""The private modules and attributes that `jit` must know by name, to follow what code reads."""

COMPILER_MODULES = ("torch._dynamo", "torch._inductor")
COMPILER_WRAPPERS = ("torch._dynamo.eval_frame", "torch._dynamo.external_utils")
"""The parts of the compiler that only pass a call on to the user's function."""
OP_MODULES = ("torch._tensor", "torch._ops", "torch._library", "torch._refs", "torch._decomp")
"""Python that stands between a tensor's method, or an op, and the dispatcher."""
MEMBER_GROUPS = ("_parameters", "_buffers", "_modules")
"""The dicts that a module's `__getattr__` looks in."""
BACKWARD_HOOKS = "_backward_hooks"
"""The attribute in which a tensor keeps its hooks."""
TENSOR_HISTORY = ("_base", "_version")
"""What a tensor is a view of, and how often it has been written."""
SET_GRAD_ENABLED = "_set_grad_enabled"
"""What a torch function mode sees of `no_grad` and `enable_grad`."""
