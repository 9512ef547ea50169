"""The ways to run one function."""

import types

import torch


def _jit(function):
    import fuser  # here, so that a cold start counts it against this contender alone

    return fuser.jit(function)


def _compiler(**settings):
    return lambda function: torch.compile(function, fullgraph=True, **settings)


CONTENDERS = {
    "eager": lambda function: function,
    "inductor": _compiler(dynamic=True),
    "inductor_static": _compiler(dynamic=False),
    "fuser": _compiler(backend="fuser", dynamic=True),
    "fuser_jit": _jit,
}


def own_copy(function):
    """Each contender gets its own code object, so none pays for another's Dynamo guards."""
    return types.FunctionType(
        function.__code__.replace(), function.__globals__, closure=function.__closure__
    )


def prepare(contender, function):
    return CONTENDERS[contender](own_copy(function))
