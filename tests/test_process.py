"""What fuser does to the process that imports it, and to that process's children."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

IMPORT = """
import sys, torch

def snapshot():
    owners = torch, torch.Tensor, torch.nn.functional, torch.autograd.Function
    return [dict(vars(owner)) for owner in owners], torch.get_num_threads()

before, modules = snapshot(), set(sys.modules)
import fuser
loaded = set(sys.modules) - modules
assert not loaded & {"triton", "llvmlite", "sympy", "rich", "torch._dynamo"}, loaded
after = snapshot()
assert before[1] == after[1]
assert all(new[name] is old[name] for old, new in zip(before[0], after[0]) for name in old)
"""

WORKERS = """
import sys, torch, fuser

@fuser.jit
def window(x, a):
    return x[:, a:].softmax(-1)

@fuser.jit
def only_in_workers(x):
    return x.sin().sum(0)

class Windows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, number):
        x = torch.randn(300, 400 + number)
        torch.testing.assert_close(window(x, number), x[:, number:].softmax(-1))
        torch.testing.assert_close(only_in_workers(x), x.double().sin().sum(0).float())
        return number

if __name__ == "__main__":
    torch.set_num_threads(2)
    window(torch.randn(300, 400), 1)  # the parent has a kernel, and its threads have run
    loader = torch.utils.data.DataLoader(
        Windows(), num_workers=2, multiprocessing_context=sys.argv[1], timeout=300
    )
    assert [int(number) for number in loader] == [0, 1, 2, 3]
"""

AFTER_MAIN = """
import os, threading, torch, fuser

@fuser.jit
def two_kernels(x):
    return x.softmax(-1), x[1:].sum(0)

def serve():
    threading.main_thread().join()
    for shape in (5, 70), (1024, 4):
        x = torch.randn(shape)
        torch.testing.assert_close(two_kernels(x)[0], x.softmax(-1))
    print("served")

os.environ["FUSER_BACKGROUND_COMPILE"] = "1"
threading.Thread(target=serve).start()
"""


def test_a_thread_compiles_after_the_main_thread_has_ended():
    done = subprocess.run(
        [sys.executable, "-c", AFTER_MAIN], cwd=ROOT, check=True, capture_output=True, text=True
    )
    assert done.stdout == "served\n", done.stderr


FORK_WHILE_TRACING = """
import os, signal, threading, torch, fuser
from fuser.tracing import function

make_trace, tracing, forked = function.make_trace, threading.Event(), threading.Event()

def slow_trace(*arguments):
    if not tracing.is_set():
        tracing.set()
        forked.wait()
    return make_trace(*arguments)

function.make_trace = slow_trace
double = fuser.jit(lambda x: x * 2)
threading.Thread(target=double, args=[torch.ones(3)]).start()
tracing.wait()
if not os.fork():
    signal.alarm(120)
    os._exit(double(torch.ones(3)).tolist() != [2, 2, 2])
forked.set()
assert os.wait()[1] == 0
"""


def test_importing_loads_no_compiler_and_changes_nothing_in_torch():
    subprocess.run([sys.executable, "-c", IMPORT], cwd=ROOT, check=True)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers_run_old_and_new_kernels(start, tmp_path, monkeypatch):
    script = tmp_path / "load.py"
    script.write_text(WORKERS)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    subprocess.run([sys.executable, script, start], check=True)


def test_a_child_forked_while_a_thread_traces_can_call_that_function():
    subprocess.run([sys.executable, "-c", FORK_WHILE_TRACING], cwd=ROOT, check=True)
