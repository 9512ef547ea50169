"""Runs PyTorch's own OpInfo samples through the backend, against eager.

    python scripts/check_opinfo.py                     # every op, a few samples of each
    python scripts/check_opinfo.py softmax cat --samples 0 --dynamic --gradients

A sample passes if its results, their strides and its inputs afterwards are eager's. One that also
fails with the `aot_eager` backend, which compiles nothing, is counted as torch's. An op whose
first samples all fall back to ATen, or are not traced, gets no more.
"""

import argparse
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import fuser

DTYPES = ("float32", "bfloat16", "int64", "bool")
UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_")
"""Ops whose results may hold anything."""
UNFUSED = ("passed through ATen", "not traced by Dynamo")


def spread(samples: list[Any], count: int, first: int) -> list[Any]:
    if not count or count >= len(samples):
        return samples
    return [samples[(first + i * len(samples) // count) % len(samples)] for i in range(count)]


def duplicate(x: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, offset and surroundings."""
    if x.layout != torch.strided or x.is_conj() or x.is_neg():
        return x.detach().clone().requires_grad_(x.requires_grad)
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def transposed(x: Any) -> Any:
    """The same values, with the axes in reverse order in memory."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
        return x
    reverse = tuple(reversed(range(x.ndim)))
    return x.detach().permute(reverse).contiguous().permute(reverse).requires_grad_(x.requires_grad)


def widen(x: torch.Tensor) -> torch.Tensor:
    if not x.is_floating_point():
        return duplicate(x)
    return x.detach().double().requires_grad_(x.requires_grad)


def run(function: Callable[..., Any], sample: Any, prepare: Callable[..., Any]) -> list[Any]:
    """The results, then the inputs, then any gradients."""
    args, kwargs = tree_map_only(
        torch.Tensor, prepare, ([sample.input, *sample.args], sample.kwargs)
    )
    torch.manual_seed(0)
    results = tree_leaves(function(*args, **kwargs))
    inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    tracked = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    leaves = [x for x in inputs if x.requires_grad]
    gradients: Any = ()
    if tracked and leaves:
        seeds = [torch.arange(x.numel()).remainder(5).view(x.shape).to(x) - 1 for x in tracked]
        gradients = torch.autograd.grad(tracked, leaves, seeds, materialize_grads=True)
        gradients = [gradient.contiguous() for gradient in gradients]
    return [*results, *inputs, *gradients]


def is_as_accurate(actual: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> bool:
    """No further from the float64 result than twice eager's own error, plus a few ulps."""
    finite = exact.isfinite() & eager.isfinite()
    others = actual[~finite].double()
    agrees = [torch.isclose(others, x[~finite].double(), equal_nan=True) for x in (eager, exact)]
    if not (agrees[0] | agrees[1]).all():
        return False
    if not finite.any():
        return True
    ours, theirs = ((x[finite].double() - exact[finite]).abs().max() for x in (actual, eager))
    return bool(ours <= 2 * theirs + 4 * torch.finfo(eager.dtype).eps * exact[finite].abs().max())


def significant_strides(x: torch.Tensor) -> list[int]:
    return [stride for stride, size in zip(x.stride(), x.shape) if size > 1 and x.numel()]


def differences(op: Any, sample: Any, expected: list[Any], actual: list[Any]) -> Iterator[str]:
    if len(actual) != len(expected):
        yield f"{len(actual)} values, not {len(expected)}"
    for number, (ours, eager) in enumerate(zip(actual, expected)):
        if not isinstance(eager, torch.Tensor):
            if ours != eager and not (ours != ours and eager != eager):
                yield f"value {number} is {ours}, not {eager}"
            continue
        try:
            torch.testing.assert_close(ours, eager, equal_nan=True)
        except AssertionError as error:
            comparable = (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
            exact = (
                run(op, sample, widen)[number] if comparable and eager.is_floating_point() else None
            )
            if exact is None or not is_as_accurate(ours, eager, exact):
                yield f"value {number}: {' '.join(str(error).split())}"
        if eager.layout == torch.strided and significant_strides(ours) != significant_strides(
            eager
        ):
            yield f"value {number} has strides {ours.stride()}, not {eager.stride()}"


def compiled(function: Callable[..., Any], backend: str, dynamic: bool) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    if backend == "jit":
        return fuser.jit(call)
    torch.compiler.reset()
    counters.clear()
    options: Any = {"cache_traces": False} if backend == "fuser" else None
    return torch.compile(call, backend=backend, dynamic=dynamic, options=options)


def problem(op: Any, sample: Any, expected: list[Any], backend: str, dynamic: bool) -> str | None:
    try:
        actual = run(compiled(op.op, backend, dynamic), sample, duplicate)
        return next(differences(op, sample, expected, actual), None)
    except Exception as error:  # noqa: BLE001  (any crash is a finding)
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def check(op: Any, dtype: torch.dtype, options: argparse.Namespace) -> Iterator[str]:
    tracked = options.gradients and dtype in op.supported_backward_dtypes(options.device)
    tracked = tracked and op.supports_autograd and dtype.is_floating_point
    torch.manual_seed(0)
    samples = list(op.sample_inputs_func(op, options.device, dtype, tracked))
    for sample in spread(samples, options.samples, options.first):
        sample = sample.transform(transposed) if options.transposed else sample
        try:
            expected = run(op, sample, duplicate)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            yield "refused by eager"
            continue
        fallbacks = fuser.stats().fallback_ops
        found = problem(op, sample, expected, "jit" if options.jit else "fuser", options.dynamic)
        if found is None and not (options.jit or counters["stats"]["unique_graphs"]):
            yield "not traced by Dynamo"
        elif found is None:
            yield "passed" if fuser.stats().fallback_ops == fallbacks else "passed through ATen"
        elif options.jit and found.startswith("TraceError"):
            print(f"refused: {op.full_name} {dtype}: {found[:150]}", flush=True)
            yield "refused by jit"
        elif problem(op, sample, expected, "aot_eager", options.dynamic):
            print(f"in torch too: {op.full_name} {dtype}: {found[:150]}", flush=True)
            yield "wrong in torch too"
        else:
            print(f"FAILED {op.full_name} {dtype}: {found}\n  {sample.summary()[:300]}", flush=True)
            yield "failed"


def while_worthwhile(outcomes: Iterator[str], patience: int) -> Iterator[str]:
    fused = False
    for count, outcome in enumerate(outcomes, 1):
        yield outcome
        fused = fused or outcome not in UNFUSED
        if count == patience and not fused:
            return


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="only these ops")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--samples", type=int, default=3, help="for each op and type; 0 is all")
    parser.add_argument("--unfused", type=int, default=2, help="the same, if left to ATen")
    parser.add_argument("--first", type=int, default=0, help="shifts which samples are taken")
    parser.add_argument("--start", default="", help="resume at the op with this name")
    parser.add_argument("--dynamic", action="store_true", help="trace with symbolic sizes")
    parser.add_argument("--gradients", action="store_true", help="check the backward pass too")
    parser.add_argument("--transposed", action="store_true", help="reverse the inputs' strides")
    parser.add_argument("--jit", action="store_true", help="use fuser.jit, not the backend")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    # Dynamo times each trace's guards, after a cache flush that takes as long as the trace.
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    torch._dynamo.config.run_gc_after_compile = False
    totals: Counter[str] = Counter()
    for op in sorted(op_db, key=lambda op: op.full_name):
        chosen = not options.names or {op.name, op.full_name} & set(options.names)
        if not chosen or op.full_name < options.start or op.name.startswith(UNDEFINED):
            continue
        print(
            f"{totals.total():6} samples; {op.full_name:60}", end="\r", file=sys.stderr, flush=True
        )
        for dtype in (getattr(torch, name) for name in options.dtypes):
            if dtype in op.supported_dtypes(options.device):
                totals.update(while_worthwhile(check(op, dtype, options), options.unfused))
    print(", ".join(f"{count} {outcome}" for outcome, count in totals.most_common()).ljust(80))
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
