"""Shapes with their branches left in, against those that the walk decides."""

import random

import torch

from concretize.graph.ops import OPS
from concretize.symbolic.expr import evaluate
from concretize.symbolic.symbols import Definition, Symbols
from concretize.walk.open_shapes import OpenShapes
from tests.fuzz.check import calls
from tests.fuzz.generate import generate


def _open_shapes(graph, inputs):
    """Of the outputs that are tensors. The inputs give the symbols values, but decide nothing."""
    symbols = Symbols()
    rules, found = OpenShapes(symbols), []
    numbers = {spec.node: number for number, spec in enumerate(graph.inputs)}
    for position, node in enumerate(graph.nodes):
        operands, number = [found[arg] for arg in node.args], numbers.get(position)
        if node.op == "input" and node.rank is None:
            value = symbols.define(Definition("scalar", (), number), inputs[number], "n")
        elif node.op == "input":
            sizes = enumerate(inputs[number].shape)
            value = tuple(
                symbols.define(Definition("size", (), (number, a)), n, "n") for a, n in sizes
            )
            for size in value:
                symbols.facts.narrow(size, 0)
        elif node.op == "constant":
            value = None if node.attrs.value is None else symbols.number(node.attrs.value)
        elif node.op == "size":
            value = operands[0][node.attrs.axis]
        elif node.op == "scalar":
            floats = any(graph.nodes[arg].dtype is torch.float64 for arg in node.args)
            apply = symbols.apply if floats else symbols.apply_to_integers
            value = apply(node.attrs.function, *operands)
        else:
            value = None if OPS[node.op].family == "require" else rules.of(node, operands)
        found.append(value)
    shapes = [found[node] for node in graph.outputs if graph.nodes[node].rank is not None]
    return [[symbols.expr(extent) for extent in shape] for shape in shapes]


def test_the_shapes_found_in_one_call_hold_in_every_other():
    compared = 0
    for seed in range(150):
        program = generate(random.Random(seed), 8)
        fd = program.define()
        runs = [run for run in calls(program, seed, large=0) if not run.failure]
        if runs:
            shapes = _open_shapes(fd.concretize(runs[0].inputs).dynamic, runs[0].inputs)
        for run in runs[1:]:
            outputs = [run.values[value.name] for value in program.outputs]
            expected = [list(x.shape) for x in outputs if torch.is_tensor(x)]
            assert [evaluate(shape, run.inputs) for shape in shapes] == expected, seed
            compared += len(expected)
    assert compared > 200
