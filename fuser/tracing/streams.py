"""Calls that order work on a GPU. No plan can hold them: it has its own order, on one stream."""

import torch

_FUNCTIONS = (
    *(torch.cuda.synchronize, torch.cuda.stream, torch.cuda.set_stream, torch.cuda.StreamContext),
    *(torch.accelerator.synchronize, torch.accelerator.set_stream),
)


def orders_work(callee: object, arguments: list[object]) -> bool:
    """A method's arguments begin with its receiver."""
    kinds = (torch.Stream, torch.Event, torch.cuda.Event)
    is_given_one = any(issubclass(type(argument), kinds) for argument in arguments)
    return is_given_one or any(callee is function for function in _FUNCTIONS)
