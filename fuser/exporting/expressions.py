"""A trace's `Expr`s: as JSON, and as a function. Their inputs are positions in one list."""

import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from concretize.errors import FormatError
from concretize.symbolic.expr import Expr, flatten, unflatten
from concretize.symbolic.operations import NAMESPACE
from concretize.symbolic.overlap import overlaps_itself
from concretize.symbolic.printing import Statements
from fuser.exporting.literals import decode_value, encode_value
from fuser.tracing.call_results import Measure
from fuser.tracing.entry import UNLIKE, define
from fuser.tracing.layouts import Probe, lies_in_format

_FUNCTIONS: dict[str, object] = {
    "overlaps itself": overlaps_itself,
    "lies in format": lies_in_format,
    "power": operator.pow,
    "repr": repr,
}
"""What a `python` node may call, besides a `Probe` and a `Measure`."""


def _encode_function(function: object) -> list[object]:
    from fuser.storage.calls import encode_call
    from fuser.storage.fusions import encode_fusion

    if isinstance(function, Probe):
        return ["probe", function.question, json.loads(encode_fusion(function.graph, "probe"))]
    if isinstance(function, Measure):
        call = function.call
        return ["measure", call.name, encode_call(call), encode_value(tuple(function.dtypes))]
    for name, known in _FUNCTIONS.items():
        if known is function:
            return [name]
    raise FormatError("it computes with NumPy on a size or a number that may vary")


def _decode_function(kind: str, *parts: Any) -> object:
    if kind in _FUNCTIONS:
        return _FUNCTIONS[kind]
    from fuser.storage.calls import decode_call
    from fuser.storage.fusions import decode_fusion

    if kind == "probe":
        question, graph = parts
        return Probe(decode_fusion(json.dumps(graph).encode())[0], question)
    name, call, stored = parts
    dtypes: tuple[torch.dtype | None, ...] = decode_value(stored)
    return Measure(decode_call(name, call, len(dtypes)), dtypes)


def encode_expressions(roots: Sequence[Expr]) -> dict[str, object]:
    rows, positions = flatten(roots)
    stored = [
        [op, args, _encode_function(attr) if op == "python" else encode_value(attr)]
        for op, args, attr in rows
    ]
    return {"rows": stored, "roots": positions}


def decode_expressions(stored: dict[str, Any]) -> list[Expr]:
    made = unflatten(
        (op, args, _decode_function(*attr) if op == "python" else decode_value(attr))
        for op, args, attr in stored["rows"]
    )
    return [made[position] for position in stored["roots"]]


def evaluator(
    tests: Sequence[Expr], results: Sequence[Expr] = ()
) -> Callable[[Sequence[object]], list[object] | int]:
    """It gives the results, or else the position of the first test that fails or raises."""
    lines, scope = ["test = 0"], {**NAMESPACE, "UNLIKE": UNLIKE}

    def keep(value: object) -> str:
        scope[name := f"constant{len(scope)}"] = value
        return name

    printer = Statements(lines.append, "given[{:d}]".format, keep)
    printer.expect([*tests, *results])
    for position, test in enumerate(tests):
        lines.append(f"if not ({printer.text(test)}): return test")
        lines.append(f"test = {position + 1}")
    lines.append(f"return [{', '.join(map(printer.text, results))}]")
    body = ["try:", *(f"    {line}" for line in lines), "except UNLIKE: return test"]
    return define("evaluate", ["def evaluate(given):", *(f"    {line}" for line in body)], scope)
