"""Saved fusions. A file is replayed through the graph builder, so the op table checks it."""

import json
import os
from typing import Annotated, Any, NotRequired

import torch
from pydantic import Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from concretize.errors import UNKNOWN_SOURCE, FormatError, FuserError, SavedSource, Source, located
from concretize.graph.builder import GraphBuilder
from concretize.graph.calls import python_in
from concretize.graph.ir import MAX_NODES, MAX_RANK, OPAQUE, Device, Graph
from concretize.graph.ops import OPS, PLACED
from fuser.storage.attributes import Text, attribute_types, encode
from fuser.storage.calls import STRICT, Position, decode_call, encode_call, is_call_name
from fuser.storage.files import replacing

FORMAT, VERSION = "fuser.fusion", 1
MAX_BYTES = 128 << 20

_MANY = Field(max_length=MAX_NODES, fail_fast=True)
_Size = Annotated[int, Field(ge=-1, lt=2**63)]
_Device = Annotated[str, Field(pattern=r"^(cpu|meta|opaque|cuda:[1-9]?[0-9])$")]
_NONE = ("constant", (), (None,))
"""The node that stands for an operand that was left out."""


@with_config(STRICT)
class _Source(TypedDict):
    file: Text
    line: Annotated[int, Field(ge=0, lt=2**31)]


@with_config(STRICT)
class _Node(TypedDict):
    op: Text
    args: NotRequired[Annotated[list[Position], _MANY]]
    attrs: NotRequired[dict[str, object]]
    source: NotRequired[Position]
    name: NotRequired[Text]
    shape: NotRequired[Annotated[list[_Size], Field(max_length=MAX_RANK)]]
    device: NotRequired[_Device]


@with_config(STRICT)
class _Write(TypedDict):
    input: Position
    node: Position
    source: NotRequired[Position]


@with_config(STRICT)
class _Fusion(TypedDict):
    format: str
    version: int
    name: Text
    sources: Annotated[list[_Source], _MANY]
    nodes: Annotated[list[_Node], _MANY]
    outputs: Annotated[list[Position], _MANY]
    writes: Annotated[list[_Write], _MANY]


_FUSION, _ANY = TypeAdapter(_Fusion), TypeAdapter[Any](Any)


def check_storable(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op == "call" and (reason := python_in(node.attrs.call)):
            message = f"cannot save this fusion: {reason}, and a saved fusion holds no Python."
            raise FormatError(located(message, node.source))


def _document(graph: Graph, name: str) -> dict[str, object]:
    sources: dict[Source, int] = {}

    def at(source: Source) -> dict[str, int]:
        known = source != UNKNOWN_SOURCE
        return {"source": sources.setdefault(source, len(sources))} if known else {}

    check_storable(graph)
    inputs = {spec.node: spec for spec in graph.inputs}
    nodes = []
    for position, node in enumerate(graph.nodes):
        stored: dict[str, object] = {"op": node.op}
        if position in inputs:
            _, label, shape = inputs[position]
            stored |= {"name": encode(label)} | ({} if shape is None else {"shape": shape})
        if node.args:
            stored["args"] = node.args
        if node.op == "call":
            stored |= {"op": node.attrs.call.name, "attrs": encode_call(node.attrs.call)}
        elif node.attrs:
            stored["attrs"] = dict(zip(attribute_types(node.op), map(encode, node.attrs)))
        if node.op in PLACED and node.device is not None:
            stored["device"] = "opaque" if node.device is OPAQUE else str(node.device)
        nodes.append(stored | at(node.source))
    writes = [{"input": w.input, "node": w.node, **at(w.source)} for w in graph.writes]
    return {
        "format": FORMAT,
        "version": VERSION,
        "name": encode(name),
        "sources": [{"file": s.place.rpartition(":")[0], "line": s.line} for s in sources],
        "nodes": nodes,
        "outputs": graph.outputs,
        "writes": writes,
    }


def _one_item_a_line(value: object) -> str:
    if not (isinstance(value, list) and value):
        return json.dumps(value)
    return "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"


def encode_fusion(graph: Graph, name: str) -> bytes:
    fields = [f'  "{k}": {_one_item_a_line(v)}' for k, v in _document(graph, name).items()]
    data = ("{\n" + ",\n".join(fields) + "\n}\n").encode()
    if len(data) > MAX_BYTES:
        raise FormatError(f"cannot save this fusion: it takes over {MAX_BYTES >> 20} MB.")
    return data


def save(graph: Graph, name: str, path: str | os.PathLike[str]) -> None:
    data = encode_fusion(graph, name)
    with replacing(path) as file:
        file.write(data)


def _problem(error: ValidationError, *within: str) -> FormatError:
    first = error.errors(include_url=False, include_input=False)[0]
    place = ".".join([*within, *(ascii(str(part)[:40])[1:-1] for part in first["loc"])])
    return FormatError(f"`{place}`: {first['msg']}." if place else f"{first['msg']}.")


def _read(path: str | os.PathLike[str]) -> bytes:
    with open(path, "rb") as file:
        oversized = os.fstat(file.fileno()).st_size > MAX_BYTES
        data = b"" if oversized else file.read(MAX_BYTES + 1)  # a pipe has no size
    if oversized or len(data) > MAX_BYTES:
        raise FormatError(f"it is larger than {MAX_BYTES >> 20} MB, the limit for a saved fusion.")
    return data


def _validated(data: bytes) -> _Fusion:
    try:
        document = _ANY.validate_json(data.decode(json.detect_encoding(data)))
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise FormatError(f'it is not a saved fusion, which has "format": "{FORMAT}".')
        if document.get("version", VERSION) != VERSION:
            version = ascii(document["version"])[:40]
            raise FormatError(f"it has version {version}, and this fuser reads version {VERSION}.")
        return _FUSION.validate_python(document)
    except UnicodeDecodeError:
        raise FormatError("it is not a saved fusion, which is JSON text.") from None
    except ValidationError as error:
        raise _problem(error) from None


def _attributes(op: str, stored: dict[str, object]) -> tuple[Any, ...]:
    if op == "call" or op not in OPS:
        raise FormatError(f"{op[:40]!r} is not an op that a saved fusion can hold.")
    types = attribute_types(op)
    if stored.keys() != types.keys():
        raise FormatError(f"{op} takes the attributes {list(types)}.")
    values = []
    for name, adapter in types.items():
        try:
            values.append(adapter.validate_python(stored[name]))
        except ValidationError as error:
            raise _problem(error, "attrs", name) from None
    return tuple(values)


def _device(name: str | None) -> Device:
    return None if name is None else OPAQUE if name == "opaque" else torch.device(name)


def _add(builder: GraphBuilder, node: _Node, source: Source) -> None:
    op, args = node["op"], node.get("args", [])
    device = _device(node.get("device"))
    if is_call_name(op):
        try:
            call = decode_call(op, node.get("attrs"), len(args))
        except ValidationError as error:
            raise _problem(error, "attrs") from None
        builder.add("call", args, (call,), source)
        return
    attrs = _attributes(op, node.get("attrs", {}))
    if op == "input":
        (dtype, rank), shape = attrs, tuple(node["shape"]) if "shape" in node else None
        if args or "name" not in node or rank != (None if shape is None else len(shape)):
            raise FormatError("an input has a name, no operands, and a size for each axis.")
        builder.input(node["name"], dtype, shape, source, device)
        return
    try:
        builder.add(op, args, attrs, source, device)
    except FuserError:
        raise
    except (ValueError, IndexError):  # the rules unpack their operands
        raise FormatError(f"{op} cannot take {len(args)} operands.") from None


def _replay(fusion: _Fusion) -> GraphBuilder:
    builder = GraphBuilder()
    sources = [SavedSource(source["file"], source["line"]) for source in fusion["sources"]]

    def source_of(item: _Node | _Write) -> Source:
        if "source" in item and item["source"] >= len(sources):
            raise FormatError(f"there is no source {item['source']}.")
        return sources[item["source"]] if "source" in item else UNKNOWN_SOURCE

    def value(position: int) -> int:
        if position >= len(builder.nodes) or builder.nodes[position][:3] == _NONE:
            raise FormatError(f"there is no value at node {position}.")
        return position

    place = ""
    try:
        for number, node in enumerate(fusion["nodes"]):
            place = f"node {number}"
            _add(builder, node, source_of(node))
        for number, position in enumerate(fusion["outputs"]):
            place = f"output {number}"
            builder.output(value(position))
        for number, write in enumerate(fusion["writes"]):
            place = f"write {number}"
            if write["input"] >= len(builder.inputs):
                raise FormatError(f"there is no input {write['input']}.")
            builder.write(
                builder.inputs[write["input"]].node, value(write["node"]), source_of(write)
            )
    except FuserError as error:
        raise FormatError(f"{place}: {error}") from None
    return builder


def decode_fusion(data: bytes) -> tuple[Graph, str]:
    """The graph and its name."""
    fusion = _validated(data)
    return _replay(fusion).finish(), fusion["name"]


def load(path: str | os.PathLike[str]) -> tuple[Graph, str]:
    try:
        return decode_fusion(_read(path))
    except FormatError as error:
        raise FormatError(f"cannot load {os.fspath(path)}: {error}") from None
