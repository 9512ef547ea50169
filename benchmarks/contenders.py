"""The ways to run one function."""

import types

import torch


def _jit(function):
    import fuser  # here, so that a cold start counts it against this contender alone

    return fuser.jit(function)


CONTENDERS = {
    "eager": lambda function: function,
    "inductor": lambda function: torch.compile(function, dynamic=True),
    "inductor_static": lambda function: torch.compile(function, dynamic=False),
    "fuser": lambda function: torch.compile(function, backend="fuser", dynamic=True),
    "fuser_jit": _jit,
}


def prepare(contender, function):
    """Each contender gets its own code object, so none pays for another's Dynamo guards."""
    own = types.FunctionType(
        function.__code__.replace(), function.__globals__, closure=function.__closure__
    )
    return CONTENDERS[contender](own)
