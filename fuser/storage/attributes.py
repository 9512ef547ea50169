"""Ops' attributes as JSON. Their types are read from the op table, so a new op needs no line."""

import inspect
import math
from functools import cache
from typing import Annotated, Any, Literal

import torch
from pydantic import (
    AfterValidator,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    TypeAdapter,
)

from concretize.graph.ir import MAX_RANK, dtype_name
from concretize.graph.ops import OPS

MAX_TEXT = 4096
Text = Annotated[StrictStr, Field(max_length=MAX_TEXT)]

DTYPES_BY_NAME = {dtype_name(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}


def _dtype(name: str) -> torch.dtype:
    if name not in DTYPES_BY_NAME:
        raise ValueError(f"{name[:40]!r} is not a dtype")
    return DTYPES_BY_NAME[name]


_Axes = Annotated[tuple[StrictInt, ...], Field(max_length=MAX_RANK)]
NotFinite = Annotated[Literal["nan", "-nan", "inf", "-inf"], AfterValidator(float)]
StoredType = Annotated[StrictStr, AfterValidator(_dtype)]
_STORED_AS: dict[object, Any] = {
    bool: StrictBool,
    int: StrictInt,
    int | None: StrictInt | None,
    str: Text,
    torch.dtype: StoredType,
    tuple[int, ...]: _Axes,
    tuple[int, ...] | None: _Axes | None,
    bool | int | float | None: StrictBool | StrictInt | StrictFloat | NotFinite | None,
}


@cache
def _adapter(annotation: object) -> TypeAdapter[object]:
    return TypeAdapter(_STORED_AS[annotation])


@cache
def attribute_types(op: str) -> dict[str, TypeAdapter[object]]:
    """For each attribute of `op`, by name and in order, what validates and decodes it."""
    _, _, *attributes = inspect.signature(OPS[op].infer, eval_str=True).parameters.values()
    return {attribute.name: _adapter(attribute.annotation) for attribute in attributes}


def encode(value: object) -> object:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "-" * (math.copysign(1, value) < 0) + str(abs(value))
    return value[:MAX_TEXT] if isinstance(value, str) else value
