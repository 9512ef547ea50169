"""How Triton spells the kernel IR's types, constants and primitives."""

import math
from collections.abc import Sequence

from codegen.kernel.ir import Type, to_float32
from concretize.graph.pointwise import MATH_FUNCTIONS

SIGNATURE_TYPES = {
    Type.BOOL: "u8",
    Type.UINT8: "u8",
    Type.INT8: "i8",
    Type.INT16: "i16",
    Type.INT32: "i32",
    Type.INT64: "i64",
    Type.FLOAT16: "fp16",
    Type.BFLOAT16: "bf16",
    Type.FLOAT32: "fp32",
    Type.FLOAT64: "fp64",
}

OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "trunc_div": "//",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "bitwise_left_shift": "<<",
    "bitwise_right_shift": ">>",
}

LIBDEVICE = {
    name: name for name in (*sorted(MATH_FUNCTIONS), "rsqrt", "copysign", "floor", "ceil", "trunc")
} | {"round": "nearbyint"}

# The source calls only Triton's built-ins and these. Triton's own library functions (`tl.sum`)
# cannot be compiled in a process that has TRITON_INTERPRET set, and `tl.max` drops NaN.
FUNCTIONS = {
    "add": """(a, b):
    return a + b""",
    "add_compensated": """(total, lost, term):
    # Kahan's sum: `lost` is what `total` lacks. A total that is not finite lacks nothing.
    term = term + lost
    new = total + term
    lost = term - (new - total)
    return new, tl.where(tl.abs(lost) < float("inf"), lost, 0.0)""",
    "multiply": """(a, b):
    return a * b""",
    "maximum": """(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)""",
    "minimum": """(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)""",
    "gap": """(a, b):
    # a - b, except that equal infinities are no distance apart.
    return tl.where(a == b, 0.0, a - b)""",
    "log_add_exp": """(a, b):
    high = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    return high + libdevice.log1p(libdevice.exp(tl.where(a == b, 0.0, -tl.abs(a - b))))""",
    "round_to_tf32": """(x):
    # Tensor cores would cut off the last 13 bits, and so make every product too small.
    bits = (x.to(tl.int32, bitcast=True) + 4096) & -8192
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), float("nan"))""",
    "power": """(base, exponent, BITS: tl.constexpr):
    base, exponent = tl.broadcast(base, exponent)
    result = base * 0 + 1
    for _ in tl.range(0, BITS):
        result = tl.where((exponent & 1) != 0, result * base, result)
        base = base * base
        exponent = exponent >> 1
    return result""",
    "atomic_add_narrow": """(pointer, value, mask, BITS: tl.constexpr):
    # There is no atomic add this narrow. Exclusive or adds without carrying and leaves the rest
    # of the word alone; each round then adds the carries of the one before.
    address = pointer.to(tl.int64)
    word = (address & -4).to(tl.pointer_type(tl.int32))
    shift = (address & 3).to(tl.int32) * 8
    field = tl.full([], 2**BITS - 1, tl.int32) << shift
    carry = (value.to(tl.int32) << shift) & field
    for _ in tl.range(0, BITS):
        old = tl.atomic_xor(word, carry, mask=mask & (carry != 0), sem="relaxed")
        carry = ((old & carry) << 1) & field""",
    "atomic_update": """(base, pointer, value, mask, COMBINE: tl.constexpr, TYPE: tl.constexpr,
                  WORD: tl.constexpr):
    # No atomic multiplies, or keeps a NaN. A swap has no mask, so idle lanes leave `base` as it is.
    word = tl.where(mask, pointer, base).to(tl.pointer_type(WORD))
    old = tl.load(word)
    while tl.reduce(mask.to(tl.int32), None, add) > 0:
        new = COMBINE(old.to(TYPE, bitcast=True), value).to(WORD, bitcast=True)
        seen = tl.atomic_cas(word, old, tl.where(mask, new, old), sem="relaxed")
        mask = mask & (seen != old) & (new != old)
        old = seen""",
}
NEEDS = {"atomic_update": "add"}
"""The functions that use another."""

COMBINERS = {"sum": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}
COMBINERS["logsumexp"] = "log_add_exp"


def type_name(type: Type) -> str:
    return "tl.int1" if type is Type.BOOL else f"tl.{type.value}"


def _number(value: int | float, type: Type) -> str:
    if not type.is_float:
        return str(int(value))
    return repr(float(value)) if math.isfinite(value) else f'float("{value}")'


def _is_negative_zero(value: int | float) -> bool:
    return value == 0 and math.copysign(1, value) < 0


def constant(value: int | float, type: Type, shape: Sequence[int] = ()) -> str:
    """A value of exactly `type`."""
    if _is_negative_zero(value) and type.is_float:  # Triton 3.6 would drop the sign
        bits = 8 * type.dtype.itemsize
        sign = f"tl.full({list(shape)}, {-(1 << bits - 1)}, tl.int{bits})"
        return f"{sign}.to({type_name(type)}, bitcast=True)"
    return f"tl.full({list(shape)}, {_number(value, type)}, {type_name(type)})"


def literal(value: int | float, type: Type) -> str:
    """A constant beside an operand of `type`: a bare number, where Triton reads it the same."""
    if type is Type.FLOAT32 and not _is_negative_zero(value):
        if value == 0 or not math.isfinite(value):
            return _number(value, type)
        if 1e-37 < abs(value) < 1e38:
            short = float(f"{value:.7g}")
            return _number(short if to_float32(short) == to_float32(value) else value, type)
    if type in (Type.INT32, Type.INT64) and abs(value) < 2**31:
        return _number(value, type)
    return constant(value, type)


def cast(code: str, source: Type, result: Type) -> str:
    if result is Type.BOOL:
        return f"{code} != 0"
    if source.is_float and not result.is_float and result.dtype.itemsize < 4:
        # Eager wraps what is out of range, where a direct conversion would saturate.
        code += ".to(tl.int64)" if result is Type.UINT8 else ".to(tl.int32)"
    return f"{code}.to({type_name(result)})"


def primitive(op: str, type: Type, operands: Sequence[str]) -> str:
    """`op` on operands of `type`."""
    listed = ", ".join(operands)
    if op in OPERATORS:
        return f" {OPERATORS[op]} ".join(operands)
    match op:
        case "neg":  # Triton 3.6 negates by subtracting from zero, which never gives -0.0.
            return f"{listed} * -1.0" if type.is_float else f"-{listed}"
        case "bitwise_not":
            return f"~{listed}"
        case "where" | "abs":
            return f"tl.{op}({listed})"
        case "maximum" | "minimum":
            return f"{op}({listed})"
        case "div":  # In float32, `/` and `tl.sqrt` are approximate.
            return f"tl.div_rn({listed})" if type is Type.FLOAT32 else " / ".join(operands)
        case "sqrt":
            return f"tl.sqrt_rn({listed})" if type is Type.FLOAT32 else f"tl.sqrt({listed})"
        case "fmod" if not type.is_float:
            return " % ".join(operands)
        case "pow" if not type.is_float:
            return f"power({listed}, {8 * type.dtype.itemsize})"
    return f"libdevice.{LIBDEVICE[op]}({listed})"
