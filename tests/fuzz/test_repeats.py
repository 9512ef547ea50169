"""Copies of a random program in one fusion share their lowering, and must not share arguments."""

import random

import torch

import fuser
from codegen.fuse import repeats
from tests.fuzz.check import calls
from tests.fuzz.generate import generate
from tests.fuzz.program import NAMES, Step

COPIES = 3


def _stacked(x):
    if not torch.is_tensor(x):
        return x
    return torch.stack([x * (n + 1) if x.is_floating_point() else x for n in range(COPIES)])


def _repeated(program, stacks):
    """A matmul after each copy keeps it out of its neighbour's kernels."""
    with fuser.FusionDefinition() as fd:
        given = [
            fd.from_pytorch(x) if torch.is_tensor(x) else fd.define_scalar(dtype=value.dtype)
            for value, x in zip(program.inputs, stacks)
        ]
        barrier = fd.define_tensor([2, 2])
        for number in range(COPIES):
            scope = NAMES | {"fd": fd, "ops": fd.ops}
            for value, x in zip(program.inputs, given):
                scope[value.name] = x if value.axes is None else x[number]
            exec("\n".join(s.text(s.fused) for s in program.steps if isinstance(s, Step)), scope)
            for value in program.outputs:
                fd.add_output(scope[value.name])
            barrier = barrier @ barrier
        fd.add_output(barrier)
    return fd


def compare(seed):
    program = generate(random.Random(seed))
    expected = next(calls(program, seed, 0), None)
    if expected is None or expected.failure or program.writes:
        return
    stacks, alone = [_stacked(x) for x in expected.inputs], program.define()
    try:
        copies = [
            alone.execute([x[number] if torch.is_tensor(x) else x for x in stacks])
            for number in range(COPIES)
        ]
    except fuser.FuserError:  # scaling the floats made an index or a divisor bad
        return
    *together, _ = _repeated(program, stacks).execute([*stacks, torch.eye(2)])
    torch.testing.assert_close(together, [x for copy in copies for x in copy], equal_nan=True)


def test_copies_of_a_random_program_give_what_it_gives_alone(monkeypatch):
    shared, moved = [], repeats._moved
    monkeypatch.setattr(repeats, "_moved", lambda *args: shared.append(1) or moved(*args))
    for seed in range(80):
        compare(seed)
    assert len(shared) > 40
