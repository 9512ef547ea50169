"""The kernel IR's primitives as LLVM IR, for scalars and vectors alike."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, reduce

from codegen.cpu.llvm import BITS, Function, Register, constant
from codegen.cpu.math import call_math
from codegen.kernel.ir import Instr, Type
from concretize.graph.pointwise import MATH_FUNCTIONS

IN_MEMORY = {
    Type.BOOL: "i8",
    Type.UINT8: "i8",
    Type.INT8: "i8",
    Type.INT16: "i16",
    Type.INT32: "i32",
    Type.INT64: "i64",
    Type.INDEX: "i64",
    Type.FLOAT16: "half",
    Type.BFLOAT16: "i16",
    Type.FLOAT32: "float",
    Type.FLOAT64: "double",
}
IN_REGISTERS = IN_MEMORY | {Type.BOOL: "i1", Type.FLOAT16: "float", Type.BFLOAT16: "float"}

_INTRINSICS = {"abs": "fabs", "round": "roundeven"}
_INTRINSICS |= {name: name for name in ("sqrt", "floor", "ceil", "trunc", "copysign")}
_BITWISE = {
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_left_shift": "shl",
}


def is_unsigned(type: Type) -> bool:
    return type is Type.UINT8 or type is Type.BOOL


def widen(f: Function, stored: Register, element: Type) -> Register:
    """An element as it is in memory, to its value."""
    if element is Type.BOOL:
        return f.compare("ne", stored, 0)
    if element is Type.BFLOAT16:
        return f.convert("bitcast", f.binary("shl", f.convert("zext", stored, "i32"), 16), "float")
    return f.convert("fpext", stored, "float") if element is Type.FLOAT16 else stored


def pack(f: Function, value: Register, element: Type) -> Register:
    """The inverse of `widen`, for a value that the element type can hold."""
    if element is Type.BOOL:
        return f.convert("zext", value, "i8")
    if element is Type.BFLOAT16:
        return f.convert("trunc", f.binary("lshr", f.convert("bitcast", value, "i32"), 16), "i16")
    return f.convert("fptrunc", value, "half") if element is Type.FLOAT16 else value


def narrow(f: Function, value: Register, half: Type) -> Register:
    if half is Type.FLOAT16:
        return widen(f, pack(f, value, half), half)
    bits = f.convert("bitcast", value, "i32")
    rounded = f.add(f.add(bits, 0x7FFF), f.binary("and", f.binary("lshr", bits, 16), 1))
    is_nan = f.convert("sext", f.compare("uno", value, value), "i32")
    return f.convert("bitcast", f.binary("and", f.binary("or", rounded, is_nan), -0x10000), "float")


def _any_is_long(f: Function, *vectors: Register) -> Register:
    """Whether some lane of these int64 needs more than 32 bits."""
    moved = (f.add(vector, 1 << 31) for vector in vectors)
    excess = f.binary("lshr", reduce(partial(f.binary, "or"), moved), 32)
    return f.any(f.compare("ne", excess, 0))


def _from_int64(f: Function, vector: Register, element: str) -> Register:
    """Without AVX-512 this goes lane by lane, unless all fit in 32 bits, as positions do."""
    result = f.variable(f.convert("sitofp", f.convert("trunc", vector, "i32"), element))
    with f.when(_any_is_long(f, vector), rarely=True):
        result.set(f.convert("sitofp", vector, element))
    return result.get()


def cast(f: Function, value: Register, source: Type, target: Type) -> Register:
    element = IN_REGISTERS[target]
    if target is Type.BOOL:
        return f.compare("une" if value.is_float else "ne", value, 0)
    wider = BITS[element] > BITS[value.element]
    if value.is_float and target.is_float:
        return f.convert("fpext" if wider else "fptrunc", value, element)
    if target.is_float and value.element == "i64" and value.lanes and "avx512dq" not in f.features:
        return _from_int64(f, value, element)
    if target.is_float:
        return f.convert("uitofp" if is_unsigned(source) else "sitofp", value, element)
    if value.is_float:
        # Narrow integers wrap, as they do in eager. Out of range is unspecified, but not poison.
        whole = f.convert("fptosi", value, "i64" if element == "i64" else "i32")
        return f.convert("trunc", f.emit(whole.element, whole.lanes, f"freeze {whole}"), element)
    return f.convert(
        ("zext" if is_unsigned(source) else "sext") if wider else "trunc", value, element
    )


def extreme(f: Function, largest: bool, a: Register, b: Register, type: Type) -> Register:
    """`maximum` or `minimum`. Only one instruction waits for `b`, which suits an accumulator."""
    if not a.is_float:
        return f.intrinsic(
            ("u" if is_unsigned(type) else "s") + ("max" if largest else "min"), a, b
        )
    a, b = f.match(a, b)
    bits = f"i{BITS[a.element]}"
    picked = f.convert(
        "bitcast", f.select(f.compare("ogt" if largest else "olt", a, b), a, b), bits
    )
    is_nan = f.convert("sext", f.compare("uno", a, a), bits)
    return f.convert("bitcast", f.binary("or", picked, is_nan), a.element)


def _quotient(f: Function, a: Register, b: Register, type: Type) -> Register:
    """Rounded toward zero; `b` is neither 0 nor -1. No processor divides vectors of integers, but
    float64 gives the exact quotient of 32 bits."""
    a, b = f.match(a, b)
    if not a.lanes:
        return f.binary("udiv" if is_unsigned(type) else "sdiv", a, b)
    wide = (f.convert("sitofp", cast(f, x, type, Type.INT32), "double") for x in (a, b))
    exact = cast(f, f.binary("fdiv", *wide), Type.FLOAT64, Type.INT32)
    result = f.variable(cast(f, exact, Type.INT32, type), "quotient")
    if a.element == "i64":
        with f.when(_any_is_long(f, a, b), rarely=True):
            result.set(f.binary("sdiv", a, b))
    return result.get()


def _power_of_one_exponent(f: Function, x: Register, exponent: Register) -> Register:
    """The usual exponents cost a tenth of a power, and every lane takes the same branch."""

    def root() -> Register:
        return f.select(f.compare("oeq", x, -math.inf), math.inf, f.add(f.intrinsic("sqrt", x), 0))

    cheap: dict[float, Callable[[], Register]] = {
        2: lambda: f.mul(x, x),
        3: lambda: f.mul(f.mul(x, x), x),
        -1: lambda: f.binary("fdiv", 1, x),
        0.5: root,
        -0.5: lambda: f.binary("fdiv", 1, root()),
        1: lambda: x,
    }
    result = f.variable(x, "power")
    with ExitStack() as otherwise:
        for number, formula in cheap.items():
            with f.when(matches := f.compare("oeq", exponent, number)):
                result.set(formula())
            otherwise.enter_context(f.when(f.binary("xor", matches, 1)))
        result.set(call_math(f, "pow", f.match(x, exponent)))
    return result.get()


def apply(f: Function, instr: Instr, operand_type: Type, args: Sequence[Register]) -> Register:
    """Any instruction that only computes. `operand_type` is that of the last operand."""
    op, a = instr.op, args[0]
    sign = "u" if is_unsigned(operand_type) else "s"
    match op:
        case "add" | "sub" | "mul":
            result: Register = getattr(f, op)(*args)
            return result
        case "where":
            return f.select(*args)
        case "cast":
            return cast(f, a, operand_type, instr.type)
        case "narrow":
            return narrow(f, a, instr.half)
        case "div":
            return f.binary("fdiv", *args)
        case "rsqrt":
            return f.binary("fdiv", 1, f.intrinsic("sqrt", a))
        case "neg":
            return f.emit(a.element, a.lanes, f"fneg {a}") if a.is_float else f.sub(0, a)
        case "eq" | "ne":
            return f.compare({"eq": "oeq", "ne": "une"}[op] if a.is_float else op, *args)
        case "lt" | "le":
            return f.compare(("o" if a.is_float else sign) + op, *args)
        case "within":
            return f.compare("ult", *args)
        case "quotient":
            return f.binary("udiv", *args)
        case "maximum" | "minimum":
            return extreme(f, op == "maximum", a, args[1], operand_type)
        case "trunc_div":
            return _quotient(f, a, args[1], operand_type)
        case "fmod" if not a.is_float:
            return f.sub(a, f.mul(_quotient(f, a, args[1], operand_type), args[1]))
        case "bitwise_not":
            return f.binary("xor", a, constant(a.element, -1))
        case "bitwise_right_shift":
            return f.binary("lshr" if sign == "u" else "ashr", *args)
    if op == "pow" and a.is_float and a.lanes and not args[1].lanes:
        return _power_of_one_exponent(f, *args)
    if op in MATH_FUNCTIONS:
        return call_math(f, op, f.match(*args))
    return f.binary(_BITWISE[op], *args) if op in _BITWISE else f.intrinsic(_INTRINSICS[op], *args)
