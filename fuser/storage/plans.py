"""A plan as JSON.

A value is null, a bool, an int, a string, or a list that starts with the name of its type:
`["Pointer", 3, ["Expr", 17]]`. Expressions and kernels are in tables, since steps share them. Every
record and enum of the plan's and the kernel's IR is stored this way, so a new one needs no code.

A plan is a cache of its graph, so only the version that wrote one reads it. Like a bundle, it says
what to run on raw memory, and is to be loaded only if trusted.
"""

import json
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import torch

from codegen.kernel import ir as kernel_ir
from codegen.kernel.ir import Kernel
from codegen.plan import ir as plan_ir
from codegen.plan.ir import Invoke, Plan
from codegen.plan.verify import verify
from concretize import errors
from concretize.errors import CompileError, FormatError
from concretize.graph.calls import LibraryCall, python_in
from concretize.graph.ir import dtype_name
from concretize.symbolic.expr import Expr, fold
from fuser.storage.attributes import DTYPES_BY_NAME
from fuser.storage.version import code_version

_FORMAT = "fuser plan"
_CLASSES = {
    value.__name__: value
    for module in (errors, kernel_ir, plan_ir)
    for value in vars(module).values()
    if isinstance(value, type) and value.__module__.startswith(("codegen.", "concretize."))
}
_LEAVES: dict[type, tuple[Callable[[Any], str], Callable[[str], object]]] = {
    float: (float.hex, float.fromhex),
    bytes: (bytes.hex, bytes.fromhex),
    torch.dtype: (dtype_name, DTYPES_BY_NAME.__getitem__),
    type: (lambda error: error.__name__, _CLASSES.__getitem__),
}
"""How each type that has no parts becomes a string, and back."""
_READERS = {kind.__name__: read for kind, (_, read) in _LEAVES.items()}


class _Encoder:
    def __init__(self) -> None:
        self.expressions: list[object] = []
        self.kernels: dict[Kernel, int] = {}
        self._rows: dict[Expr, int] = {}

    def _row(self, part: Expr, operands: list[int]) -> int:
        self.expressions.append([part.op, operands, self.value(part.attr)])
        return len(self.expressions) - 1

    def record(self, value: Any) -> list[object]:
        parts = [getattr(value, f.name) for f in fields(value)] if is_dataclass(value) else value
        return [type(value).__name__, *map(self.value, parts)]

    def value(self, value: object) -> object:
        """It goes as deep as the IR's types nest, whatever the size of the plan."""
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind in _LEAVES:
            return [kind.__name__, _LEAVES[kind][0](value)]
        match value:
            case torch.device():  # as in a call, so that one pass can rename them all
                return {"device": str(value)}
            case Expr():
                return ["Expr", *fold([value], self._row, self._rows)]
            case Kernel():
                return ["kernel", self.kernels.setdefault(value, len(self.kernels))]
            case Invoke(call) if reason := python_in(call):
                raise FormatError(f"this plan cannot be saved: {reason}.")
            case LibraryCall():
                from fuser.storage.calls import encode_call

                return ["call", value.name, encode_call(value), value.arity]
            case Enum():
                return [kind.__name__, value.name]
        if kind is tuple or _CLASSES.get(kind.__name__) is kind:
            return self.record(value)
        raise FormatError(f"this plan cannot be saved: it holds a {kind.__name__}.")


class _Decoder:
    def __init__(self, document: dict[str, Any]) -> None:
        self._expressions: list[Expr] = []
        for op, operands, attr in document["expressions"]:
            args = tuple(self._expressions[row] for row in operands)
            self._expressions.append(Expr(op, args, self.value(attr)))
        self._kernels = list(map(self.value, document["kernels"]))

    def value(self, stored: Any) -> Any:
        if not isinstance(stored, list):
            return torch.device(stored["device"]) if isinstance(stored, dict) else stored
        name, *parts = stored
        if name in _READERS:
            return _READERS[name](*parts)
        match name:
            case "Expr":
                return self._expressions[parts[0]]
            case "kernel":
                return self._kernels[parts[0]]
            case "call":
                from fuser.storage.calls import decode_call  # pydantic is slow to import

                return decode_call(*parts, in_plan=True)
            case "tuple":
                return tuple(map(self.value, parts))
        kind = _CLASSES[name]
        return kind[parts[0]] if issubclass(kind, Enum) else kind(*map(self.value, parts))


def encode_plan(plan: Plan) -> str:
    encoder = _Encoder()
    stored = encoder.value(plan)
    tables = {
        "kernels": [*map(encoder.record, encoder.kernels)],
        "expressions": encoder.expressions,
    }
    return json.dumps({"format": _FORMAT, "version": code_version(), **tables, "plan": stored})


def decode_plan(text: str) -> Plan:
    try:
        document = json.loads(text)
        if document["format"] != _FORMAT:
            raise FormatError("this is not a saved plan.")
        if document["version"] != code_version():
            raise FormatError("this plan was saved by another version of fuser. Build it again.")
        return verify(_Decoder(document).value(document["plan"]))
    except FormatError:
        raise
    except (AttributeError, CompileError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"this saved plan is damaged: {error!r:.200}") from error
