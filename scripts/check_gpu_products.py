"""Checks and times Triton's products and attention beside the library, at the sizes of a model with
seven billion weights. With --targets it needs no GPU, and reports on their compiled code instead.
"""

import argparse
import json
import os
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
import torch.nn.functional as F

import fuser
from benchmarks.contenders import own_copy
from benchmarks.measure import check, require_compiled, time_kernels
from codegen.triton.resources import resources

TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
TYPES |= {"float32": torch.float32, "tf32": torch.float32}
_GROUP = 32


def linear_gelu(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def int8_weights(x, w, scales):
    return F.linear(x, w.to(x.dtype)) * scales


def int4_weights(x, packed, scales):
    codes = torch.stack([packed & 15, packed >> 4], -1).view(packed.shape[0], -1, _GROUP)
    return F.linear(x, ((codes.to(x.dtype) - 8) * scales).flatten(1))


def written_out_attention(query, key, value):
    return (30 * torch.tanh(query @ key.mT / 240)).softmax(-1) @ value


def causal_attention(query, key, value):
    is_causal = query.shape[2] == key.shape[2]
    return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal, enable_gqa=True)


def operands(function, rows, width, dtype):
    """Attention has heads of 128, and half as many keys as `width`."""
    r, heads = partial(torch.randn, dtype=dtype), max(1, width // 128)
    if function in (written_out_attention, causal_attention):
        shared = heads if function is written_out_attention else max(1, heads // 4)
        return r(1, heads, rows, 128), *(r(1, shared, width // 2, 128) for _ in range(2))
    x, weight = r(rows, width), lambda: r(width, width) * width**-0.5
    if function is int8_weights:
        return x, torch.randint(-127, 128, (width, width), dtype=torch.int8), r(width) / 4e3
    if function is int4_weights:
        packed = torch.randint(256, (width, width // 2), dtype=torch.uint8)
        return x, packed, r(width, width // _GROUP, 1) / 300
    return x, weight(), weight() if function is gated else r(width)


WORKLOADS = (
    int8_weights,
    int4_weights,
    written_out_attention,
    linear_gelu,
    gated,
    causal_attention,
)


def under(setting, function, args):
    """The variable is read when a function is traced and when a plan is built."""
    os.environ["FUSER_MATMUL"] = setting
    own = own_copy(function)
    jitted = fuser.jit(own)
    return jitted, own.__code__, jitted.definition(*args)


def compiled_code(function, args, targets):
    definition, figures = under("generated", function, args)[2], {}
    for target in targets:
        (used,) = map(resources, definition.compile(args, target=target))
        figures[target] = {
            "registers": used.registers,
            "spilled bytes": used.local_bytes,
            "matrix instructions": used.matrix_instructions,
        }
    return figures


def timings(function, args, device, seconds):
    contenders = {}
    for setting in ("library", "generated"):
        jitted, code, _ = under(setting, function, args)
        jitted(*args)
        require_compiled(setting, partial(jitted, *args), [code])
        contenders[f"fuser {setting}"] = jitted
    check(contenders, function, args)
    calls = {name: partial(f, *args) for name, f in {"eager": function, **contenders}.items()}
    times = time_kernels(calls, seconds, device)
    (chosen, *_) = under("auto", function, args)[2].explain(args).products
    return {"microseconds": {n: round(t * 1e6, 1) for n, t in times.items()}, "auto": chosen.text}


def problem(figures, precision):
    """Tensor cores multiply float32 only as TF32."""
    for target, used in figures.items():
        if used["spilled bytes"]:
            return f"it spills on {target}"
        if precision != "float32" and not used["matrix instructions"]:
            return f"it uses no tensor cores on {target}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", help="such as cuda:sm_90 and hip:gfx942")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=["bfloat16"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 64, 2048])
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--seconds", type=float, default=0.2, help="spent timing each case")
    parser.add_argument("--output", type=Path, help="a file for the figures, as lines of JSON")
    options = parser.parse_args()
    os.environ["FUSER_TARGET"] = "triton"  # so that CPU and meta tensors follow a GPU's rule
    cases = [(p, f, rows) for p in options.types for f in WORKLOADS for rows in options.rows]
    lines, failed = [], False
    for precision, function, rows in cases:
        torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
        with torch.device("meta" if options.targets else options.device):
            args = operands(function, rows, options.width, TYPES[precision])
        if options.targets:
            figures = compiled_code(function, args, options.targets)
            failure = problem(figures, precision)
        else:
            try:
                figures, failure = timings(function, args, options.device, options.seconds), None
            except AssertionError as error:  # time on a GPU is scarce, so the other cases go on
                figures, failure = {}, str(error)
        case = {"workload": function.__name__, "type": precision, "rows": rows}
        lines.append(json.dumps(case | figures | ({"FAILED": failure} if failure else {})))
        print(lines[-1], flush=True)
        failed |= bool(failure)
        if options.output:
            options.output.write_text("\n".join(lines) + "\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
