"""Draws a whole program from a source of randomness."""

from tests.fuzz import computing, moving, updating
from tests.fuzz.builder import Builder

_COMPUTING = {
    computing.pointwise: 12,
    computing.composite: 1,
    computing.cast: 2,
    computing.outgrown: 2,
    computing.scalar_arithmetic: 1,
    computing.reduction: 5,
    computing.normalization: 2,
    computing.along: 2,
    computing.matmul: 2,
}
_MOVING = {
    moving.slice_: 5,
    moving.reshape: 5,
    moving.permute: 3,
    moving.pad: 3,
    moving.cat: 2,
    **dict.fromkeys((moving.select, moving.flip, moving.unit_axis, moving.expand), 1),
    **dict.fromkeys((moving.stencil, moving.roll, moving.copy, moving.create, moving.repeat), 1),
    updating.gather: 3,
    updating.update: 2,
}


def _spread(*tables):
    return [move for table in tables for move, weight in table.items() for _ in range(weight)]


_MIXES = (
    _spread(_COMPUTING, _MOVING),
    _spread(_COMPUTING, _MOVING, _MOVING, _MOVING),
    _spread(_COMPUTING, _COMPUTING, _COMPUTING, _MOVING),
)


def generate(random, most_moves=6):
    b = Builder(random)
    program, moves = b.program, random.choice(_MIXES)
    first = b.tensor()
    targets = [first] if b.chance(0.3) else []
    if targets and b.chance(0.4):
        targets.append(b.tensor(first.dtype, first.axes if b.chance(0.7) else None))
    versions = {target: target for target in targets}
    for _ in range(random.randint(1, most_moves)):
        target = random.choice(targets) if targets and b.chance(0.4) else None
        if target and target.rank:
            value = versions[target] = updating.update(b, versions[target])
        else:
            value = random.choice(moves)(b)
        if value:
            b.tensors.append(value)
    newest = b.tensors[-1]
    for target, version in versions.items():
        is_final = version != target and b.chance(0.8)
        program.writes[target] = version if is_final else updating.final_value(b, version)
    if not targets or b.chance(0.7):
        program.outputs.append(newest)
    while b.chance(0.3):
        program.outputs.append(random.choice(b.tensors))
    return program
