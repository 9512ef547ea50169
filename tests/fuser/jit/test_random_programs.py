"""Random chains of views and writes, against eager."""

import random

import pytest
import torch

import fuser
from tests.fuser.backend.oracle import assert_matches, duplicate

VALUES = (
    *("{0}[a:b]", "{0}[..., a:]", "{0}[..., ::2]", "{0}[-1:]", "{0}[None]", "{0}[None][0]"),
    *("{0}.transpose(0, -1)", "{0}.reshape(-1)", "{0}.reshape({0}.shape[0], -1)"),
    *("{0}.contiguous()", "{0}.narrow(-1, 0, {0}.size(-1) // 2)", "{0}.chunk(2, -1)[0]"),
    *("{0} + 1", "{0}.clone()", "torch.cat([{0}, {0}], -1)", "{0}.sum(0, keepdim=True)"),
)
WRITES = (
    *("{0}.add_(1)", "{0}[a:] = 3", "{0}[..., :b] *= 2", "{0}.copy_({0}.flip(0))"),
    *("{0}.mul_({1}.sum().tanh())", "{0}[..., -1:] = {1}.numel()"),
    "{0}.add_(1 if {1}.size(-1) > 2 else 2)",
)


def program(rng):
    names, lines = ["x", "y"], ["def function(x, y, a, b):"]
    for number in range(rng.randint(3, 8)):
        if rng.random() < 0.6:
            lines.append(f"v{number} = " + rng.choice(VALUES).format(rng.choice(names[-3:])))
            names.append(f"v{number}")
        else:
            lines.append(rng.choice(WRITES).format(rng.choice(names), rng.choice(names)))
    return "\n    ".join([*lines, "return " + ", ".join(rng.sample(names, 2))])


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_matches_eager(seed):
    rng, scope = random.Random(seed), {"torch": torch}
    source = program(rng)
    print(source)
    exec(source, scope)
    function, jitted = scope["function"], fuser.jit(scope["function"])
    for layout in (lambda x: x, lambda x: x.t(), lambda x: x[:, 1:]):
        x, y = (torch.randn(rng.randint(1, 4), rng.randint(2, 5)).double() for _ in "xy")
        arguments = layout(x), y, rng.randint(-1, 2), rng.randint(-2, 5)
        try:
            function(*duplicate(arguments))
        except RuntimeError:  # such as a reshape of nothing
            continue
        assert_matches(jitted, function, *arguments)
