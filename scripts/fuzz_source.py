"""Runs random programs in plain PyTorch through `fuser.jit` or the backend, beside eager.

    python scripts/fuzz_source.py jit --count 10000
    python scripts/fuzz_source.py backend --count 1000

Program number `n` depends on `n` and `--without` alone, so `--seed n` resumes a run or repeats a
failure. Afterwards a second process repeats some programs on the disk caches that the first left,
with their calls in the opposite order.
"""

import argparse
import collections
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import fuser
from tests.fuzz_source.check import KINDS_FOR, Disagreement, check, shrink
from tests.fuzz_source.generate import KINDS, generate

_PROGRESS_SECONDS = 60


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("front_end", choices=KINDS_FOR)
    parser.add_argument("--seed", type=int, default=0, help="the number of the first program")
    parser.add_argument("--count", type=int, default=1000, help="how many programs to run")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--without", nargs="*", choices=sorted(KINDS), default=[])
    parser.add_argument("--again", type=float, default=0.1, help="the share that is repeated")
    parser.add_argument("--keep-going", action="store_true", help="do not stop at a failure")
    parser.add_argument("--show-refused", action="store_true", help="name each refused program")
    parser.add_argument("--warm", metavar="FOLDER", help="be the second process, on these caches")
    return parser.parse_args()


def _run(options: argparse.Namespace) -> collections.Counter[str]:
    counts = collections.Counter[str]()
    kinds = KINDS_FOR[options.front_end] - set(options.without)
    start = shown = time.monotonic()
    streak = 0
    for seed in range(options.seed, options.seed + options.count):
        program = generate(seed, kinds)
        if options.warm:
            program = replace(program, calls=program.calls[::-1])
        try:
            found = check(program, options.front_end)
            if options.show_refused and found["refused"]:
                print(f"REFUSED --seed {seed}", *(w for w in found if ":" in w), flush=True)
            counts += found
            streak += 1
        except Disagreement as failure:
            small, failure = shrink(program, options.front_end, failure)
            print(f"FAILED --seed {seed}\n{small}\n{failure}\n", flush=True)
            counts.update(["programs", "failures"])
            streak = 0
        now = time.monotonic()
        if now - start > options.seconds or not (streak or options.keep_going):
            break
        if now - shown > _PROGRESS_SECONDS:
            so_far = f"{streak} in a row, up to seed {seed}, {counts['refused']} refused"
            print(f"{now - start:.0f} s: {so_far}", flush=True)
            shown = now
    which = "second" if options.warm else "first"
    print(f"The {which} process ended after {time.monotonic() - start:.0f} s, {streak} in a row.")
    for what, count in sorted((counts + _loaded(options.front_end)).items()):
        print(f"{count:>10,}  {what}", flush=True)
    return counts


def _loaded(front_end: str) -> collections.Counter[str]:
    counts = collections.Counter({"kernels loaded from disk": fuser.stats().disk_hits})
    if front_end == "backend":
        from torch._dynamo.utils import counters

        counts["traces loaded from disk"] = counters["aot_autograd"]["autograd_cache_hit"]
    return counts


def main() -> int:
    options = _arguments()
    with tempfile.TemporaryDirectory() as fresh:
        folder = Path(options.warm or fresh)
        os.environ["FUSER_CACHE_DIR"] = str(folder / "kernels")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "traces")
        os.environ.pop("FUSER_CACHE_SIZE_MB", None)
        counts = _run(options)
        again = round(counts["programs"] * options.again)
        if counts["failures"] or options.warm or not again:
            return int(counts["failures"] > 0)
        second = [sys.executable, *sys.argv, "--count", str(again), "--warm", fresh]
        return subprocess.run(second, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
