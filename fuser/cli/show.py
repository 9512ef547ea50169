"""`python -m fuser show`"""

import argparse
import math
import re

import torch

from concretize.errors import ArgumentError
from concretize.graph.ir import Graph, Input, dtype_name
from fuser.definition.fusion import FusionDefinition, plans_of

_BOOLS = {"true": True, "false": False, "1": True, "0": False}
_MAX_ELEMENTS = 2**59


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Example: python -m fuser show window.json 8x64 2 -1 --target cuda:sm_90"
    parser.add_argument("fusion", metavar="FUSION.json", help="what FusionDefinition.save wrote")
    parser.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="*",
        help="one for each input, in order: a shape such as 8x64, 8,64 or [] for a tensor, and a "
        "value for a scalar. With none, the inputs and the dynamic graph are printed",
    )
    parser.add_argument("--target", help="cpu (the default), cuda:sm_90, hip:gfx942 or their like")
    parser.add_argument("--assembly", action="store_true", help="print assembly, not source")


def _shape(text: str) -> list[int]:
    sizes = [int(part) for part in re.split(r"[xX,\s]+", text.strip("[]() ")) if part]
    if min(sizes, default=0) < 0 or math.prod(n or 1 for n in sizes) > _MAX_ELEMENTS:
        raise ValueError
    return sizes


def _described(graph: Graph, spec: Input) -> str:
    sizes = "" if spec.shape is None else str(list(spec.shape)).replace("-1", "?")
    return f"{spec.name}: {dtype_name(graph.nodes[spec.node].dtype)}{sizes}"


def _example(graph: Graph, spec: Input, text: str) -> torch.Tensor | bool | int | float:
    dtype = graph.nodes[spec.node].dtype
    try:
        if spec.shape is not None:
            return torch.empty(_shape(text), dtype=dtype, device="meta")
        if dtype is torch.bool:
            return _BOOLS[text.lower()]
        return float(text) if dtype is torch.float64 else int(text)
    except (ValueError, KeyError):
        wanted = "a value" if spec.shape is None else "a shape, such as 8x64,"
        raise ArgumentError(f"{text!r} is not {wanted} for `{_described(graph, spec)}`.") from None


def _section(title: str, text: object) -> None:
    # A file's names must not drive the terminal.
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", f"== {title}\n{text}".rstrip()) + "\n")


def run(arguments: argparse.Namespace) -> None:
    fd = FusionDefinition.load(arguments.fusion)
    graph, texts = plans_of(fd).graph, arguments.inputs
    listed = [_described(graph, spec) for spec in graph.inputs]
    if listed and not texts:
        _section(f"Inputs of {fd.name}", "\n".join(listed))
        _section("Dynamic graph", graph)
        print("Give a shape or a value for each input to see its concretization and kernels.")
        return
    if len(texts) != len(listed):
        raise ArgumentError(
            f"expected {len(listed)} inputs ({', '.join(listed)}), but got {len(texts)}."
        )
    inputs = [_example(graph, spec, text) for spec, text in zip(graph.inputs, texts)]
    call, kernels = fd.concretize(inputs), fd.compile(inputs, arguments.target)
    _section("Key", call.key)
    _section("Concrete graph", call)
    for number, kernel in enumerate(kernels, 1):
        title = f"Kernel {number} of {len(kernels)}: {kernel.name}, for {kernel.target.name}"
        _section(title, kernel.assembly if arguments.assembly else kernel.source)
    if not kernels:
        print("These inputs need no kernel.")
