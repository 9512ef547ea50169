"""Powers of integers."""

from codegen.cpu.llvm import Function, Register, constant


def integer_pow(f: Function, base: Register, exponent: Register) -> Register:
    """Squares and multiplies, wrapping, until no lane has an exponent bit left."""
    result = f.variable(constant(base.element, 1, base.lanes), "power")
    square, bits = f.variable(base, "square"), f.variable(exponent, "bits")
    pending = f.variable(constant("i8", -1), "pending")
    with f.advancing(pending, constant("i8", 0), "pow"):
        product, factor, rest = result.get(), square.get(), bits.get()
        odd = f.compare("ne", f.binary("and", rest, 1), 0)
        result.set(f.select(odd, f.mul(product, factor), product))
        square.set(f.mul(factor, factor))
        rest = f.binary("lshr", rest, 1)
        bits.set(rest)
        pending.set(f.convert("sext", f.any(f.compare("ne", rest, 0)), "i8"))
    return result.get()
