"""The benchmark's own checks."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.measure import require_compiled

JOBS = """
import os
from benchmarks.parallel import run_jobs

jobs = {"dies": lambda: os._exit(1), "raises": lambda: 1 / 0, "works": lambda: lambda: 7}
for name, figures, failure in run_jobs(jobs, workers=2):
    print(name, figures, failure and failure.splitlines()[-1])
"""


def test_a_contender_that_runs_in_eager_fails():
    def doubled(x):
        return x * 2

    compiled, x = torch.compile(doubled, backend="fuser"), torch.ones(3)
    compiled(x)
    require_compiled("fuser", lambda: compiled(x), [doubled.__code__])
    with torch.compiler.set_stance("force_eager"), pytest.raises(AssertionError, match="in eager"):
        require_compiled("fuser", lambda: compiled(x), [doubled.__code__])


def test_a_job_that_fails_costs_no_other_its_figures():
    command, root = [sys.executable, "-c", JOBS], Path(__file__).parent.parent
    assert subprocess.check_output(command, cwd=root, text=True).splitlines() == [
        "dies None its process died",
        "raises None ZeroDivisionError: division by zero",
        "works 7 None",
    ]
