"""Writes a fusion and its inputs as a script that uses only the public API."""

from collections.abc import Sequence

import torch

from concretize.graph.attributes import Index
from concretize.graph.ir import Graph, Node, device_name
from concretize.graph.ops import OPS, SCANS
from concretize.graph.pointwise import POINTWISE
from concretize.graph.promotion import operand_type
from concretize.walk.inputs import check_inputs, plain_inputs
from fuser.reference.evaluate import node_values
from fuser.reference.memory import blocks, tensors_among, unrepeated

MAX_LISTED = 1024
"""A larger tensor is filled at random, and an integer one within the range of its values."""
_GIVEN = ("input", "result", "unsized", "item", "ragged_reduce", "ragged_number", "compact")
"""The ops whose values the script takes as inputs."""
_SPELLINGS = {
    "trunc_div": 'div({}, rounding_mode="trunc")',
    "gelu_tanh": 'gelu({}, approximate="tanh")',
    "float": "cast({}, torch.float64)",
}


def _list(items: Sequence[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _by_axis(axes: Sequence[int], items: Sequence[str], absent: str) -> str:
    present = dict(zip(axes, items))
    return ", ".join(present.get(axis, absent) for axis in range(max(axes, default=-1) + 1))


def _sliced(x: str, axes: Sequence[int], bounds: Sequence[str]) -> str:
    parts = [":".join(bounds[3 * count : 3 * count + 3]) for count in range(len(axes))]
    return f"{x}[{_by_axis(axes, parts, ':').replace('None', '') or '...'}]"


def _slice_scatter(x: str, values: str, axes: Sequence[int], bounds: Sequence[str]) -> str:
    """The public op takes one axis, so several nest."""
    for count in reversed(range(len(axes))):
        base = _sliced(x, axes[:count], bounds) if count else x
        window = ", ".join(bounds[3 * count : 3 * count + 3])
        values = f"ops.slice_scatter({base}, {values}, {axes[count]}, {window})"
    return values if axes else f"ops.set(ops.expand({values}, {x}.shape))"


def _set(x: str, order: Sequence[int] | None, always: bool) -> str:
    if order is None:
        return f"ops.set({x})"
    back = [order.index(axis) for axis in range(len(order))]
    if back == sorted(back):
        dense = f"ops.contiguous({x})"
    else:
        dense = f"ops.permute(ops.contiguous(ops.permute({x}, {list(order)})), {back})"
    return f"ops.set({dense})" if always else dense


def _pointwise(node: Node, operands: Sequence[Node], args: Sequence[str]) -> str:
    dtype = node.attrs.dtype
    if all(x.rank is None for x in operands) or operand_type(POINTWISE[node.op], operands) != dtype:
        first = int(node.op == "where")
        args = [*args[:first]] + [
            f"ops.cast({arg if x.rank is not None else f'ops.full([], {arg}, {x.dtype})'}, {dtype})"
            for x, arg in zip(operands[first:], args[first:])
        ]
    return "ops." + _SPELLINGS.get(node.op, node.op + "({})").format(", ".join(args))


def spelling(node: Node, operands: Sequence[Node], args: Sequence[str]) -> str | None:
    """In the public ops, if they can say it."""
    attrs, listed = node.attrs, ", ".join(args)
    match OPS[node.op].family, args:
        case "scalar", _:
            return "ops." + _SPELLINGS.get(attrs.function, attrs.function + "({})").format(listed)
        case "require", (condition,):
            return f"{condition}  # must hold: {attrs.message!r}"
        case "pointwise", _:
            return _pointwise(node, operands, args)
        case "size", (x,):
            return f"ops.size({x}, {attrs.axis})"
        case "cast", (x,):
            return f"ops.cast({x}, {attrs.dtype})"
        case "permute", (x,):
            return f"ops.permute({x}, {attrs.order})"
        case "set", (x,):
            return _set(x, *attrs)
        case "aliased", (values, x, *_):
            return f"{values}  # lies in the memory of {x}"
        case "transfer", (x,):
            return f"ops.set({x})  # to {device_name(node.device)}"
        case "full", (value, *sizes):
            return f"ops.full({_list(sizes)}, {value}, {node.dtype})"
        case "iota", _:
            return f"ops.iota({listed}, {node.dtype})"
        case "slice", (x, *bounds):
            return _sliced(x, attrs.axes, bounds)
        case "select" | "gather", (x, index):
            return f"ops.{node.op}({x}, {attrs.axis}, {index})"
        case "reshape" | "expand", (x, *sizes):
            return f"ops.{node.op}({x}, {_list(sizes)})"
        case "squeeze", (x,):
            return f"ops.squeeze({x}, {list(attrs.axes)})"
        case "unsqueeze", (x,):
            return f"{x}[{_by_axis(attrs.axes, ['None'] * len(attrs.axes), ':') or '...'}]"
        case "pad", (x, value, *widths):
            return f"ops.pad({x}, {_list(widths)}, {value})"
        case "window", _:
            return f"ops.recorder.tensor('window', [{listed}], *{tuple(attrs)})"
        case "blank", (x,):
            return f"ops.recorder.tensor('blank', [{x}])"
        case "cat", _:
            return f"ops.cat([{listed}], {attrs.axis})"
        case "along", _ if node.op in SCANS and node.op != "cumsum":
            return f"ops.recorder.tensor({node.op!r}, [{listed}], {attrs.axes})"
        case "scatter", _ if node.op == "scatter_reduce":
            return f"ops.recorder.tensor({node.op!r}, [{listed}], *{tuple(attrs)})"
        case "reduction" | "along", (x, *correction):
            axes, *keepdim = attrs
            if not axes and node.rank:  # to the public op, no axes means all of them
                x, axes, keepdim = f"{x}[..., None]", (-1,), [False] * len(keepdim)
                ending = "" if keepdim else "[..., 0]"
            else:
                ending = ""
            rest = ", ".join(map(str, [list(axes), *correction, *keepdim]))
            return f"ops.{node.op}({x}, {rest}){ending}"
        case "matmul", (a, b, *bias):
            return f"ops.addmm({bias[0]}, {a}, {b})" if bias else f"ops.matmul({a}, {b})"
        case "index", (x, index) if not attrs.wraps and operands[1].rank == 1:
            return f"ops.index_select({x}, {attrs.axes[0]}, {index})"
        case "index", (x, index) if (
            attrs == Index(axes=(0,), wraps=False) and operands[0].rank == 2
        ):
            return f"ops.embedding({index}, {x})"
        case "index", (x, *indices):
            return f"ops.index({x}, [{_by_axis(attrs.axes, indices, 'None')}])"
        case "index_put", (x, values, *indices):
            subscript = _by_axis(attrs.axes, indices, "None")
            return f"ops.index_put({x}, [{subscript}], {values}, accumulate={attrs.accumulate})"
        case "scatter", (x, values, index):
            return f"ops.scatter{'_add' * attrs.accumulate}({x}, {attrs.axis}, {index}, {values})"
        case "slice_scatter", (x, values, *bounds):
            return _slice_scatter(x, values, attrs.axes, bounds)
    return None


def output_lines(graph: Graph, names: Sequence[str]) -> list[str]:
    lines = []
    for position in graph.outputs:
        is_constant = graph.nodes[position].op == "constant"
        value = f"fd.define_scalar({names[position]})" if is_constant else names[position]
        lines.append(f"fd.add_output({value})")
    for number, position, _ in graph.writes:
        target = names[graph.inputs[number].node]
        lines.append(f"fd.add_output({names[position]}, alias_input={target})")
    return lines


def _definition(graph: Graph) -> tuple[list[str], dict[int, str]]:
    """The body of the `with` block, and the name of each of its inputs by node."""
    shapes = {spec.node: spec.shape for spec in graph.inputs}
    names: list[str] = []
    lines, inputs = [], {}
    for position, node in enumerate(graph.nodes):
        name = f"{'s' if node.rank is None else 't'}{position}"
        if node.op == "constant":
            name = repr(node.attrs.value)
        elif node.op == "call":
            lines.append(f"# The results of {node.attrs.call.name!r} are inputs here.")
        elif node.op in _GIVEN and node.rank is None:
            lines.append(f"{name} = fd.define_scalar(dtype={node.dtype})")
        elif node.op in _GIVEN:
            shape = list(shapes.get(position) or [-1] * (node.rank or 0))
            lines.append(f"{name} = fd.define_tensor({shape}, dtype={node.dtype})")
        else:
            operands, args = [graph.nodes[a] for a in node.args], [names[a] for a in node.args]
            spelled = spelling(node, operands, args)
            if spelled is None:
                raise NotImplementedError(f"`{node.op}` has no public spelling")
            lines.append(f"{name} = {spelled}")
        names.append(name)
        if node.op in _GIVEN:
            inputs[position] = name
    return lines + output_lines(graph, names), inputs


def _contents(x: torch.Tensor) -> str:
    shape = list(x.shape)
    if x.numel() <= MAX_LISTED and not x.is_meta:
        values = x.flatten().tolist()
        return f"torch.tensor({values}, dtype={x.dtype}).view({shape})"
    if x.dtype.is_floating_point or x.dtype.is_complex:
        return f"torch.randn({shape})"
    low, high = (0, 0) if x.is_meta else (int(x.min()), int(x.max()))
    return f"torch.randint({low}, {min(high + 1, 2**63 - 1)}, {shape})"


def _inputs(names: Sequence[str], inputs: Sequence[object]) -> list[str]:
    tensors = tensors_among(inputs)
    lines = [f"{names[n]} = {x!r}" for n, x in enumerate(inputs) if n not in tensors]
    for size, offsets in blocks(inputs):
        device = tensors[min(offsets)].device
        where = "" if device.type in ("cpu", "meta") else f', device="{device}"'
        lines.append(f"memory = torch.zeros({size}, dtype=torch.uint8{where})")
        for number, offset in sorted(offsets.items()):
            name, x = names[number], tensors[number].detach()
            geometry = f"{list(x.shape)}, {list(x.stride())}, {offset}"
            lines.append(f"{name} = memory.view({x.dtype}).as_strided({geometry})")
            part = ", ".join(":" if stride else ":1" for stride in x.stride())
            lines.append(
                f"{name}[{part if 0 in x.stride() else '...'}] = {_contents(unrepeated(x))}"
            )
    return lines


def repro_script(graph: Graph, inputs: Sequence[object]) -> str:
    plain = plain_inputs(graph, inputs)
    check_inputs(graph, plain)
    body, names = _definition(graph)
    values = {spec.node: x for spec, x in zip(graph.inputs, plain)}
    if len(names) > len(values):
        computed = zip(range(max(names) + 1), node_values(graph, plain))
        values = {position: x for position, x in computed if position in names}
    lines = [
        f"# Written with torch {torch.__version__}.",
        "from math import inf, nan",
        "",
        "import torch",
        "",
        "import fuser",
        "",
        "with fuser.FusionDefinition() as fd:",
        *(f"    {line}" for line in ["ops = fd.ops", *body]),
        "",
        "torch.manual_seed(0)",
        *_inputs(list(names.values()), [values[position] for position in names]),
        f"inputs = {_list(list(names.values()))}",
        "",
        "fd.validate(inputs)",
        "outputs = fd.execute(inputs)",
    ]
    return "\n".join([*lines, ""])
