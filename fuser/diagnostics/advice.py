"""What to do about each cause. `{0}` is the argument that changed."""

import re

from concretize.concrete.key import Kind

_WARM_UP = "Each case is built once: build them all before traffic with `fuser.warm_up`."

SOMETIMES_ONE = (
    "`{0}` sometimes gives a size of 1, which is a different program. Build both before traffic: "
    "`fuser.warm_up`, with a `fuser.Range` that reaches that case."
)
LAYOUT = "`{0}` arrives in more than one layout. Pass `{0}.contiguous()`."
SOMETIMES_EMPTY = (
    "`{0}` sometimes leaves nothing to compute. Skip such calls, or include them in "
    "`fuser.warm_up`."
)
_BOUND = f"`{{0}}` moves between the ends and the inside of its axis. {_WARM_UP}"
_SHAPES = f"The ops fit together in another way as `{{0}}` changes. {_WARM_UP}"
_PRODUCT = f"`{{0}}` chooses between a generated product and the library. {_WARM_UP}"

FOR_FIELD = {
    Kind.EMPTY: SOMETIMES_EMPTY,
    Kind.LAYOUT: LAYOUT,
    Kind.OVERLAP: "An input that is written sometimes shares memory with one that is read. "
    "Pass a `clone()` of the one that is read.",
    Kind.STEP: f"A step of 1, a greater step and a negative step are three programs. {_WARM_UP}",
    Kind.START: _BOUND,
    Kind.STOP: _BOUND,
    Kind.LENGTH: _SHAPES,
    Kind.INDEX: "`{0}` changes sign. Pass the index counted from the front: `index % size`.",
    Kind.SIZE: "`{0}` is sometimes -1. Pass the size itself.",
    Kind.BROADCAST: SOMETIMES_ONE,
    Kind.GROUPING: _SHAPES,
    Kind.VIEW: f"The op sometimes has to copy, depending on `{{0}}`. {_WARM_UP}",
    Kind.RESIZE: f"`{{0}}` switches between padding, cropping and doing nothing. {_WARM_UP}",
    Kind.REDUCED: SOMETIMES_ONE,
    Kind.ROWS: _PRODUCT,
    Kind.PROPORTIONS: _PRODUCT,
    Kind.DETERMINISM: "Call `torch.use_deterministic_algorithms` once, before the first call.",
}
FOR_OUTCOME = {"one": SOMETIMES_ONE, "empty": SOMETIMES_EMPTY, "zero": SOMETIMES_EMPTY}
"""For a length or a size, whichever op decided it."""

VARIANT = f"A kernel has a few variants, which `{{0}}` chooses among. {_WARM_UP}"
ALIGNMENT = (
    "Vector loads need every row to start on a multiple of 16 bytes. Keep `{0}` to that, or build "
    "both variants before traffic with `fuser.warm_up`."
)
TF32 = "Choose the precision of float32 products once, before the first call."
EVICTED = "More plans are in use than are kept. Those built by `fuser.warm_up` are never evicted."

TENSOR_TYPE = "Each dtype, rank and device of `{0}` is traced apart. Convert it before the call."
NUMBER_TYPE = "`{0}` is sometimes an int and sometimes a float. Always pass `float({0})`."
CAPTURED_NUMBER = (
    "`{0}` is no argument, so its value is fixed in the trace. Pass it as an argument, which stays "
    "symbolic."
)
FIXED_FLOAT = (
    "Each value of `{0}` is traced apart. Pass it as a tensor of rank 0, `torch.tensor({0})`, and "
    "compute with that."
)
STRING = (
    "Each value of the string `{0}` is traced apart. Keep labels out of the compiled function, and "
    "pass only what it computes with."
)
BRANCH = (
    "Python needs the value of `{0}` here, so each answer is traced apart. Compute with the number "
    "itself, or choose with `torch.where`."
)
STATIC = (
    "Dynamo fixes `{0}` until it sees it change. `torch.compile(..., dynamic=True)` leaves it "
    "symbolic from the first call."
)
LIMIT = (
    "Remove the cause of these traces. If there can only be a few, raise "
    "`torch._dynamo.config.{0}`."
)
INFERENCE = (
    "Dynamo traces apart a tensor that was made under `torch.inference_mode` and one that was not. "
    "Make `{0}` inside the block, or pass `{0}.clone()` from there."
)

GRAPH_BREAK = (
    "Nothing is fused across this line. `torch.compile(..., fullgraph=True)` makes it an error "
    "with Dynamo's full reason. Move the line out of the function, or try `fuser.jit`."
)
SKIPPED = (
    "The function's own ops all run in eager, as after any graph break inside a loop or a `try`. "
    "Move the line out of the function, or try `fuser.jit`. With `fullgraph=True` it is an error."
)
LEFT_TO_ATEN = (
    "Its operands and its result go through memory. If that shows in a profile, write it with "
    "ops that fuser lowers, which the manual lists."
)

IN_AN_OBJECT = (
    "`{0}` is held by an object, where `fuser.warm_up` cannot vary it. Make one call of each case "
    "before traffic, or pass it as an argument of its own."
)
MULTIPLYING = (
    "This graph's decisions multiply, and these cannot be left open, so it may need more plans "
    "than `fuser.warm_up` will build. Keep each to one case, or compile independent parts apart."
)
FROM_DATA = (
    "A tensor's data decides this, and no range says what that holds. Each case is built once: "
    "before traffic, make calls whose data gives sizes of 0, 1 and more."
)
BY_WARM_UP = {
    *(SOMETIMES_ONE, _BOUND, _SHAPES, VARIANT),
    *(FOR_FIELD[kind] for kind in (Kind.STEP, Kind.VIEW, Kind.RESIZE, Kind.ROWS)),
}
"""The advice whose only remedy is `warm_up`."""

_MEASURE = re.compile(r"\.\w+\(\d*\)( % 16)?$")


def about(template: str, *names: str) -> str:
    """`names` are those of the values that changed, such as `n` or `cache.keys.size(2)`."""
    if template in BY_WARM_UP and names and all("." in _MEASURE.sub("", name) for name in names):
        template = IN_AN_OBJECT
    return template.format("` or `".join(names))
