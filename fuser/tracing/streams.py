"""Calls that order work on a GPU. No plan can hold them: it has its own order, on one stream."""

import torch

_FUNCTIONS = (
    *(torch.cuda.synchronize, torch.cuda.stream, torch.cuda.set_stream, torch.cuda.StreamContext),
    *(torch.accelerator.synchronize, torch.accelerator.set_stream),
)
_IDS = frozenset(map(id, _FUNCTIONS))
_KINDS = (torch.Stream, torch.Event, torch.cuda.Event)


def orders_work(callee: object, arguments: list[object]) -> bool:
    """A method's arguments begin with its receiver."""
    return id(callee) in _IDS or any(issubclass(type(argument), _KINDS) for argument in arguments)
