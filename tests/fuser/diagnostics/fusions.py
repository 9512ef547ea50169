"""Small fusions whose inputs have names, for tests that read explanations."""

import inspect

import torch

import fuser


def define(body, **inputs):
    """Each input is a rank, or `int`. `body` takes the definition, then the inputs."""
    with fuser.FusionDefinition(name=body.__name__) as fd:
        values = [
            fd.define_scalar(dtype=torch.int64, name=name)
            if rank is int
            else fd.define_tensor([-1] * rank, name=name)
            for name, rank in inputs.items()
        ]
        if (result := body(fd, *values)) is not None:
            fd.add_output(result)
    return fd


def window():
    def window(fd, scores, first, last):
        return fd.ops.softmax(scores[:, first:last], -1)

    return define(window, scores=2, first=int, last=int)


def events_of(function, *args):
    with fuser.watch() as report:
        function(*args)
    return report.events


def values_of(change):
    return {value.name: (value.old, value.new) for value in change.values}


def this_line():
    return inspect.currentframe().f_back.f_lineno


def holds(reuse, **scope):
    """Evaluates a stated condition, as a user might."""
    try:
        for name, expression in reuse.where.items():
            scope[name] = eval(expression, scope)
        return eval(reuse.condition, scope)
    except ZeroDivisionError:
        return False
