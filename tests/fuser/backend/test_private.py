"""A torch that lacks optional parts of its private API still compiles, and says what it lost."""

import subprocess
import sys

SCRIPT = """
import pkgutil, torch, torch._dynamo

def lacking(name, resolve=pkgutil.resolve_name):
    if name.startswith("torch") and ":" in name:
        raise AttributeError(name)
    return resolve(name)

pkgutil.resolve_name = lacking
window = lambda x, a: x[:, a:].softmax(-1) * torch.eye(3)[0, 0]
compiled = torch.compile(window, backend="fuser", options={"cache_traces": False})
x = torch.randn(3, 8, requires_grad=True)
for a in (1, -2, 3):
    runs = [(y := f(x, a), torch.autograd.grad(y[0, 0], x)) for f in (compiled, window)]
    torch.testing.assert_close(*runs)
"""


def test_stock_behaviour_stays_and_the_reason_is_logged():
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("op_implementations_checks, so slices will be traced more often") == 1
    assert "traces cannot be watched" in run.stderr
