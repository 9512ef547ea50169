"""Finds the keys that a block of queries may skip: those at the end that its mask hides."""

from codegen.cpu.access import Step
from codegen.cpu.frame import ONE, ZERO, Frame, Scope
from codegen.cpu.llvm import Register, constant
from codegen.cpu.products.blocks import extent
from codegen.cpu.products.packing import Range
from codegen.cpu.sweep import Sweep
from codegen.kernel.attention import Attention, Hiding
from codegen.kernel.ir import Axes


def _after_last_shown(frame: Frame, scope: Scope, hiding: Hiding, rows: Range) -> Register:
    """The last row comes first, since under a causal mask it leaves the others least to search."""
    f, (key,) = frame.f, frame.kernel.inner_axes
    stop, last = f.variable(ONE, "shown"), f.sub(f.add(rows.start, rows.length), 1)

    def visit(step: Step) -> None:
        value = step.get(hiding.position)
        shown = f.compare("une" if value.is_float else "ne", value, hiding.when)
        with f.when(f.any(f.binary("and", shown, step.active) if step.active else shown)):
            stop.set(f.add(step.position, step.count or step.width))

    with f.loop(0, rows.length, hint="back") as back:
        row, extents = f.sub(last, back), [frame.sizes[axis] for axis in rows.axes]
        with frame.count(extents, row, f.add(row, 1)) as positions:
            at_row = frame.bind(scope, rows.axes, positions)
            Sweep(frame, at_row, key, [hiding.position]).run(stop.get(), frame.sizes[key], visit)
    return stop.get()


def _is_finite(frame: Frame, scope: Scope, value: int, first: Register, across: Axes) -> Register:
    """Whether the keys or the values are, from key `first` on."""
    f, (key,) = frame.f, frame.kernel.inner_axes
    total = f.variable(constant("float", 0, frame.width), "zero")

    def visit(step: Step) -> None:
        zero = f.mul(step.get(value), 0)
        total.set(f.add(total.get(), f.select(step.active, zero, 0) if step.active else zero))

    with f.loop(first, frame.sizes[key], hint="hidden") as position:
        at_key, count = frame.bind(scope, [key], [position]), extent(f, frame.sizes, across)
        with frame.spans(at_key, across, ZERO, count) as (inner, low, high):
            Sweep(frame, inner, across[-1], [value]).run(low, high, visit)
    return f.binary("xor", f.any(f.compare("uno", total.get(), 0)), 1)


def keys_needed(
    frame: Frame, scope: Scope, attention: Attention, hiding: Hiding, rows: Range
) -> Register:
    """In eager a NaN or an infinity shows through a mask, so no key is skipped before one."""
    f, scores, mix = frame.f, attention.scores, attention.mix
    stop = _after_last_shown(frame, scope, hiding, rows)
    keys = _is_finite(frame, scope, scores.dots[0].right, stop, scores.depth)
    values = _is_finite(frame, scope, mix.dots[0].right, stop, mix.columns)
    return f.select(f.binary("and", keys, values), stop, extent(f, frame.sizes, mix.depth))
