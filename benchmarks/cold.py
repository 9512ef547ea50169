"""Measurements that need a new process and empty caches. Run as a module, this is that process."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

FIRST_RESULT_WORKLOADS = ("window_softmax", "rope", "shifted_cross_entropy")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STREAM_LENGTH = 1000


def in_new_process(folder, *arguments):
    caches = {
        "TORCHINDUCTOR_CACHE_DIR": "inductor",
        "FUSER_CACHE_DIR": "fuser",
        "TRITON_CACHE_DIR": "triton",
    }
    environment = {k: v for k, v in os.environ.items() if not k.startswith("FUSER_")}
    environment |= {name: os.path.join(folder, sub) for name, sub in caches.items()}
    command = [sys.executable, "-m", "benchmarks.cold", *arguments]
    root = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    done = subprocess.run(
        command, env=environment | {"TMPDIR": folder}, cwd=root, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(arguments)} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def from_cold(*arguments, runs=1):
    """The results of processes that run one after another, the first with empty caches."""
    with tempfile.TemporaryDirectory() as folder:
        return [in_new_process(folder, *arguments) for _ in range(runs)]


def _finished(result):
    leaves = result if isinstance(result, tuple) else (result,)
    return leaves[0].cpu()


def _first_result(contender, device, name):
    """Counts from just after `import torch`, so each contender pays for its own imports."""
    import torch

    from benchmarks.workloads import SCALES, WORKLOADS

    function, make = WORKLOADS[name]
    args = [a.to(device) if torch.is_tensor(a) else a for a in make(SCALES["medium"], 0)]
    start = time.perf_counter()
    from benchmarks.contenders import prepare

    result = _finished(prepare(contender, function)(*args))
    seconds = time.perf_counter() - start
    torch.testing.assert_close(result, _finished(function(*args)))
    return seconds


def _sliced_softmax(device):
    """`softmax(x[:, a:b] * c)` from a definition: its first call, then its steady time."""
    import torch

    import fuser
    from benchmarks.measure import take_turns

    with fuser.FusionDefinition() as fd:
        x, scale = fd.define_tensor([-1, -1]), fd.define_scalar(dtype=torch.float64)
        a, b = (fd.define_scalar(dtype=torch.int64) for _ in range(2))
        fd.add_output(fd.ops.softmax(x[:, a:b] * scale, -1))
    scores = torch.randn(1024, 1030, device=device)
    calls = {
        "eager": lambda: (scores[:, 3:-2] * 0.125).softmax(-1),
        "fuser": lambda: fd.execute([scores, 0.125, 3, -2])[0],
    }
    start = time.perf_counter()
    result = _finished(calls["fuser"]())
    first = time.perf_counter() - start
    torch.testing.assert_close(result, _finished(calls["eager"]()))
    return {"first": first, "kernels": fuser.stats().kernels_compiled, **take_turns(calls, 2)}


def _first_of_a_model(contender, device, name):
    import torch
    from transformers import AutoModel

    from benchmarks.models import compiled, tokens

    model, ids = (
        AutoModel.from_pretrained(name, dtype=torch.float32).to(device),
        tokens(2, 32, device),
    )
    with torch.no_grad():
        expected = _finished(model(input_ids=ids, use_cache=False)[0])
        start = time.perf_counter()
        result = _finished(compiled(model, contender)(input_ids=ids, use_cache=False)[0])
    seconds = time.perf_counter() - start
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-3)
    return seconds


def _start(contender, path):
    """From just after `import torch` to MiniLM's first result. The model has been downloaded."""
    import torch

    ids = torch.arange(12)[None]
    start = time.perf_counter()
    if contender == "load":
        import fuser

        model = fuser.load(path)
    else:
        from transformers import AutoModel

        model = AutoModel.from_pretrained(MINILM, local_files_only=True)
    with torch.no_grad():
        result = model(ids, torch.ones_like(ids))["last_hidden_state"]
    return time.perf_counter() - start, result[0, :, 0].tolist()


def measure_start():
    """Eager's start beside that of an exported program. Each is the median of five processes."""
    import torch
    from transformers import AutoModel

    import fuser

    ids = fuser.TensorSpec([fuser.Range(1, 16), fuser.Range(1, 256)], torch.int64)
    times = {"eager": [], "load": []}
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "minilm.fuser")
        fuser.export(fuser.jit(AutoModel.from_pretrained(MINILM)), path, ids, ids)
        for _ in range(5):
            runs = {name: from_cold("start", name, path)[0] for name in times}
            torch.testing.assert_close(runs["load"][1], runs["eager"][1], rtol=1e-4, atol=1e-4)
            for name, (seconds, _) in runs.items():
                times[name].append(seconds)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def _stream(contender, device):
    """A sliding window whose shape and bounds change on every call, compiles included."""
    import torch

    from benchmarks.contenders import prepare
    from benchmarks.measure import synchronize
    from benchmarks.workloads import window_softmax

    run, draw, times = prepare(contender, window_softmax), random.Random(0), []
    if contender == "inductor":  # it needs more graphs than Dynamo allows by default
        torch._dynamo.config.recompile_limit = 64
    for _ in range(_STREAM_LENGTH):
        columns = draw.randint(64, 1024)
        x = torch.randn(draw.randint(1, 64), columns, device=device)
        start = draw.choice([0, draw.randint(1, 20), -draw.randint(40, 60)])
        stop = draw.choice([columns, columns - draw.randint(1, 20), -draw.randint(1, 20)])
        began = time.perf_counter()
        result = run(x, start, stop)
        synchronize()
        times.append(time.perf_counter() - began)
        torch.testing.assert_close(result, window_softmax(x, start, stop))
    times.sort()
    return {
        "total": sum(times),
        "p50": times[len(times) // 2],
        "p99": times[len(times) * 99 // 100],
    }


if __name__ == "__main__":
    measure = {"first_result": _first_result, "model": _first_of_a_model, "stream": _stream}
    measure |= {"sliced_softmax": _sliced_softmax, "start": _start}
    print(json.dumps(measure[sys.argv[1]](*sys.argv[2:])))
