"""What autograd keeps on a tensor from before a call, or until after it. A stand-in cannot show or
change that, so a function that touches it runs eagerly."""

from collections.abc import Sequence, Set

from fuser.torch_private.names import TENSOR_HISTORY
from fuser.torch_private.tensors import base_of
from fuser.tracing.tensor import Traced, refusal

_HISTORY = ("grad_fn", "is_leaf", "retains_grad", *TENSOR_HISTORY)
_MARKS = ("detach_", "register_hook")


def reads_history(attribute: str, users_names: Set[str]) -> bool:
    """Of an input. Torch's own code may read these, since it asks about the graph being traced."""
    return attribute in _HISTORY and attribute in users_names


def _flag(args: Sequence[object], kwargs: dict[str, object]) -> bool:
    return bool((*args[1:], *kwargs.values(), True)[0])


def marks(method: str, x: Traced, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    """Whether a method of the input `x` leaves it changed for the caller's autograd."""
    if method == "requires_grad_":
        return _flag(args, kwargs) != x.requires_grad
    return method in _MARKS


def needs_real_leaf(method: str, x: Traced) -> bool:
    """Whether a method that `marks` the input `x` would raise on its stand-in, which is no leaf."""
    return method == "detach_" or (method == "requires_grad_" and x.requires_grad)


def is_new_leaf(result: Traced) -> bool:
    """Whether the caller could find a gradient in the `grad` of a result that is no input."""
    try:
        return result.requires_grad and result.is_leaf and base_of(result) is None
    except RuntimeError as error:  # eager returns it, and raises this when its history is used
        raise refusal(
            "jit cannot return a part of `unbind` or `split` that needs a gradient, once its whole "
            "has been written. Return a `clone`"
        ) from error
