"""Draws a program line by line, keeping the lines that eager accepts, and then its calls."""

import random
import warnings
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.fuzz_source.program import MEMORY, Call, Program, arguments_of, observe
from tests.fuzz_source.statements import CHANGES, GROUPS, SLOTS, Rounding

KINDS = frozenset({group.kind for group in GROUPS} | {"gradients", "overlap", "strides", "numpy"})
EAGER_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError, NameError)
_MOST_ELEMENTS = 400
_LAYOUTS = (
    "{0}[{start}:][:{n} * {m}].view({n}, {m})",
    "{0}[{start}:][:{n} * {m}].view({m}, {n}).t()",
    "{0}[{start}:][:{n} * 9].view({n}, 9)[:, :{m}]",
    "{0}[{start}:][:{n} * {m} * 2].view({n}, {m} * 2)[:, ::2]",
    "{0}[{start}:][:{m}].expand({n}, {m})",
)


def _addresses(x):
    extent = x.untyped_storage().nbytes() // x.element_size()
    return torch.arange(extent).as_strided(x.shape, x.stride(), x.storage_offset()).flatten()


class _OnlyDefinedWrites(TorchDispatchMode):
    """Raises where the result of a write would depend on the order of eager's loop."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._schema.is_mutable and op.overloadpacket.__name__ not in ("fill_", "zero_"):
            target = (kwargs or {}).get("out", args[0])
            written = _addresses(target)
            if len(written.unique()) < len(written):
                raise RuntimeError("it writes an element twice")
            for x in args:
                if torch.is_tensor(x) and x.untyped_storage() is target.untyped_storage():
                    read = _addresses(x)
                    same = x.shape == target.shape and torch.equal(read, written)
                    in_step = same and "index" not in op.name()
                    if x is not target and not in_step and torch.isin(read, written).any():
                        raise RuntimeError("it reads what it writes")
            if "out" in (kwargs or {}) and args[0].shape != target.shape:
                raise RuntimeError("it resizes its result")
        return op(*args, **(kwargs or {}))


def _arguments(rng, kinds, dense=False):
    n, m = (rng.choice((1, 2, 2, 3, 3, 4, 5, 6, 7) if dense else range(8)) for _ in "nm")
    tensors = []
    for buffer in ("p", "p" if "overlap" in kinds and rng.random() < 0.15 else "q"):
        plain = "strides" not in kinds or rng.random() < 0.4
        layout = _LAYOUTS[0] if plain else rng.choices(_LAYOUTS, (2, 3, 3, 2, 1))[0]
        start = 0 if plain and buffer == "q" else rng.choice((0, 0, 1, 3, MEMORY - 100))
        tensors.append(layout.format(buffer, n=n, m=m, start=start).replace("[0:]", ""))
    numbers = [rng.randint(-2, 2), rng.randint(-3, 6), rng.choice((0.5, 0.25, 1.0, -2.0, 0.1, 1.3))]
    texts = list(map(repr, numbers))
    if "numpy" in kinds and rng.random() < 0.1:
        texts[1:] = f"numpy.int64({texts[1]})", f"numpy.float{rng.choice((16, 32, 64))}({texts[2]})"
    return ", ".join(tensors + texts)


def _line(rng, group, names):
    template = rng.choice(group.templates)
    recent = names[-3:] if rng.random() < 0.6 else names
    slots = {name: rng.choice(choices) for name, choices in SLOTS.items()}
    line = template.format(v=rng.choice(recent), w=rng.choice(names), j=rng.choice("ab"), **slots)
    return f"v{len(names)} {line}" if line.startswith("=") else line


def _body(rng, blank, kinds, length):
    """Each line is tried on the first call's arguments."""
    scope = blank.load()
    scope.update(zip("xyabs", arguments_of(blank, blank.calls[0])[0]))
    groups = [group for group in GROUPS if group.kind in kinds]
    names, lines, exact = ["x", "y"], [], True
    for _ in range(4 * length):
        (group,) = rng.choices(groups, [group.weight for group in groups])
        if len(lines) == length or (group.rounding is Rounding.JUMPS and not exact):
            continue
        line, name = _line(rng, group, names), f"v{len(names)}"
        try:
            with _OnlyDefinedWrites():
                exec(line, scope)
        except EAGER_ERRORS:
            continue
        if line.startswith(name):
            if scope[name].numel() > _MOST_ELEMENTS:
                continue
            names.append(name)
        lines.append(line)
        exact = exact and group.rounding is not Rounding.MOVES
    results = {names[-1], *rng.sample(names, 2)}
    numbers = [rng.choice(("a + 1", "s * 2", f"{names[-1]}.numel()"))] * (rng.random() < 0.1)
    return replace(blank, lines=tuple(lines), results=(*sorted(results), *numbers), exact=exact)


def is_valid(program, call):
    """Whether eager has one finite answer, whatever calls came before."""
    scope = program.load()
    try:
        with _OnlyDefinedWrites():
            seen = observe(program, call, scope, scope["function"])
    except EAGER_ERRORS:
        return False
    return all(x.isfinite().all() for x in tree_leaves(seen) if torch.is_tensor(x))


def generate(seed, kinds=KINDS, calls=3):
    """Program number `seed`. It has at least one call."""
    rng = random.Random(seed)
    with warnings.catch_warnings(action="ignore"):
        while True:
            first = Call("", _arguments(rng, kinds, dense=True), rng.getrandbits(30))
            dtype = rng.choice((torch.float32, torch.float64))
            tracked = "gradients" in kinds and rng.random() < 0.3
            blank = Program(
                seed, (), ("x",), (first,), dtype, tracked, rng.choice((None, True)), True
            )
            program = _body(rng, blank, kinds, rng.randint(2, 7))
            if is_valid(program, first):
                break
        changes = [c for word, some in CHANGES.items() if word in program.source for c in some]
        chosen = [first]
        for _ in range(4 * calls):
            if len(chosen) == calls:
                break
            arguments = _arguments(rng, kinds)
            if rng.random() < 0.4:  # only the numbers change, so that the same trace is asked
                tensors = chosen[-1].arguments.rsplit(", ", 3)[0]
                arguments = ", ".join([tensors, *arguments.rsplit(", ", 3)[1:]])
            call = Call(rng.choice(changes or [""]), arguments, rng.getrandbits(30))
            if is_valid(program, call):
                chosen.append(call)
    return replace(program, calls=tuple(chosen))
