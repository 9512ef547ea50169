"""Time and memory of each compiler stage, on graphs of N and 10 N ops.

    python scripts/benchmark_scaling.py [--memory | --calls] [--divide 10] [graph ...]

Times are the process's CPU time, and the least of a few rounds that take both sizes in turn.
"""

import argparse
import cProfile
import gc
import os
import sys
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import fuser
from benchmarks import large_graphs
from benchmarks.large_graphs import LargeGraph
from codegen.fuse.grouping import segment
from codegen.fuse.lowered import lower_all
from codegen.pipeline import link
from codegen.plan.assemble import assemble
from codegen.plan.memory import plan_memory
from codegen.plan.verify import verify
from concretize.collector import collector_paused
from concretize.normalize.normalize import normalize
from fuser.service.runtime import torch_runtime
from fuser.service.targets import target_for

SIZES = {
    "chain": 20_000,
    "chain_of_scalars": 20_000,
    "cache_updates": 10_000,
    "parallel_units": 2_000,
    "pair_sums": 600,
}
ROUNDS = 3
Meter = Callable[[dict[str, float], str], AbstractContextManager[None]]


@contextmanager
def _seconds(costs: dict[str, float], stage: str) -> Iterator[None]:
    gc.collect()
    start = time.process_time()
    yield
    costs[stage] = time.process_time() - start


@contextmanager
def _megabytes(costs: dict[str, float], stage: str) -> Iterator[None]:
    """The peak of the Python memory that the stage allocates."""
    gc.collect()  # it empties Python's free lists, whose reuse is not traced
    tracemalloc.start()
    yield
    costs[stage] = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()


@contextmanager
def _calls(costs: dict[str, float], stage: str) -> Iterator[None]:
    """Thousands of function calls: a measure of work that is the same in every run."""
    with cProfile.Profile() as profile:
        yield
    costs[stage] = sum(entry.callcount for entry in profile.getstats()) / 1e3


def _define(graph: LargeGraph) -> fuser.FusionDefinition:
    with fuser.FusionDefinition() as fd:
        values: list[Any] = [
            fd.from_pytorch(x) if torch.is_tensor(x) else fd.define_scalar(dtype=torch.int64)
            for x in graph.inputs
        ]
        fd.add_output(graph.program(fd.ops, *values), values[0] if graph.in_place else None)
    return fd


def _stages(graph: LargeGraph, meter: Meter) -> dict[str, float]:
    costs: dict[str, float] = {}
    with meter(costs, "define"):
        fd = _define(graph)
    with meter(costs, "concretize"):
        call = fd.concretize(graph.inputs)
    with collector_paused():  # as it is while the service builds a plan
        with meter(costs, "normalize"):
            normalized = normalize(call.graph)
        with meter(costs, "segment"):
            segments = segment(normalized)
        with meter(costs, "lower"):
            lowered = lower_all(segments)
        with meter(costs, "plan"):
            plan = verify(plan_memory(assemble(call, lowered, torch.device("cpu"), False)))
        with meter(costs, "host"):
            link(plan, target_for, lambda tuned: defaultdict(dict), torch_runtime(), "benchmark")
    return costs


def _to_result(graph: LargeGraph) -> str:
    fuser.reset()
    costs: dict[str, float] = {}
    with _seconds(costs, "first"):
        fd = _define(graph)
        fd.execute(graph.inputs)
    with _seconds(costs, "again"):
        fd.execute(graph.inputs)
    kernels = fuser.stats().kernels_compiled
    return f"{costs['first']:.2f} s, {kernels} kernels; next call {costs['again'] * 1e3:.1f} ms"


def _report(name: str, size: int, meter: Meter, unit: str) -> None:
    make = getattr(large_graphs, name)
    rounds = [
        [_stages(make(count), meter) for count in (size // 10, size)]
        for _ in range(ROUNDS if meter is _seconds else 1)
    ]
    print(f"\n{name:18}{size // 10:>9}{size:>9}  ({unit})")
    for stage in rounds[0][0]:
        small, large = (min(run[stage] for run in runs) for runs in zip(*rounds))
        print(f"  {stage:16}{small:9.3f}{large:9.3f}{large / small:7.1f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", help=", ".join(SIZES))
    parser.add_argument("--memory", action="store_true", help="measure memory instead of time")
    parser.add_argument("--calls", action="store_true", help="count calls instead of time")
    parser.add_argument("--divide", type=int, default=1, help="make every graph this much smaller")
    arguments = parser.parse_args()
    os.environ["FUSER_CACHE_SIZE_MB"] = "0"  # so that every kernel is really compiled
    torch.set_num_threads(1)
    meter, unit = (_calls, "thousand calls") if arguments.calls else (_seconds, "s")
    if arguments.memory:
        meter, unit = _megabytes, "MB"
    _to_result(large_graphs.chain(50))  # so that no stage pays for an import
    for name in arguments.graphs or SIZES:
        size = max(SIZES[name] // arguments.divide, 200)
        _report(name, size, meter, unit)
    if meter is _seconds and not arguments.graphs:
        print("\n500 units, definition to result:", _to_result(large_graphs.parallel_units(500)))


if __name__ == "__main__":
    main()
