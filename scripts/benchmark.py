"""Times fuser beside eager and Inductor, and writes JSON, a table and a plot.

Sections that are not run keep the figures already in the output folder.
"""

import argparse
import importlib.util
import json
import os
import platform
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from rich.progress import track

from benchmarks import cold, report
from benchmarks.calls import ONE_KERNEL_CALLS, measure_calls, prepare_host_time
from benchmarks.contenders import CONTENDERS
from benchmarks.dynamic import measure_dynamic
from benchmarks.gpu_models import model_jobs
from benchmarks.kernels import ALL_SCALES, NAMES, prepare_workload
from benchmarks.models import MODELS
from benchmarks.optimizers import measure_optimizers
from benchmarks.parallel import run_jobs
from benchmarks.products import measure_products
from benchmarks.serving import measure_serving
from benchmarks.sweep import measure_sweep
from benchmarks.training_steps import NETWORKS, measure_steps

HUGE_PAGES = "large_huge_pages"
SECTIONS = (
    *("small", "medium", "large", HUGE_PAGES),
    *("products", "calls", "models", "optimizers", "training", "sweep"),
    *("serving", "first", "start", "dynamic", "stream"),
)
GPU_SECTIONS = ("large", "huge", "host", "gpu_models")


def gpu_name():
    """From another process, since one that has used a GPU cannot fork workers."""
    script = "import torch; print(torch.cuda.get_device_name())"
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


def describe_machine(options):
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
        "Device": gpu_name() if options.device == "cuda" else cpu,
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
    for name in track((cold.MINILM, cold.SMOLLM), "models, from cold"):
        contenders = ("fuser", "fuser_jit", "aot_eager", *["inductor"] * (name == cold.MINILM))
        rows[name.partition("/")[2]] = {
            c: cold.from_cold("model", c, device, name)[0] for c in contenders
        }
    return rows


def jobs_of(section, options):
    """What may compile side by side, by its section and name."""
    device, seconds = options.device, options.seconds
    if section in ALL_SCALES:
        jobs = {
            n: partial(prepare_workload, n, section, device, seconds) for n in options.workloads
        }
    elif section == "host":
        jobs = {name: partial(prepare_host_time, name, device) for name in ONE_KERNEL_CALLS}
    else:
        jobs = model_jobs(device) if section == "gpu_models" else {}
    return {(section, name): job for name, job in jobs.items()}


def run_together(sections, options, results):
    jobs = {key: job for section in sections for key, job in jobs_of(section, options).items()}
    for section in sections:
        results.setdefault("failures", {})[section] = {}
        if section in ALL_SCALES:
            results.setdefault("workloads", {})[section] = []
        else:
            results[section] = {}
    for (section, name), figures, failure in run_jobs(jobs, options.workers):
        print(f"{section}, {name}: {'FAILED' if failure else 'measured'}", file=sys.stderr)
        if failure:
            results["failures"][section][name] = failure
        elif section in ALL_SCALES:
            results["workloads"][section].append(figures)
        else:
            results[section][name] = figures
        save(results, options)


def save(results, options):
    """After each figure, so that a run which is cut short keeps what it has."""
    (options.output / "benchmark.json").write_text(json.dumps(results, indent=1))
    (options.output / "benchmark.md").write_text(report.markdown(results))


def run_section(section, options, results):
    device = options.device
    if section == HUGE_PAGES:
        results.setdefault("workloads", {})["large, THP_MEM_ALLOC_ENABLE=1"] = with_huge_pages(
            options
        )
    elif section == "products":
        results[section] = measure_products(options.seconds)
    elif section == "optimizers":
        results[section] = measure_optimizers(device, options.seconds)
    elif section == "training":
        results[section] = {n: measure_steps(n, device, options.seconds) for n in NETWORKS}
    elif section == "sweep":
        results[section] = measure_sweep(options.seconds)
    elif section == "serving":
        results[section] = measure_serving()
    elif section == "calls":
        results[section] = measure_calls(device)
    elif section == "models":
        results[section] = {
            name: MODELS[name](device) for name in track(MODELS, section, auto_refresh=False)
        }
    elif section == "start":
        results[section] = cold.measure_start()
    elif section == "dynamic":
        results[section] = measure_dynamic(options.seconds)
    elif section == "first":
        results[section] = first_results(device)
    else:
        contenders = [name for name in CONTENDERS if name != "inductor_static"]
        results[section] = {
            c: cold.from_cold("stream", c, device)[0] for c in track(contenders, section)
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    known = dict.fromkeys((*SECTIONS, *GPU_SECTIONS))
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(known))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES, metavar="NAME")
    parser.add_argument("--seconds", type=float, default=1.0, help="spent timing each workload")
    parser.add_argument("--output", type=Path, default=Path("results"))
    parser.add_argument("--workers", type=int, default=1, help="processes that compile at once")
    options = parser.parse_args()
    sections = options.sections or (GPU_SECTIONS if options.device == "cuda" else SECTIONS)
    for section in set(sections) - set(known):
        parser.error(f"there is no section {section!r}")
    options.output.mkdir(parents=True, exist_ok=True)
    saved, machine = options.output / "benchmark.json", describe_machine(options)
    results = json.loads(saved.read_text()) if saved.exists() else {}
    if results.get("machine") != machine:
        results = {"machine": machine}
    together = [section for section in sections if jobs_of(section, options)]
    run_together(together, options, results)
    for section in (section for section in sections if section not in together):
        run_section(section, options, results)
        save(results, options)
    if any(results.get("workloads", {}).values()) and importlib.util.find_spec("matplotlib"):
        report.plot(results, options.output / "benchmark.png")
    print(report.markdown(results))
    sys.exit(any(results.get("failures", {}).get(section) for section in sections))


if __name__ == "__main__":
    main()
