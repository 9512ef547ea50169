"""Runs a share of the tests marked `gpu` where there is none. `scripts/check-simulated-gpu` runs
them all."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

MODELS = "tests/fuser/backend/test_models.py"
ONE_FUSION = f"{MODELS}::test_on_a_gpu_each_pass_is_one_fusion_that_matches_eager"


def passed_on_simulated_gpu(*arguments):
    if not shutil.which("g++"):
        pytest.skip("the simulated device is built with g++")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.simulated_gpu", *arguments]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "skipped" not in run.stdout
    return int(re.search(r"(\d+) passed", run.stdout)[1])


def test_programs_on_several_devices_match_eager():
    through_backend = "norm or is_saved or that_line or arithmetic or index or second_gpu"
    chosen = f"not backend or {through_backend}"
    files = "tests/fuser/test_devices.py", "tests/fuser/test_determinism.py"
    assert passed_on_simulated_gpu(*files, "-m", "gpu", "-k", chosen) > 70


def test_models_compile_for_an_h100_and_match_eager_in_the_interpreter():
    """Each model, precision and fused attention kernel, and both kinds of pass."""
    cases = [
        "llama-float32-efficient-training",
        "gpt2-bfloat16-flash-training",
        "distilbert-bfloat16-cudnn-inference",
        "t5-float32-efficient-inference",
    ]
    tests = [f"{ONE_FUSION}[{case}]" for case in cases]
    assert passed_on_simulated_gpu("--gpu-kernels=sm_90", *tests) == len(cases)
