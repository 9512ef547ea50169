"""Fixed values and forms as JSON. A value is null, a bool, an int, a string, or a list of its
type's name and what it holds: `["float", "0x1.8p+0"]`, `["tuple", [1, 2]]`."""

from collections.abc import Callable
from typing import Any

import torch

from concretize.errors import FormatError
from fuser.tracing.forms import Form

_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_CODECS: dict[type, tuple[Callable[[Any], object], Callable[[Any], object]]] = {
    float: (float.hex, float.fromhex),
    complex: (repr, complex),
    bytes: (bytes.hex, bytes.fromhex),
    torch.device: (str, torch.device),
    torch.Size: (list, torch.Size),
    type(...): (repr, lambda text: ...),
    tuple: (lambda items: [*map(encode_value, items)], lambda items: (*map(decode_value, items),)),
    slice: (
        lambda s: [*map(encode_value, (s.start, s.stop, s.step))],
        lambda bounds: slice(*map(decode_value, bounds)),
    ),
    **dict.fromkeys(_NAMED, (lambda x: str(x).removeprefix("torch."), vars(torch).__getitem__)),
}
_READERS = {kind.__name__: read for kind, (_, read) in _CODECS.items()}


def is_literal(value: Any) -> bool:
    kind = type(value)
    if kind is tuple or kind is slice:
        return all(
            map(is_literal, value if kind is tuple else (value.start, value.stop, value.step))
        )
    return value is None or kind in (bool, int, str) or kind in _CODECS


def encode_value(value: object) -> object:
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind not in _CODECS:
        raise FormatError(f"an exported program cannot hold a {kind.__name__}, such as {value!r}.")
    return [kind.__name__, _CODECS[kind][0](value)]


def decode_value(stored: Any) -> Any:
    return _READERS[stored[0]](stored[1]) if isinstance(stored, list) else stored


def encode_form(form: Form) -> list[object]:
    return [form.kind, encode_value(form.detail), *map(encode_form, form.parts)]


def decode_form(stored: list[Any]) -> Form:
    kind, detail, *parts = stored
    return Form(kind, decode_value(detail), tuple(map(decode_form, parts)))
