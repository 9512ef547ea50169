"""`FUSER_CHECK` for the backend. The oracle is Dynamo's graph, which calls eager's functions."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch.fx import Node

from concretize.errors import UNKNOWN_SOURCE
from fuser.backend.nodes import source_of
from fuser.backend.options import Options
from fuser.settings import settings
from fuser.torch_private.compiler import dynamo
from fuser.torch_private.compiler.eager import eager_forward

P = ParamSpec("P")
Runner = Callable[..., Any]


def checkable(compile_graph: Callable[P, Runner]) -> Callable[P, Runner]:
    @functools.wraps(compile_graph)
    def compile_and_check(*args: P.args, **kwargs: P.kwargs) -> Runner:
        run = compile_graph(*args, **kwargs)
        if not settings().check:
            return run
        given: Any = kwargs
        return _with_check(args[0], run, Options.parse(given.get("mode"), given.get("options")))

    return compile_and_check


def _with_check(module: Any, compiled: Runner, options: Options) -> Runner:
    from fuser.checking.compare import Checked, Ran, check
    from fuser.checking.copies import Copies

    name, inputs = dynamo.frame_name(), dynamo.input_names(module)
    nodes, eager = module.graph.output_node().args[0], eager_forward(module)
    outputs = [f"output {n} (`{getattr(node, 'name', node)}`)" for n, node in enumerate(nodes)]
    lines = {
        label: source_of(node) for label, node in zip(outputs, nodes) if isinstance(node, Node)
    }
    for label, node in zip(inputs, module.graph.find_nodes(op="placeholder")):
        for user in list(node.users)[:1]:
            lines[f"`{label}` after the call"] = lines[f"the gradient of `{label}`"] = source_of(
                user
            )
    known = (line for line in map(source_of, module.graph.nodes) if line != UNKNOWN_SOURCE)
    source = next(known, UNKNOWN_SOURCE)

    def enter(*arguments: Any) -> object:
        def run(copies: Copies, eagerly: bool) -> Ran:
            given = [copies.of(argument) for argument in arguments]
            results = (eager if eagerly else compiled)(*given)
            written = {f"`{label}` after the call": x for label, x in zip(inputs, given)}
            tensors = {label: x for label, x in written.items() if isinstance(x, torch.Tensor)}
            return Ran(dict(zip(outputs, results)), tensors)

        generators = [x for x in arguments if isinstance(x, torch.Generator)]
        held = dict([*module.named_parameters(), *module.named_buffers()])
        named = dict(zip(inputs, arguments))
        check(Checked(name, source, named, held, generators, run, options.fuse_random, lines))
        return compiled(*arguments)

    vars(enter).update(getattr(compiled, "__dict__", {}))
    return enter
