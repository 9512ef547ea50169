"""What an exported program takes. Its *leaves* are the tensors, ints and floats among a call's
arguments, in order. All else must be as it was exported."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from concretize.errors import ArgumentError, InputError, located
from concretize.graph.ir import dtype_name
from concretize.walk.inputs import PLAIN_TENSORS
from fuser.events.callers import call_site
from fuser.exporting.literals import is_literal
from fuser.tracing.forms import Form
from fuser.tracing.values import alike
from fuser.warmup.ranges import TensorSpec, Varying

Parameter = inspect.Parameter

LEFT_OUT = Form("left out")
"""The form of a parameter that was not given, and the stand-in for a default with no literal."""
_EMPTY: dict[Any, object] = {Parameter.VAR_POSITIONAL: (), Parameter.VAR_KEYWORD: {}}
_NUMBERS = {"int": int, "float": float}
_Step = tuple[int, Any, str, Form]
"""The step that gave a container, counted from 1; a key in it; and the item's name and form."""


def _keys(form: Form) -> Sequence[object]:
    return form.detail if form.kind == "dict" else range(len(form.parts))


def _form_of(item: Any, name: str) -> Form:
    kind = type(item)
    if isinstance(item, TensorSpec | torch.Tensor):
        if isinstance(item, TensorSpec) and item.requires_grad:
            raise ArgumentError(f"`{name}` requires a gradient, but an export takes none.")
        return Form("tensor", (item.dtype, len(item.shape)))
    if isinstance(item, Varying):
        return Form("float" if item.has_floats else "int")
    if kind in (int, float):
        return Form(kind.__name__)
    if kind is dict and all(map(is_literal, item)):
        parts = (_form_of(part, f"{name}[{key!r}]") for key, part in item.items())
        return Form("dict", tuple(item), tuple(parts))
    if kind in (tuple, list) or (isinstance(item, tuple) and hasattr(item, "_fields")):
        parts = (_form_of(part, f"{name}[{number}]") for number, part in enumerate(item))
        if kind in (tuple, list):
            return Form(kind.__name__, None, tuple(parts))
        return Form("namedtuple", (kind.__name__, *item._fields), tuple(parts))
    if is_literal(item):
        return Form("value", item)
    raise ArgumentError(
        f"`{name}` is a {kind.__name__}, but an exported program takes tensors, numbers and "
        "strings, in tuples, lists and dicts. Export a function that closes over it, or builds it."
    )


def _described(item: Any) -> str:
    if isinstance(item, torch.Tensor):
        plain = "" if type(item) in PLAIN_TENSORS else f" ({type(item).__name__})"
        return f"a {dtype_name(item.dtype)} tensor of rank {item.ndim}{plain}"
    if isinstance(item, tuple | list | dict):
        held = f"the keys {list(item)}" if isinstance(item, dict) else f"length {len(item)}"
        return f"a {type(item).__name__} with {held}"
    if item is LEFT_OUT:
        return "left out"
    return f"{item!r:.80}" if is_literal(item) else f"a {type(item).__name__}"


def _demand(form: Form) -> str:
    match form.kind:
        case "tensor":
            return f"a {dtype_name(form.detail[0])} tensor of rank {form.detail[1]}"
        case "int" | "float":
            return "an int" if form.kind == "int" else "a float"
        case "dict":
            return f"a dict with the keys {list(form.detail)}"
        case "namedtuple":
            return f"a named tuple with the fields {list(form.detail[1:])}"
        case "value" | "left out":
            return repr(form.detail) if form.kind == "value" else form.kind
    return f"a {form.kind} with length {len(form.parts)}"


def _fits(form: Form, item: Any, takes_specs: bool) -> bool:
    kind = type(item)
    match form.kind:
        case "tensor":
            is_tensor = kind in PLAIN_TENSORS or (takes_specs and kind is TensorSpec)
            return is_tensor and (item.dtype, len(item.shape)) == form.detail
        case "int" | "float":
            return kind is _NUMBERS[form.kind] or (takes_specs and isinstance(item, Varying))
        case "value":
            return alike(item, form.detail)
        case "left out":
            return item is LEFT_OUT
        case "dict":
            return kind is dict and alike(tuple(item), form.detail)
        case "namedtuple":
            return isinstance(item, tuple) and getattr(item, "_fields", ()) == form.detail[1:]
    return kind.__name__ == form.kind and len(item) == len(form.parts)


class Interface:
    def __init__(self, function: str, signature: inspect.Signature, forms: Sequence[Form]) -> None:
        """`forms` has one for each parameter."""
        self._function, self.signature, self.forms = function, signature, forms
        self._steps: list[_Step] = []
        """Parents come first."""
        waiting: list[_Step] = [(0, name, name, x) for name, x in zip(signature.parameters, forms)]
        waiting.reverse()
        while waiting:
            self._steps.append(step := waiting.pop())
            *_, name, form = step
            for key, part in list(zip(_keys(form), form.parts))[::-1]:
                waiting.append((len(self._steps), key, f"{name}[{key!r}]", part))
        kinds = [form.kind for *_, form in self._steps]
        self._leaves = [n for n, kind in enumerate(kinds, 1) if kind in ("tensor", *_NUMBERS)]
        self.names = [self._steps[number - 1][2] for number in self._leaves]
        """Of the leaves."""
        self._defaults = {
            name: _EMPTY.get(parameter.kind, parameter.default)
            for name, parameter in signature.parameters.items()
        }

    @staticmethod
    def of(
        function: str,
        signature: inspect.Signature,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> "Interface":
        """Those of a call with specs and ranges."""
        given, parameters, forms = signature.bind(*args, **kwargs).arguments, [], []
        for name, parameter in signature.parameters.items():
            default = parameter.default
            if default is not Parameter.empty and not is_literal(default):
                default = LEFT_OUT
            parameters.append(Parameter(name, parameter.kind, default=default))
            if name in given or parameter.kind in _EMPTY:
                forms.append(_form_of(given.get(name, _EMPTY.get(parameter.kind)), name))
            else:
                forms.append(LEFT_OUT if default is LEFT_OUT else Form("value", default))
        return Interface(function, inspect.Signature(parameters), forms)

    def _bound(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        try:
            return self._defaults | self.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            takes = ", ".join(self.signature.parameters)
            message = f"`{self._function}` takes ({takes}): {error}."
            raise InputError(located(message, call_site())) from None

    def picked(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        """What a call has in the place of each leaf. Nothing is checked."""
        found: list[Any] = [self._bound(args, kwargs)]
        for holder, key, *_ in self._steps:
            found.append(found[holder][key])
        return [found[number] for number in self._leaves]

    def leaves(
        self, args: Sequence[object], kwargs: Mapping[str, object], takes_specs: bool = False
    ) -> list[Any]:
        found: list[Any] = [self._bound(args, kwargs)]
        for holder, key, name, form in self._steps:
            found.append(item := found[holder][key])
            if not _fits(form, item, takes_specs):
                message = (
                    f"`{self._function}` was exported for calls in which `{name}` is "
                    f"{_demand(form)}, but here it is {_described(item)}."
                )
                raise InputError(located(message, call_site()))
        return [found[number] for number in self._leaves]


def with_leaves(item: Any, replace: Callable[[object], object]) -> Any:
    """A copy of some arguments, with each leaf replaced."""
    if type(item) is dict:
        return {key: with_leaves(part, replace) for key, part in item.items()}
    if type(item) in (tuple, list) or hasattr(type(item), "_make"):
        return getattr(type(item), "_make", type(item))([with_leaves(x, replace) for x in item])
    is_leaf = isinstance(item, TensorSpec | torch.Tensor | Varying) or type(item) in (int, float)
    return replace(item) if is_leaf else item
