"""What a `call` node runs: something that fuser cannot see into.

A call does not change its operands and returns no view of them. It gives a flat sequence, from
which `result` nodes pick by position. A `LibraryCall` is data, so it can be compared, printed and
saved. A `PythonCall` is the way out for what no op's name describes, and cannot be saved.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from keyword import iskeyword
from typing import Any, TypeAlias

import torch

from concretize.graph.ir import dtype_name
from concretize.graph.preparations import PREPARATIONS


@dataclass(frozen=True)
class Slot:
    """The place of one of the node's operands: a tensor, or a number that arrives with the call."""

    operand: int
    preparations: tuple[str, ...] = ()
    """The rows of `PREPARATIONS` that a tensor goes through first, in order."""
    strides: tuple[int, ...] = ()
    """The operands that hold the strides for a last `copy_with_gaps`, if not the tensor's own."""

    def text(self, operands: Sequence[str], functions: Sequence[str]) -> str:
        """`functions` has a name for each preparation."""
        text = operands[self.operand]
        for function in functions:
            text = f"{function}({text})"
        strides = "".join(f", {operands[operand]}" for operand in self.strides)
        return f"{text[:-1]}{strides})" if strides else text

    def value(self, operands: Sequence[Any]) -> Any:
        value = operands[self.operand]
        for count, name in enumerate(self.preparations, 1):
            strides = self.strides if count == len(self.preparations) else ()
            value = PREPARATIONS[name](value, *(operands[operand] for operand in strides))
        return value


@dataclass(frozen=True)
class TensorLiteral:
    """A tensor that a program makes from Python data."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    data: bytes = field(repr=False)
    """Its elements in row-major order."""
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorLiteral":
        flat = tensor.cpu().clone(memory_format=torch.contiguous_format).view(-1)
        data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        return TensorLiteral(tensor.dtype, tuple(tensor.shape), data, tensor.device)

    @cached_property
    def tensor(self) -> torch.Tensor:
        """It is sent to its device once, since each copy would wait for a GPU."""
        if not self.data:
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        flat = torch.frombuffer(bytearray(self.data), dtype=self.dtype)
        return flat.view(self.shape).to(self.device)

    def __reduce__(self) -> tuple[object, ...]:  # without the tensor
        return TensorLiteral, (self.dtype, self.shape, self.data, self.device)


@dataclass(frozen=True, eq=False)
class Held:
    """An object that has no literal, such as a generator. It keeps its call from being saved."""

    value: object


Named: TypeAlias = torch.dtype | torch.device | torch.layout | torch.memory_format
Leaf: TypeAlias = Slot | TensorLiteral | Held | Named | bool | int | float | complex | str | None
Argument: TypeAlias = "Leaf | tuple[Argument, ...]"
"""A tuple is passed as a list. Lists nest only as deeply as an op's schema has them."""


class Returns(Enum):
    ONE = "one"
    """A single value, or None."""
    SEVERAL = "several"
    """A flat tuple or list."""
    NESTED = "nested"
    """A tuple with a list in it, which is flattened."""


Bind = Callable[[str, object], str]
"""Puts an object where generated code can see it, and gives its name, which starts as asked."""


def find_op(name: str) -> Callable[..., Any]:
    """Raises AttributeError if this process has no such op."""
    namespace, packet, overload = name.split(".")
    op: Callable[..., Any] = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    return op


def leaves_of(arguments: Sequence[Argument]) -> Iterator[Leaf]:
    """The arguments, and the items of those that are lists, in order."""
    waiting = list(arguments[::-1])
    while waiting:
        argument = waiting.pop()
        if isinstance(argument, tuple):
            waiting += argument[::-1]
        else:
            yield argument


def _flattened(results: Sequence[object]) -> list[object]:
    return [x for item in results for x in (item if isinstance(item, list | tuple) else (item,))]


@dataclass(frozen=True, eq=False, repr=False)
class LibraryCall:
    """One of torch's ops, or a custom op, with its arguments."""

    name: str
    """As under `torch.ops`: `aten.convolution.default`."""
    args: tuple[Argument, ...]
    kwargs: tuple[tuple[str, Argument], ...] = ()
    returns: Returns = Returns.ONE
    written: tuple[Slot, ...] = ()
    """The slots that the op changes. It is given copies, which follow its own results."""
    pure: bool = True
    """Whether it may be dropped or moved. Other calls run in the order of their definition."""

    def leaves(self) -> Iterator[Leaf]:
        return leaves_of([*self.args, *(value for _, value in self.kwargs)])

    @property
    def slots(self) -> list[Slot]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, Slot)]

    @property
    def arity(self) -> int:
        """How many operands its node has."""
        return 1 + max(
            (n for slot in self.slots for n in (slot.operand, *slot.strides)), default=-1
        )

    @cached_property
    def _identity(self) -> tuple[object, ...]:
        """Python takes 1, 1.0 and True for equal, and 0.0 and -0.0. Their texts differ."""
        objects = (x for x in self.leaves() if isinstance(x, TensorLiteral | Held))
        text = self.text([f"%{number}" for number in range(self.arity)])
        return (text, self.returns, self.written, self.pure, *objects)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LibraryCall) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return self.name

    def text(self, operands: Sequence[str]) -> str:
        """For people: `aten.sort.default(t3, -1)`."""

        def leaf(x: Leaf) -> str:
            if isinstance(x, Slot):
                return x.text(operands, x.preparations)
            if isinstance(x, TensorLiteral):
                return f"constant {dtype_name(x.dtype)}{list(x.shape)}"
            return f"<{type(x.value).__name__}>" if isinstance(x, Held) else repr(x)

        return f"{self.name}({self._arguments(leaf)})"

    def _arguments(self, leaf: Callable[[Leaf], str]) -> str:
        def text(argument: Argument) -> str:
            if isinstance(argument, tuple):
                return f"[{', '.join(map(text, argument))}]"
            return leaf(argument)

        named = [  # ATen has an argument called `from`
            f"{key}={text(x)}" if _is_plain_name(key) else f"**{{{key!r}: {text(x)}}}"
            for key, x in self.kwargs
        ]
        return ", ".join([*map(text, self.args), *named])

    def python(
        self,
        operands: Sequence[str],
        bind: Bind,
        find: Callable[[str], Callable[..., Any]] = find_op,
    ) -> str:
        """An expression that calls the op directly, and gives the sequence of results."""

        def prepared(slot: Slot) -> str:
            functions = [bind(name, PREPARATIONS[name]) for name in slot.preparations]
            return slot.text(operands, functions)

        # A written copy is needed again after the op, so it becomes the parameter of a lambda.
        # So do the other slots, or the lambda would turn the caller's variables into cells.
        slots = self.slots if self.written else []
        parameters = {slot: f"operand{n}" for n, slot in enumerate(dict.fromkeys(slots))}

        def leaf(x: Leaf) -> str:
            if isinstance(x, Slot):
                return parameters[x] if parameters else prepared(x)
            if x is None or type(x) in (bool, int) or (type(x) is float and math.isfinite(x)):
                return repr(x)
            return bind("argument", _object(x))

        packet = self.name.split(".")[1]
        callee = bind(packet.strip("_") if _is_plain_name(packet) else "op", find(self.name))
        results = f"{callee}({self._arguments(leaf)})"
        if self.returns is Returns.ONE:
            results = f"({results},)"
        elif self.returns is Returns.NESTED:
            results = f"{bind('flattened', _flattened)}({results})"
        if not self.written:
            return results
        body = f"(*{results}, {', '.join(parameters[slot] for slot in self.written)})"
        given = ", ".join(map(prepared, parameters))
        return f"(lambda {', '.join(parameters.values())}: {body})({given})"

    def invoke(
        self, operands: Sequence[Any], op: Callable[..., Any] | None = None
    ) -> tuple[Any, list[torch.Tensor]]:
        """What the op returns, as it returns it, and the copies that it wrote."""
        given: dict[Slot, Any] = {}

        def value(argument: Argument) -> object:
            if isinstance(argument, tuple):
                return [value(item) for item in argument]
            if not isinstance(argument, Slot):
                return _object(argument)
            if argument not in given:
                given[argument] = argument.value(operands)
            return given[argument]

        args, kwargs = [*map(value, self.args)], {key: value(x) for key, x in self.kwargs}
        returned = (op or find_op(self.name))(*args, **kwargs)
        return returned, [given[slot] for slot in self.written]

    def run(self, operands: Sequence[Any]) -> Sequence[Any]:
        """What the expression from `python` gives."""
        returned, written = self.invoke(operands)
        return [*_flattened((returned,) if self.returns is Returns.ONE else returned), *written]


def _is_plain_name(name: str) -> bool:
    return name.isascii() and name.strip("_").isidentifier() and not iskeyword(name)


def _object(leaf: Leaf) -> object:
    if isinstance(leaf, TensorLiteral):
        return leaf.tensor
    return leaf.value if isinstance(leaf, Held) else leaf


@dataclass(frozen=True, repr=False)
class PythonCall:
    """A function of the operands. It returns the sequence of results."""

    name: str
    function: Callable[..., Any]
    pure: bool = True

    def __repr__(self) -> str:
        return self.name

    def text(self, operands: Sequence[str]) -> str:
        return f"{self.name}({', '.join(operands)})"

    def python(
        self,
        operands: Sequence[str],
        bind: Bind,
        find: Callable[[str], Callable[..., Any]] = find_op,
    ) -> str:
        return f"{bind('function', self.function)}({', '.join(operands)})"

    def run(self, operands: Sequence[Any]) -> Sequence[Any]:
        results: Sequence[Any] = self.function(*operands)
        return results


Call = LibraryCall | PythonCall


def python_in(call: Call) -> str | None:
    """What keeps this call from being saved, in words."""
    if isinstance(call, PythonCall):
        return f"it calls `{call.name}`, which is Python and no op of torch's"
    held = next((x.value for x in call.leaves() if isinstance(x, Held)), None)
    return None if held is None else f"it calls `{call.name}` with a {type(held).__name__}"
