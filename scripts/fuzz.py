"""The long form of the differential fuzzer: `python scripts/fuzz.py --count 20000`.

Program number `n` depends on `n` alone, so `--seed n` resumes a run or repeats a failure.
"""

import argparse
import collections
import os
import random
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.fuzz.check import Disagreement, check
from tests.fuzz.generate import generate
from tests.fuzz.layers import check_layer

_PROGRESS_SECONDS = 10


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the number of the first program")
    parser.add_argument("--count", type=int, default=20_000, help="how many programs to run")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--target", choices=("cpu", "interpreter", "cuda"), default="cpu")
    parser.add_argument("--moves", type=int, default=6, help="the most random moves in a program")
    parser.add_argument("--large", type=float, help="the share of programs with one large call")
    parser.add_argument("--layers", action="store_true", help="products and attention instead")
    parser.add_argument("--keep-going", action="store_true", help="do not stop at a failure")
    return parser.parse_args()


def main() -> int:
    options = _arguments()
    os.environ["FUSER_TARGET"] = "triton" if options.target == "interpreter" else "auto"
    os.environ.setdefault("FUSER_CACHE_SIZE_MB", "0")
    default_large = 0.005 if options.target == "interpreter" else 0.05
    large = default_large if options.large is None else options.large
    counts = collections.Counter[str]()
    start = shown = time.monotonic()
    streak = 0
    for seed in range(options.seed, options.seed + options.count):
        try:
            if options.layers:
                counts += check_layer(seed)
            else:
                program = generate(random.Random(seed), options.moves)
                counts += check(program, seed, large, gpu=options.target == "cuda")
            streak += 1
        except Disagreement as failure:
            print(f"FAILED --seed {seed}: {failure}", flush=True)
            counts["failures"] += 1
            streak = 0
        except BaseException as error:
            error.add_note(f"This was --seed {seed}.")
            raise
        now = time.monotonic()
        stops = now - start > options.seconds or (not streak and not options.keep_going)
        if stops or now - shown > _PROGRESS_SECONDS or seed + 1 == options.seed + options.count:
            totals = ", ".join(f"{count} {what}" for what, count in sorted(counts.items()))
            print(
                f"{now - start:.0f} s: {streak} in a row, up to seed {seed}; {totals}", flush=True
            )
            shown = now
        if stops:
            break
    return int(counts["failures"] > 0)


if __name__ == "__main__":
    sys.exit(main())
