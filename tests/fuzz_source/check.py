"""Runs a program through a front end, beside eager."""

import collections
import random
import re
import warnings
from dataclasses import replace

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

import fuser
from concretize.errors import FuserError
from fuser.service.plans import PlanCache
from fuser.service.service import SERVICE
from tests.fuzz.check import questions
from tests.fuzz_source.generate import EAGER_ERRORS, KINDS, is_valid
from tests.fuzz_source.program import observe

TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-11}
"""As a share of a tensor's largest element, or of 1. An exact program's values get none."""

_REFUSALS = ("jit cannot", "elements share memory", "sizes from data must be")

KINDS_FOR = {"jit": KINDS, "backend": KINDS - {"numpy", "data"}}
"""The manual lists what Dynamo does to a NumPy scalar. It breaks the graph at a size from data."""


class Disagreement(AssertionError):
    def __init__(self, what, detail):
        super().__init__(f"{what}: {detail}")
        self.what = what


def _compare_tensors(ours, eager, tolerance, counts):
    if (ours.dtype, ours.shape) != (eager.dtype, eager.shape):
        return False
    if eager.is_floating_point():
        counts["elements"] += eager.numel()
    if torch.equal(ours, eager):
        return True
    counts["elements excused"] += int((ours != eager).sum())
    bound = tolerance * max(float(eager.abs().max()), 1)
    return eager.is_floating_point() and bool(((ours - eager).abs() <= bound).all())


def _compare(program, what, ours, eager, counts):
    (ours, structure), (eager, expected) = map(tree_flatten_with_path, (ours, eager))
    if structure != expected:
        raise Disagreement(what, f"{[x for _, x in ours]}, not {[x for _, x in eager]}")
    exact = program.exact and what != "gradients"
    for (path, got), (_, want) in zip(ours, eager):
        if torch.is_tensor(got) and torch.is_tensor(want):
            # State and random ops make float32 tensors in any program.
            tolerance = max(TOLERANCE[program.dtype], TOLERANCE.get(want.dtype, 0))
            tally = counts if what != "inputs" else collections.Counter()
            same = _compare_tensors(got, want, 0 if exact else tolerance, tally)
            if tally is not counts:  # most of a buffer is never touched, so only these count
                counts["elements excused"] += tally["elements excused"]
        else:
            same = type(got) is type(want) and got == want
        if not same:
            raise Disagreement(what, f"item {keystr(path)} is\n{got!r}\nand in eager\n{want!r}")


def _allow_zero_gradients(ours, eager, counts):
    """The manual lists that AOTAutograd gives zeros for an unused result."""
    for position, (got, want) in enumerate(zip(ours, eager)):
        if want is None and got is not None and not got.any():
            counts["gradients of zeros for None"] += 1
            ours = (*ours[:position], None, *ours[position + 1 :])
    return ours


def _compiled(program, front_end, function):
    if front_end == "jit":
        return fuser.jit(function)
    torch.compiler.reset()
    name = "fuser" if front_end == "backend" else front_end
    return torch.compile(function, backend=name, dynamic=program.dynamic)


def _is_refusal(error):
    """An error that says what fuser cannot do. One that blames the program is a fault."""
    return isinstance(error, FuserError) and any(words in str(error) for words in _REFUSALS)


def _torch_refuses(program):
    """Whether AOTAutograd raises with no part of fuser's."""
    scope = program.load()
    function = _compiled(program, "aot_eager", scope["function"])
    try:
        for call in program.calls:
            observe(program, call, scope, function)
    except (*EAGER_ERRORS, AssertionError):
        return True
    return False


def _reason(error):
    lines = [line for line in str(error).splitlines() if line.strip() and "raised:" not in line]
    return re.sub(r"`[xy]`|\d+", "_", (*lines, type(error).__name__)[0])[:90]


def _calls(program):
    """Each call, and then each again under general plans."""
    older = set(SERVICE.caches)
    yield from enumerate(program.calls)
    for plans in set(SERVICE.caches) - older:
        if isinstance(plans, PlanCache):
            plans.clear()
            plans.generality.opened = questions(plans.graph, random.Random(program.seed))
    yield from enumerate(program.calls, len(program.calls))


def check(program, front_end):
    """Raises `Disagreement`, or gives the counts of what was compared. A refusal ends a program."""
    counts = collections.Counter(programs=1)
    eager_scope, scope = program.load(), program.load()
    function = _compiled(program, front_end, scope["function"])
    with warnings.catch_warnings(action="ignore"):
        for number, call in _calls(program):
            eager = observe(program, call, eager_scope, eager_scope["function"])
            try:
                ours = observe(program, call, scope, function)
            except Exception as error:
                so_far = replace(program, calls=program.calls[: number + 1])
                if _is_refusal(error) or (front_end == "backend" and _torch_refuses(so_far)):
                    return counts + collections.Counter(["refused", f"refused: {_reason(error)}"])
                raise Disagreement(type(error).__name__, f"call {number}: {error}") from error
            if front_end == "backend" and program.tracked:
                pair = ours["gradients"], eager["gradients"]
                ours["gradients"] = _allow_zero_gradients(*pair, counts)
            for what in eager:
                _compare(program, what, ours[what], eager[what], counts)
            counts["calls"] += 1
    return counts


def _smaller(program):
    for field in ("calls", "results", "lines"):
        items = getattr(program, field)
        for position in reversed(range(len(items) if len(items) > 1 else 0)):
            yield replace(program, **{field: items[:position] + items[position + 1 :]})
    if program.tracked:
        yield replace(program, tracked=False)


def shrink(program, front_end, failure):
    """A program that fails in the same way and has nothing to spare, with its failure."""
    while True:
        for candidate in _smaller(program):
            try:
                if all(is_valid(candidate, call) for call in candidate.calls):
                    check(candidate, front_end)
            except Disagreement as other:
                if other.what == failure.what:
                    program, failure = candidate, other
                    break
        else:
            return program, failure
