import torch

import fuser
from codegen.plan.arena import LARGEST


def layers(x, weights):
    for up, down in weights:
        x = x + ((x @ up).relu() @ down).softmax(-1)
    return x


def allocations(call):
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = profile.profiler.kineto_results.events()
    return sum(event.name() == "[memory]" and event.nbytes() > 0 for event in events)


def test_small_temporaries_share_one_block_and_large_ones_do_not():
    weights = [(torch.randn(8, 24) / 3, torch.randn(24, 8) / 5) for _ in range(20)]
    weights = [torch.nn.ParameterList(pair).requires_grad_(False) for pair in weights]
    model = torch.nn.ModuleList(weights)
    fast, counts = fuser.jit(lambda model, x: layers(x, model)), []
    for rows in (5, LARGEST // 96 + 1):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(fast(model, x), layers(x, model), rtol=1e-3, atol=1e-3)
        counts.append(allocations(lambda: fast(model, x)))  # noqa: B023
    assert counts[0] <= 3 and counts[1] >= 20
