"""Random steps that compute: pointwise ops, reductions and matrix products."""

import torch

from concretize.graph.ops import REDUCTIONS
from concretize.graph.pointwise import MATH_FUNCTIONS, OF_TORCH
from tests.fuzz import slack
from tests.fuzz.builder import DTYPES, FLOATS, slots
from tests.fuzz.program import UNIT, Level, function

_SPELLINGS = {
    "trunc_div": ("torch.div({}, rounding_mode='trunc')", "ops.div({}, rounding_mode='trunc')"),
    "gelu_tanh": ("F.gelu({}, approximate='tanh')", "ops.gelu({}, approximate='tanh')"),
    "gelu": ("F.gelu({})", "ops.gelu({})"),
    "silu": ("F.silu({})", "ops.silu({})"),
}
_COMMON = ("add", "add", "sub", "mul", "mul", "where", "maximum", "neg", "exp", "div", "lt")
_DIVISIONS = {"trunc_div", "floor_divide", "fmod", "remainder"}
_TAKE_NUMBERS = {"add", "sub", "mul", "div", "pow", "where", "copysign", *_DIVISIONS}
_TAKE_NUMBERS |= {"eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_xor"}
_SINGULAR = {"div", "reciprocal", "sqrt", "rsqrt", "log", "log2", "log10"}
_CONTINUOUS = {"add", "sub", "mul", "neg", "abs", "square", "maximum", "minimum", "where", "relu"}
_CONTINUOUS |= {"exp", "exp2", "expm1", "tanh", "sigmoid", "erf", "atan", "asinh", *_SINGULAR}
_READ_SIGNS = {"copysign", "signbit", "atan2", "pow", "div", "reciprocal", "rsqrt", *_DIVISIONS}
_LOSE_SIGNS = {"maximum", "minimum", "fmax", "fmin", "remainder", "frac"}
_APPROXIMATE = MATH_FUNCTIONS - {"fmod"} | {"sqrt", "rsqrt", "sigmoid", "silu", "gelu", "gelu_tanh"}


def _eager_dtype(template, operands):
    """The type of eager's result, or None if eager refuses these operands' types."""
    samples = [
        {torch.bool: True, torch.int64: 1, torch.float64: 1.0}[x.dtype]
        if x.axes is None
        else torch.ones([1] * x.rank, dtype=x.dtype)
        for x in operands
    ]
    try:
        return function(template, len(operands))(*samples).dtype
    except (RuntimeError, TypeError):
        return None


def pointwise(b, x=None, name=None):
    name = name or b.random.choice(_COMMON if b.chance(0.5) else list(OF_TORCH))
    row = OF_TORCH[name]
    level = Level.ROUGH if name in _CONTINUOUS else Level(name not in _READ_SIGNS)
    x = x or b.pick(level=level)
    operands = [x]
    if row.arity > 1 and name in _TAKE_NUMBERS and b.chance(0.25):
        operands.append(b.number(b.random.choice((x.dtype, x.dtype, torch.float32, torch.uint8))))
    elif row.arity > 1:
        operands.append(b.like(x, level=level))
    swaps = operands[-1].axes is not None or name in ("add", "sub", "mul", "div", "where", "pow")
    if swaps and b.chance(0.3):
        operands.reverse()
    if name == "where":
        operands.insert(0, b.like(x, torch.bool))
    spellings = _SPELLINGS.get(name, (f"torch.{name}({{}})", f"ops.{name}({{}})"))
    eager, fused = (spelling.format(slots(0, row.arity)) for spelling in spellings)
    dtype = _eager_dtype(eager, operands)
    if dtype is None or (dtype is torch.bool and name in ("pow", "abs")):
        return None
    last = operands[-1]
    if name in ("copysign", "signbit") and last.axes is not None and last.dtype.is_floating_point:
        operands[-1] = b.replaced(last, "{0} == {0}")  # the sign of a NaN is unspecified
    if name in _DIVISIONS and not dtype.is_floating_point and last.axes is not None:
        # Never -1, by which eager traps on the lowest integer, and seldom 0.
        divisor = "{0} * 2" if b.chance(0.1) else "{0} * 4 + 2"
        operands[-1] = b.step(divisor, None, [last], _eager_dtype(divisor, [last]), last.axes)
        dtype = _eager_dtype(eager, operands)
    elif name in _DIVISIONS and not dtype.is_floating_point:
        operands[-1] = b.arithmetic("{0} * 2", last)
        dtype = _eager_dtype(eager, operands)
    own = Level.ROUGH if name in _APPROXIMATE else Level(name in _LOSE_SIGNS)
    if name in _SINGULAR and any(y.level for y in operands):
        own = Level.ROUGH
    # Whether a scalar is rounded to a half type first differs among eager's kernels and devices.
    if dtype in slack.HALVES and any(not y.axes and y.dtype is not dtype for y in operands):
        if name in _CONTINUOUS:
            own = Level.ROUGH
        else:
            operands = [b.cast(y, dtype) if y.axes == () else y for y in operands]
    rule = slack.pointwise(name in _SINGULAR, name.startswith("gelu"), int(name == "where"))
    return b.step(eager, fused, operands, dtype, x.axes, rule, own, name in _DIVISIONS)


def outgrown(b):
    """A value that broadcasts along whichever of its axes have size 1 in this call."""
    x = b.pick(least_rank=1)

    def draw(call):
        source = call.values[x.name]
        shape = [min(call.size(source.numel()), 17) if n == 1 else n for n in source.shape]
        return call.tensor(shape, x.dtype)

    y = b.input(x.dtype, [b.label() for _ in x.axes], draw)
    return b.step("{0} + {1}", None, b.random.sample([x, y], 2), x.dtype, y.axes, slack.pointwise())


def composite(b):
    """The ops that `fd.ops` builds from others."""
    x = b.pick(level=Level.UNSIGNED_ZERO)
    if x.dtype is torch.bool or b.chance(0.3):
        operands = [b.like(x, torch.bool), x, b.number(x.dtype)]
        eager, fused = "{1}.masked_fill({0}, {2})", "ops.masked_fill({1}, {0}, {2})"
        return b.step(eager, fused, operands, x.dtype, x.axes)
    if not x.dtype.is_floating_point or b.chance(0.3):
        call, operands = "clamp({0}, {1}, {2})", [x, b.number(x.dtype), b.number(x.dtype)]
        level = Level.UNSIGNED_ZERO
        return b.step("torch." + call, "ops." + call, operands, x.dtype, x.axes, level=level)
    call = b.random.choice(("leaky_relu({0}, 0.25)", "softplus({0})"))
    return b.step("F." + call, "ops." + call, [x], x.dtype, x.axes, slack.pointwise(), Level.ROUGH)


def cast(b):
    return b.cast(b.pick(), b.random.choice(DTYPES))


def scalar_arithmetic(b):
    """Arithmetic on the host, whose result a kernel then reads."""
    x = b.pick(least_rank=1)
    n, k = b.size(x, b.axis(x)), b.integer(lambda call: call.detail.randint(-4, 4))
    eager, fused = b.random.choice(
        (
            ("{0} % 5 - {1}", None),
            ("{0} % 7 // {1}", None),
            ("abs({1}) * ({0} > 2)", None),
            ("-{1} % ({0} % 3 + 1)", None),
            ("min({0}, {1})", "ops.minimum({0}, {1})"),
            ("max({0} & 3, {1})", "ops.maximum({0} & 3, {1})"),
            ("{1} if {0} == 2 else 3", "ops.where({0} == 2, {1}, 3)"),
            ("int({1} / 2)", "ops.trunc({1} / 2)"),
        )
    )
    number = b.arithmetic(eager, n, k, fused=fused)
    if b.chance(0.2):
        b.program.outputs.append(number)
    dtype = _eager_dtype("{0} * {1}", [x, number])
    return b.step("{0} * {1}", None, [x, number], dtype, x.axes, slack.pointwise())


def _floating(b, x):
    return x if x.dtype.is_floating_point else b.cast(x, b.random.choice(FLOATS))


def reduction(b, x=None, keepdim=None):
    name = b.random.choice(("sum", "sum", "amax", *REDUCTIONS))
    if x is None:
        x = b.pick(level=Level(1 + (name in ("sum", "mean", "amax", "amin"))))
    elif x.level is Level.ROUGH:
        name = "sum"
    x = _floating(b, x) if name in ("mean", "var", "std") else x
    keepdim = b.chance(0.5) if keepdim is None else keepdim
    count = b.random.choice((1, 1, 1, 2, x.rank))
    single = name in ("prod", "argmax", "argmin")
    axes = sorted(b.random.sample(range(x.rank), min(1 if single else count, x.rank)))
    dims = axes[0] if single and axes else axes or 0
    if name.startswith("arg") and b.chance(0.3):
        axes, dims = list(range(x.rank)), None
    operands, options = [x], f"keepdim={keepdim}"
    if name in ("var", "std"):
        operands.append(b.random.choice((0, 1, 1, 2)))
        options += ", correction={1}"
    eager, fused = (f"{module}.{name}({{0}}, {dims}, {options})" for module in ("torch", "ops"))
    dtype = x.dtype if name in ("var", "std") else _eager_dtype(eager, operands)
    if dtype is None:
        return None
    rule, level = slack.summed(1, axes), Level.ROUGH
    if name in ("amax", "amin"):
        rule, level = slack.extreme(axes, keepdim), Level.UNSIGNED_ZERO
    elif name == "prod":
        rule = slack.product(axes, keepdim)
    elif name in ("var", "std"):
        rule = slack.variance(axes, keepdim, name == "std")
    kept = [UNIT if n in axes else a for n, a in enumerate(x.axes) if keepdim or n not in axes]
    return b.step(eager, fused, operands, dtype, kept, rule, level)


def normalization(b):
    """A reduction that is broadcast back over its operand."""
    x = b.pick(least_rank=1)
    reduced = reduction(b, x, keepdim=True)
    if reduced is None:
        return None
    b.tensors.append(reduced)
    template = f"{{0}} {b.random.choice('+*')} {{1}}"
    dtype = _eager_dtype(template, [x, reduced])
    return b.step(template, None, [x, reduced], dtype, x.axes, slack.pointwise())


def along(b):
    name = b.random.choice(("softmax", "log_softmax", "cumsum", "cumsum"))
    x = b.pick() if name == "cumsum" else _floating(b, b.pick())
    axis = b.axis(x) if x.rank else 0
    call = f"{name}({{0}}, {axis})"
    rule = slack.softmax(axis, name == "log_softmax")
    if name == "cumsum":
        rule = slack.summed(1, [axis])
    dtype = _eager_dtype("torch." + call, [x])
    return b.step("torch." + call, "ops." + call, [x], dtype, x.axes, rule, Level.ROUGH)


def matmul(b):
    x = b.pick(least_rank=1)
    x = _floating(b, x) if x.dtype is torch.bool else x
    if b.chance(0.4):
        y = b.with_rank(b.cast(b.pick(newest=0.3), x.dtype), b.random.randint(1, 2))
        y = b.resized(y, {0: (x, x.rank - 1)})
    else:
        batch = [UNIT if b.chance(0.2) else a for a in x.axes[:-2]] if b.chance(0.5) else []
        batch = batch or [b.label()] * (x.rank <= 2 and b.chance(0.15))
        y = b.tensor(x.dtype, [*batch, x.axes[-1], *[b.label()] * (bool(batch) or b.chance(0.8))])
    axes = [*(x.axes[:-2] or y.axes[:-2]), *x.axes[-2:-1], *y.axes[1:][-1:]]
    if x.rank == y.rank == 2 and b.chance(0.3):
        call, bias = "addmm({2}, {0}, {1})", b.tensor(x.dtype, axes[b.random.randint(0, 2) :])
        rule = slack.summed(3)
        return b.step(
            "torch." + call, "ops." + call, [x, y, bias], x.dtype, axes, rule, Level.ROUGH
        )
    return b.step("{0} @ {1}", None, [x, y], x.dtype, axes, slack.summed(2), Level.ROUGH)
