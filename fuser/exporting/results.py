"""What an exported program returns. No class of the user's is imported to build it."""

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from concretize.errors import FormatError
from fuser.exporting.literals import is_literal
from fuser.tracing.forms import Form

Builder = Callable[[Sequence[object], Sequence[object]], object]
"""Takes the fusion's outputs, and the call's leaves followed by the weights."""

_SEQUENCES: dict[str, Callable[[Any], object]] = {"tuple": tuple, "list": list, "size": torch.Size}


def _is_data(form: Form) -> bool:
    return form.kind != "other" and (form.kind != "value" or is_literal(form.detail))


def frozen_form(form: Form, positions: Mapping[str, int]) -> Form:
    """An object becomes a dict of those attributes that are data. `positions` has the place of
    each variable among the leaves and the weights."""
    if not _is_data(form):
        what = form.detail if form.kind == "other" else f"a {type(form.detail).__name__}"
        raise FormatError(f"it returns {what}, which a new process could not make")
    if form.kind == "given":
        return Form("given", positions[form.detail])
    if form.kind == "object":
        kept = {name: part for name, part in zip(form.detail, form.parts) if _is_data(part)}
        form = Form("dict", tuple(kept), tuple(kept.values()))
    return form._replace(parts=tuple(frozen_form(part, positions) for part in form.parts))


def _container(form: Form) -> Callable[[Any], object]:
    match form.kind:
        case "dict":
            return lambda values: dict(zip(form.detail, values))
        case "namedtuple":
            return namedtuple(form.detail[0], form.detail[1:], rename=True)._make  # type: ignore
        case "return_type":
            kind: Callable[[Any], object] = getattr(torch.return_types, form.detail, tuple)
            return kind
    return _SEQUENCES[form.kind]


def builder_of(form: Form) -> Builder:
    match form.kind:
        case "output":
            return lambda outputs, given: outputs[form.detail]
        case "given":
            return lambda outputs, given: given[form.detail]
        case "value":
            return lambda outputs, given: form.detail
    container, parts = _container(form), list(map(builder_of, form.parts))
    return lambda outputs, given: container([part(outputs, given) for part in parts])
