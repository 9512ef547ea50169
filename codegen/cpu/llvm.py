"""A small writer of textual LLVM IR. Text is several times cheaper to build than `llvmlite.ir`."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from codegen.kernel.ir import to_float32

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "ptr": 64}
BITS |= {"half": 16, "float": 32, "double": 64}
_MANGLED = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}


def type_text(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


class Register(NamedTuple):
    """A virtual register or a constant: a scalar if `lanes` is 0, and otherwise a vector."""

    element: str
    lanes: int
    text: str

    @property
    def type(self) -> str:
        return type_text(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element in ("half", "float", "double")

    @property
    def suffix(self) -> str:
        """This type as it is spelled in an intrinsic's name."""
        return (f"v{self.lanes}" if self.lanes else "") + _MANGLED.get(self.element, self.element)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


Operand = Register | int | float


NULL = Register("ptr", 0, "null")


def constant(element: str, number: int | float, lanes: int = 0) -> Register:
    if element in ("float", "double"):
        rounded = to_float32(number) if element == "float" else number
        text = "0x" + struct.pack(">d", rounded).hex().upper()
    elif element == "i1":
        text = "true" if number else "false"
    else:
        half = 1 << BITS[element] - 1
        text = str((int(number) + half) % (2 * half) - half)
    return Register(element, lanes, f"splat ({element} {text})" if lanes else text)


def sequence(element: str, numbers: Sequence[int]) -> Register:
    items = ", ".join(f"{element} {number}" for number in numbers)
    return Register(element, len(numbers), f"<{items}>")


class Function:
    """One function under construction. A Python number takes the other operand's type."""

    def __init__(self, features: frozenset[str] = frozenset()) -> None:
        self.features = features
        """The CPU's features, by LLVM's names: "avx2", "fma", "avx512f", "neon"."""
        self.declarations: dict[str, str] = {}
        """Module-level lines that the body needs, by the name that each defines."""
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def text(self, signature: str) -> str:
        body = "\n".join(self._entry + self._lines)
        return f"define {signature} nounwind {{\nentry:\n{body}\n}}\n"

    def name(self, hint: str) -> str:
        self._count += 1
        return f"{hint}.{self._count}"

    def do(self, statement: str) -> None:
        self._lines.append("  " + statement)

    def emit(self, element: str, lanes: int, expression: str, hint: str = "") -> Register:
        name = "%" + self.name(hint or expression.partition(" ")[0])
        self._lines.append(f"  {name} = {expression}")
        return Register(element, lanes, name)

    # Arithmetic

    def match(self, *operands: Operand) -> list[Register]:
        """Gives numbers the first value's element type, and scalars the vectors' width."""
        values = [operand for operand in operands if isinstance(operand, Register)]
        lanes = max(value.lanes for value in values)
        return [
            self.splat(x, lanes)
            if isinstance(x, Register)
            else constant(values[0].element, x, lanes)
            for x in operands
        ]

    def binary(self, opcode: str, left: Operand, right: Operand) -> Register:
        a, b = self.match(left, right)
        return self.emit(a.element, a.lanes, f"{opcode} {a}, {b.text}")

    def _arithmetic(self, opcode: str, left: Operand, right: Operand) -> Register:
        a, b = self.match(left, right)
        return self.binary("f" + opcode if a.is_float else opcode, a, b)

    def add(self, left: Operand, right: Operand) -> Register:
        return self._arithmetic("add", left, right)

    def sub(self, left: Operand, right: Operand) -> Register:
        return self._arithmetic("sub", left, right)

    def mul(self, left: Operand, right: Operand) -> Register:
        return self._arithmetic("mul", left, right)

    def compare(self, predicate: str, left: Operand, right: Operand) -> Register:
        a, b = self.match(left, right)
        return self.emit(
            "i1", a.lanes, f"{'f' if a.is_float else 'i'}cmp {predicate} {a}, {b.text}"
        )

    def select(self, condition: Register, then: Operand, otherwise: Operand) -> Register:
        a, b = self.match(then, otherwise)
        if condition.lanes:
            a, b = self.splat(a, condition.lanes), self.splat(b, condition.lanes)
        return self.emit(a.element, a.lanes, f"select {condition}, {a}, {b}")

    def convert(self, opcode: str, value: Register, element: str) -> Register:
        """`bitcast`, `sext`, `fptosi` and their kin, lane by lane."""
        if value.element == element:
            return value
        target = type_text(element, value.lanes)
        return self.emit(element, value.lanes, f"{opcode} {value} to {target}")

    def call(self, name: str, element: str, lanes: int, *arguments: Register) -> Register:
        """Calls and declares an external function. `element` may be "void"."""
        result = type_text(element, lanes)
        types = ", ".join(argument.type for argument in arguments)
        self.declarations.setdefault(name, f"declare {result} @{name}({types})")
        text = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if element == "void":
            self.do(text)
            return Register("void", 0, "")
        return self.emit(element, lanes, text, name.removeprefix("llvm.").partition(".")[0])

    def intrinsic(self, name: str, *operands: Operand) -> Register:
        """An intrinsic whose operands and result have one type: "fabs", "fmuladd", "smin"."""
        values = self.match(*operands)
        first = values[0]
        return self.call(f"llvm.{name}.{first.suffix}", first.element, first.lanes, *values)

    # Lanes

    def splat(self, value: Register, lanes: int) -> Register:
        if value.lanes == lanes:
            return value
        if value.text[0] not in "%@":
            return Register(value.element, lanes, f"splat ({value})")
        return self.shuffle(
            self.insert(Register(value.element, 1, "poison"), value, 0), [0] * lanes
        )

    def shuffle(
        self, value: Register, picks: Sequence[int], other: Register | None = None
    ) -> Register:
        second = other or value._replace(text="poison")
        text = f"shufflevector {value}, {second}, {sequence('i32', picks)}"
        return self.emit(value.element, len(picks), text, "lanes")

    def extract(self, vector: Register, lane: Register | int) -> Register:
        position = lane if isinstance(lane, Register) else constant("i32", lane)
        return self.emit(vector.element, 0, f"extractelement {vector}, {position}", "lane")

    def insert(self, vector: Register, value: Register, lane: Register | int) -> Register:
        position = lane if isinstance(lane, Register) else constant("i32", lane)
        text = f"insertelement {vector}, {value}, {position}"
        return self.emit(vector.element, vector.lanes, text, "lanes")

    def any(self, mask: Register) -> Register:
        if not mask.lanes:
            return mask
        return self.call(f"llvm.vector.reduce.or.{mask.suffix}", "i1", 0, mask)

    # Memory

    def stack(self, type: str, hint: str = "slot") -> Register:
        name = "%" + self.name(hint)
        self._entry.append(f"  {name} = alloca {type}, align 64")
        return Register("ptr", 0, name)

    def offset(self, pointer: Register, element: str, index: Register | int) -> Register:
        position = index if isinstance(index, Register) else constant("i64", index)
        text = f"getelementptr {element}, {pointer}, {position}"
        return self.emit("ptr", max(pointer.lanes, position.lanes), text, "address")

    def load(self, pointer: Register, element: str, lanes: int = 0, hint: str = "") -> Register:
        text = f"load {type_text(element, lanes)}, {pointer}, align 1"
        return self.emit(element, lanes, text, hint)

    def store(self, pointer: Register, value: Register) -> None:
        self.do(f"store {value}, {pointer}, align 1")

    def prefetch(self, address: Register, nearest: bool = False) -> None:
        """Into the second level of cache, or the nearest. It never faults."""
        options = (constant("i32", n) for n in (0, 3 if nearest else 2, 1))
        self.call("llvm.prefetch.p0", "void", 0, address, *options)

    def variable(self, initial: Register, hint: str = "variable") -> "Variable":
        variable = Variable(self, self.stack(initial.type, hint), initial)
        variable.set(initial)
        return variable

    # Control flow

    def _label(self, name: str) -> None:
        self._lines.append(name + ":")

    @contextmanager
    def when(self, condition: Register, rarely: bool = False) -> Iterator[None]:
        then, end = self.name("then"), self.name("end")
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rarely else ""
        self.do(f"br {condition}, label %{then}, label %{end}{weights}")
        self._label(then)
        yield
        self.do(f"br label %{end}")
        self._label(end)

    @contextmanager
    def advancing(
        self, cursor: "Variable", stop: Register, hint: str = "loop"
    ) -> Iterator[Register]:
        """Repeats while `cursor < stop`. The body moves the cursor."""
        body, end = self.name(hint), self.name(hint + ".end")
        self.do(f"br {self.compare('slt', cursor.get(), stop)}, label %{body}, label %{end}")
        self._label(body)
        yield cursor.get()
        self.do(f"br {self.compare('slt', cursor.get(), stop)}, label %{body}, label %{end}")
        self._label(end)

    @contextmanager
    def loop(
        self, start: Register | int, stop: Register | int, step: int = 1, hint: str = "loop"
    ) -> Iterator[Register]:
        first, last = (x if isinstance(x, Register) else constant("i64", x) for x in (start, stop))
        cursor = self.variable(first, hint)
        with self.advancing(cursor, last, hint) as position:
            yield position
            cursor.set(self.add(position, step))

    @contextmanager
    def true_lanes(self, mask: Register) -> Iterator[Register]:
        """Loops over their numbers, in order, with no branch on each of the others."""
        packed = self.emit(f"i{mask.lanes}", 0, f"bitcast {mask} to i{mask.lanes}")
        cursor = self.variable(self.sub(0, self.convert("zext", packed, "i64")), "lanes")
        with self.advancing(cursor, constant("i64", 0), "lane") as negated:  # until none is left
            bits = self.sub(0, negated)
            yield self.call("llvm.cttz.i64", "i64", 0, bits, constant("i1", True))
            cursor.set(self.sub(0, self.binary("and", bits, self.sub(bits, 1))))


class Variable:
    """A mutable local, which LLVM turns into SSA form."""

    def __init__(self, function: Function, slot: Register, like: Register) -> None:
        self._function, self._slot, self._like = function, slot, like

    def get(self) -> Register:
        return self._function.load(self._slot, self._like.element, self._like.lanes)

    def set(self, value: Register) -> None:
        self._function.store(self._slot, value)
