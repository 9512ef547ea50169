"""The seeded short form of `scripts/fuzz_source.py`."""

import collections
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

from fuser.aten import LOWERINGS
from tests.fuzz_source.check import KINDS_FOR, Disagreement, check, shrink
from tests.fuzz_source.generate import generate

SCRIPT = Path(__file__).parents[2] / "scripts" / "fuzz_source.py"


def run(front_end, programs):
    counts = collections.Counter()
    for program in programs:
        try:
            counts += check(program, front_end)
        except Disagreement as failure:
            failure.add_note(f"--seed {program.seed}\n{program}")
            raise
    return counts


def assert_few_excused(counts):
    assert counts["refused"] <= 0.05 * counts["programs"], counts
    assert counts["elements excused"] <= 0.02 * counts["elements"], counts


def test_random_programs_agree_with_eager_through_jit():
    assert_few_excused(run("jit", map(generate, range(60))))


def test_random_programs_agree_with_eager_through_the_backend(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    programs = [generate(seed, KINDS_FOR["backend"]) for seed in range(12)]
    counts = run("backend", programs)
    before = counters["aot_autograd"]["autograd_cache_hit"]
    counts += run("backend", (replace(one, calls=one.calls[::-1]) for one in programs[:4]))
    assert_few_excused(counts)
    assert counters["aot_autograd"]["autograd_cache_hit"] > before


def test_the_script_repeats_its_programs_in_a_second_process():
    command = [sys.executable, SCRIPT, "jit", "--count", "2", "--again", "1"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "kernels loaded from disk" in report.partition("The second process")[2]


@pytest.mark.parametrize("exact", [True, False])
def test_a_small_error_is_noticed_and_its_program_shrunk(exact, monkeypatch):
    flip, error = torch.ops.aten.flip.default, 2**-22 if exact else 1e-4
    wrong = LOWERINGS[flip]._replace(function=lambda ops, x, dims: ops.flip(x, dims) * (1 + error))
    monkeypatch.setitem(LOWERINGS, flip, wrong)
    lines = ("v2 = y + 1", "v3 = x.flip(0)")
    program = replace(generate(0), lines=lines, results=("v2", "v3"), exact=exact, tracked=False)
    with pytest.raises(Disagreement, match="results") as caught:
        check(program, "jit")
    assert shrink(program, "jit", caught.value)[0].lines == lines[1:]
