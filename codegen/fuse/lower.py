"""Lowers one segment."""

from collections.abc import Container
from dataclasses import dataclass, replace
from math import inf

from codegen.fuse.draft import Draft, DraftStore
from codegen.fuse.evaluate import Passed
from codegen.fuse.finish import Bound, finish
from codegen.fuse.index import Index
from codegen.fuse.memory import Memory
from codegen.fuse.space import Space
from codegen.fuse.stages import lower_stages, lower_unrolled
from codegen.kernel.liveness import live_positions
from codegen.target import Description
from concretize.concrete.ir import VIEWS, Node
from concretize.errors import UNKNOWN_SOURCE, CompileError, Source, located
from concretize.symbolic.algebra import exact_quotient
from concretize.symbolic.poly import ONE, Poly

_MAX_SPLITS = 6
_MAX_UNROLLED = 4
_MAX_NAMED_OPS = 4
_MAX_HEADER_LINES = 12


@dataclass(frozen=True)
class LoweredSegment:
    bound: Bound
    about: Description
    stored: tuple[int, ...]
    """The stages that it writes to memory."""
    covered: tuple[int, ...]
    """Every node that it computes."""
    source: Source
    over_nothing: Bound | None = None
    """What runs instead in the calls where there is nothing to reduce."""


def _split_to_avoid_division(draft: Draft, space: Space) -> Space | None:
    """A loop over `B*S` that is divided by `S` becomes two loops."""
    body, live = draft.body, draft.live()
    rights = [body[p].args[1] for p in live if body[p].op == "reduce" and body[p].attr == "dot"]
    # A product reads its right operand in place only along one loop. The left is copied anyway.
    # Attention keeps its keys in one loop.
    in_right = set(live_positions(body, [] if draft.nested else rights)) if rights else None
    for position in live:
        op, _, args, divisor = body[position]
        if op != "quotient":
            continue
        dividend = body[args[0]].attr
        assert isinstance(dividend, Index) and isinstance(divisor, Poly)
        for value, factor in dividend.terms:
            loop = draft.loops.get(value)
            if loop in space.inner and draft.bound is not None:
                continue
            if loop is not None and (
                in_right is None or position in in_right or loop not in space.inner
            ):
                inner = exact_quotient(divisor, factor)
                outer = inner and exact_quotient(space.loops[loop], inner)
                if (
                    inner
                    and outer
                    and ONE not in (inner, outer)
                    and draft.symbols.facts.nonnegative(factor)
                ):
                    return space.split(loop, outer, inner)
    return None


def _worth_unrolling(draft: Draft, space: Space) -> int | None:
    """The innermost loop of a `stack` along the last axis. Unrolled, it needs no masks."""
    if not space.loops or space.inner:
        return None
    body, loop = draft.body, list(space.loops)[-1]
    if (space.loops[loop].constant or inf) > _MAX_UNROLLED:
        return None
    live = [body[position] for position in draft.live()]
    if any(isinstance(instr.attr, DraftStore) and instr.attr.scattered for instr in live):
        return None  # its writes must keep their order
    tested = (term for i in live if i.op == "within" for term in body[i.args[0]].args)
    return loop if loop in map(draft.loops.get, tested) else None


def describe(nodes: list[Node]) -> Description:
    ops_by_line: dict[Source, dict[str, None]] = {}
    for node in nodes:
        ops_by_line.setdefault(node.source, {})[node.op] = None
    telling = [
        node.op for node in nodes if node.op not in VIEWS and node.op not in ("copy", "cast")
    ]
    name = "_".join(list(dict.fromkeys(telling))[:_MAX_NAMED_OPS]) or "copy"
    name = "attention" if "nested_dot" in telling else name
    header = [f"{', '.join(ops)}: {source.comment}" for source, ops in ops_by_line.items()]
    if len(header) > _MAX_HEADER_LINES:
        header[_MAX_HEADER_LINES:] = [f"and {len(header) - _MAX_HEADER_LINES} more lines"]
    return Description("fused_" + name, tuple(header))


def lower(memory: Memory, space: Space, kept: Container[int], passed: Passed) -> LoweredSegment:
    """The stages in `kept` reach memory, and the scalars in `passed` become arguments."""
    lowering = lower_stages(memory, space, kept, passed)
    for _ in range(_MAX_SPLITS):
        finer = _split_to_avoid_division(lowering.draft, space)
        attempt = finer and lower_stages(memory, finer, kept, passed)
        if not finer or not attempt or attempt.conflict:
            break
        space, lowering = finer, attempt
    unrolled = _worth_unrolling(lowering.draft, space)
    if unrolled is not None and not lowering.conflict:
        attempt = lower_unrolled(memory, space, kept, passed, unrolled)
        if not attempt.conflict:
            loops = {n: extent for n, extent in space.loops.items() if n != unrolled}
            space, lowering = replace(space, loops=loops), attempt
    nodes = memory.graph.nodes
    covered = tuple(p for p in sorted(lowering.evaluator.covered) if nodes[p].op != "scalar")
    source = nodes[covered[-1]].source if covered else UNKNOWN_SOURCE
    if lowering.conflict:
        raise CompileError(
            located(f"internal error: a stage is misplaced: {lowering.conflict}.", source)
        )
    stored = tuple(stage for stage in space.stages if stage in kept)
    about = describe([nodes[position] for position in covered])
    return LoweredSegment(finish(lowering.draft, space), about, stored, covered, source)
