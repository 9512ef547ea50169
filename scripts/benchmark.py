"""Times fuser beside eager and Inductor, and writes JSON, a table and a plot.

Sections that are not run keep the figures already in the output folder.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from rich.progress import track

from benchmarks import cold, report
from benchmarks.calls import measure_calls
from benchmarks.contenders import CONTENDERS
from benchmarks.kernels import ALL_SCALES, NAMES, measure_workload
from benchmarks.models import MODELS

HUGE_PAGES = "large_huge_pages"
SECTIONS = ("small", "medium", "large", HUGE_PAGES, "calls", "models", "first", "stream")


def describe_machine(device):
    cpu = platform.machine()
    if sys.platform == "linux":
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next((line.partition(": ")[2] for line in lines if "model name" in line), cpu)
    huge_pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    mode = (
        huge_pages.read_text().partition("[")[2].partition("]")[0]
        if huge_pages.exists()
        else "none"
    )
    return {
        "Device": torch.cuda.get_device_name() if device == "cuda" else cpu,
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "transparent huge pages": mode,
        "torch": torch.__version__,
    }


def with_huge_pages(options):
    """Torch reads its setting once, so this takes a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            __file__,
            "large",
            "--output",
            folder,
            "--workloads",
            *options.workloads,
        ]
        subprocess.run(
            command, env=os.environ | {"THP_MEM_ALLOC_ENABLE": "1"}, check=True, stdout=sys.stderr
        )
        return json.loads(Path(folder, "benchmark.json").read_text())["workloads"]["large"]


def first_results(device):
    rows = {
        name: {
            c: cold.from_cold("first_result", c, device, name)[0]
            for c in ("inductor", "fuser", "fuser_jit")
        }
        for name in track(cold.FIRST_RESULT_WORKLOADS, "first results")
    }
    starts = {
        contender: cold.from_cold("first_logits", contender, device, runs=2)
        for contender in track(("inductor", "fuser", "aot_eager"), "distilgpt2, from cold")
    }
    for run, caches in enumerate(("empty", "warm")):
        rows[f"distilgpt2, {caches} caches"] = {name: times[run] for name, times in starts.items()}
    return rows


def run_section(section, options, results):
    device = options.device
    if section in ALL_SCALES:
        results.setdefault("workloads", {})[section] = [
            measure_workload(name, section, CONTENDERS, device, options.seconds)
            for name in track(options.workloads, section, auto_refresh=False)
        ]
    elif section == HUGE_PAGES:
        results.setdefault("workloads", {})["large, THP_MEM_ALLOC_ENABLE=1"] = with_huge_pages(
            options
        )
    elif section == "calls":
        results[section] = measure_calls(device)
    elif section == "models":
        results[section] = {
            name: MODELS[name](device) for name in track(MODELS, section, auto_refresh=False)
        }
    elif section == "first":
        results[section] = first_results(device)
    else:
        contenders = [name for name in CONTENDERS if name != "inductor_static"]
        results[section] = {
            c: cold.from_cold("stream", c, device)[0] for c in track(contenders, section)
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=", ".join((*SECTIONS, "huge"))
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES, metavar="NAME")
    parser.add_argument("--seconds", type=float, default=1.0, help="spent timing each workload")
    parser.add_argument("--output", type=Path, default=Path("results"))
    options = parser.parse_args()
    default = ["huge" if s == HUGE_PAGES and options.device == "cuda" else s for s in SECTIONS]
    for section in set(options.sections) - {*SECTIONS, "huge"}:
        parser.error(f"there is no section {section!r}")
    options.output.mkdir(parents=True, exist_ok=True)
    saved, machine = options.output / "benchmark.json", describe_machine(options.device)
    results = json.loads(saved.read_text()) if saved.exists() else {}
    if results.get("machine") != machine:
        results = {"machine": machine}
    for section in options.sections or default:
        run_section(section, options, results)
        saved.write_text(json.dumps(results, indent=1))
    (options.output / "benchmark.md").write_text(report.markdown(results))
    if "workloads" in results:
        report.plot(results, options.output / "benchmark.png")
    print(report.markdown(results))


if __name__ == "__main__":
    main()
