"""Library calls as JSON. A call's node has its op's name, such as `aten.convolution.default`.

An argument is null, a bool, a number, a string, a list, or an object that says what it is:
`{"operand": 0}`, `{"dtype": "float16"}`, `{"float": "-inf"}`.
"""

import base64
import math
from collections.abc import Mapping
from typing import Annotated, Any, NotRequired

import torch
from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import TypedDict

from concretize.errors import FormatError
from concretize.graph.calls import Argument, Held, LibraryCall, Slot, TensorLiteral, find_op
from concretize.graph.ir import MAX_NODES, MAX_RANK, dtype_name
from concretize.graph.preparations import COPIES, PREPARATIONS
from concretize.normalize.borrowing import VIEW_FOR
from fuser.storage.attributes import NotFinite, StoredType, encode
from fuser.torch_private.schemas import OpOverload, call_of, is_op, name_of, schema_of

_MAX_DEPTH = 2
STRICT = ConfigDict(strict=True, extra="forbid")
Position = Annotated[int, Field(ge=0, lt=MAX_NODES)]


def _device(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:
        raise ValueError(f"{name[:40]!r} is not a device") from None


def _member_of(kind: type) -> AfterValidator:
    members = {_name(x): x for x in vars(torch).values() if isinstance(x, kind)}

    def find(name: str) -> object:
        if name not in members:
            raise ValueError(f"{name[:40]!r} is not a {kind.__name__}")
        return members[name]

    return AfterValidator(find)


def _name(member: object) -> str:
    return str(member).removeprefix("torch.")


_Device = Annotated[str, AfterValidator(_device)]


@with_config(STRICT)
class _StoredCall(TypedDict):
    args: list[Any]
    kwargs: NotRequired[dict[str, Any]]
    pure: bool


@with_config(STRICT)
class _Slot(TypedDict):
    operand: Position
    preparations: NotRequired[Annotated[list[str], Field(max_length=len(PREPARATIONS))]]
    strides: NotRequired[Annotated[list[Position], Field(max_length=MAX_RANK)]]


@with_config(STRICT)
class _Tensor(TypedDict):
    dtype: StoredType
    shape: Annotated[list[Annotated[int, Field(ge=0, lt=2**63)]], Field(max_length=MAX_RANK)]
    device: _Device
    base64: str


def _slot(stored: _Slot) -> Slot:
    preparations, strides = stored.get("preparations", []), stored.get("strides", [])
    if unknown := [name for name in preparations if name not in PREPARATIONS]:
        raise ValueError(f"{unknown[0][:40]!r} is not a way to prepare an operand")
    if strides and preparations[-1:] != ["copy_with_gaps"]:
        raise ValueError("only `copy_with_gaps` takes strides")
    return Slot(stored["operand"], tuple(preparations), tuple(strides))


def _tensor(stored: Mapping[str, Any]) -> TensorLiteral:
    dtype, shape, device = stored["dtype"], tuple(stored["shape"]), stored["device"]
    data = base64.b64decode(stored["base64"], validate=True)
    size = math.prod(shape) * dtype.itemsize
    if len(data) != size or dtype_name(dtype).startswith(("qint", "quint")):
        raise ValueError("the data does not suit the shape and the type")
    return TensorLiteral(dtype, shape, data, device)


_Parts = Annotated[list[float | NotFinite], Field(min_length=2, max_length=2)]


@with_config(STRICT)
class _Tagged(TypedDict, total=False):
    """It has one of these keys."""

    float: NotFinite
    complex: Annotated[_Parts, AfterValidator(lambda parts: complex(*parts))]
    dtype: StoredType
    device: _Device
    layout: Annotated[str, _member_of(torch.layout)]
    memory_format: Annotated[str, _member_of(torch.memory_format)]
    tensor: Annotated[_Tensor, AfterValidator(_tensor)]


_CALL, _TAGGED = TypeAdapter(_StoredCall), TypeAdapter[Any](_Tagged)
_SLOT = TypeAdapter[Any](Annotated[_Slot, AfterValidator(_slot)])


def _encoded(argument: Argument) -> object:
    match argument:
        case tuple():
            return list(map(_encoded, argument))
        case Slot(operand, preparations, strides):
            extras = {"preparations": preparations, "strides": strides}
            return {"operand": operand} | {key: value for key, value in extras.items() if value}
        case TensorLiteral(dtype, shape, data, device):
            facts = {"dtype": dtype_name(dtype), "shape": shape, "device": str(device)}
            return {"tensor": facts | {"base64": base64.b64encode(data).decode()}}
        case float() if not math.isfinite(argument):
            return {"float": encode(argument)}
        case complex():
            return {"complex": [encode(argument.real), encode(argument.imag)]}
        case torch.dtype() | torch.device() | torch.layout() | torch.memory_format():
            return {type(argument).__name__: _name(argument)}
    assert not isinstance(argument, Held), "such a graph is refused before it is written"
    return argument


def encode_call(call: LibraryCall) -> dict[str, object]:
    kwargs = {name: _encoded(argument) for name, argument in call.kwargs}
    return {
        "args": _encoded(call.args),
        **({"kwargs": kwargs} if kwargs else {}),
        "pure": call.pure,
    }


def _decoded(stored: Any, depth: int = 0) -> Argument:
    argument: Argument = stored
    if isinstance(stored, list):
        if depth == _MAX_DEPTH:
            raise FormatError("an argument's lists are nested too deeply.")
        argument = tuple(_decoded(item, depth + 1) for item in stored)
    elif isinstance(stored, dict) and "operand" in stored:
        argument = _SLOT.validate_python(stored)
    elif isinstance(stored, dict):
        if len(stored) != 1:
            raise FormatError("an argument that is an object has one key.")
        (argument,) = _TAGGED.validate_python(stored).values()
    return argument


def is_call_name(name: str) -> bool:
    parts = name.split(".")
    return len(parts) == 3 and all(part.isascii() and part.isidentifier() for part in parts)


def _registered(name: str, in_plan: bool) -> OpOverload:
    try:
        op = find_op(name)
    except (AttributeError, RuntimeError):
        op = None
    if not is_op(op):
        raise FormatError(
            f"it calls `{name[:200]}`, which this process has not registered. Import the module "
            "that defines the op first."
        )
    schema = schema_of(op)
    if (
        (schema.views and not (in_plan and name in VIEW_FOR.values()))
        or not schema.dispatched
        or (op.namespace, name_of(op)) == ("aten", "from_file")
    ):
        raise FormatError(f"it calls `{name}`, which does not compute new tensors.")
    return op


def decode_call(name: str, attrs: object, operands: int, *, in_plan: bool = False) -> LibraryCall:
    """Raises `FormatError`, or pydantic's `ValidationError`."""
    op, stored = _registered(name, in_plan), _CALL.validate_python(attrs)
    names, args = schema_of(op).names, list(map(_decoded, stored["args"]))
    kwargs = {key: _decoded(argument) for key, argument in stored.get("kwargs", {}).items()}
    if len(args) > len(names) or not kwargs.keys() <= set(names[len(args) :]):
        raise FormatError(f"{name} takes the arguments {list(names)}.")
    call = call_of(op, args, kwargs, stored["pure"])
    if call.arity > operands:
        raise FormatError(f"{name} is given {operands} operands, but uses {call.arity}.")
    if not all(slot.preparations and slot.preparations[-1] in COPIES for slot in call.written):
        raise FormatError(f"{name} writes an operand, so it must be given a copy.")
    return call
