"""The `torch.compile` backend. Dynamo imports it through the entry point named `fuser`."""

from fuser.backend.compiler import compile_graph

__all__ = ["compile_graph"]
