"""A trace's demands in words, and what a later call has in their place. A hit needs none of it."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

import torch

from fuser.tracing.ambient import settings
from fuser.tracing.entry import NAMESPACE, UNLIKE
from fuser.tracing.state import Link, State, describe

Signature = dict[str, str]
"""What a trace demands of each argument, each thing that it read and each setting."""


def labels(state: State) -> dict[Link, str]:
    """A name of its own for each link that demands something."""
    seen: Counter[str] = Counter()
    found = {}
    for link in state.links:
        if link.check and link.fact:
            seen[link.name] += 1
            found[link] = link.name + (f" ({seen[link.name]})" if seen[link.name] > 1 else "")
    return found


def _with_gradient(fact: str, item: object) -> str:
    wanted = isinstance(item, torch.Tensor) and item.requires_grad and torch.is_grad_enabled()
    return fact + ", requiring grad" * wanted


def signature_of(state: State) -> Signature:
    facts = {
        label: _with_gradient(link.fact, link.value) if link.kind == "tensor" else link.fact
        for link, label in labels(state).items()
    }
    return facts | {name: str(value) for name, (_, value) in settings().items()}


@lru_cache(8192)
def _compiled(code: str) -> CodeType:
    return compile(code, "<link>", "eval")


def _follow(state: State, arguments: Sequence[object]) -> dict[Link, tuple[object, bool]]:
    """What each link gives in this call, and whether that passes. It stops at those that fail."""
    scope = {**NAMESPACE, **state.constants}
    scope |= {root.variable: item for root, item in zip(state.roots, arguments)}
    found: dict[Link, tuple[Any, bool]] = {}
    for link in state.links:
        if link.parent is None or found.get(link.parent, (None, False))[1]:
            try:
                item = eval(_compiled(link.probe or link.code or link.variable or "..."), scope)
                scope[link.variable] = item
                found[link] = item, bool(eval(_compiled(link.check or "True"), scope))
            except (*UNLIKE, NameError):
                continue
    return found


def fetch_again(state: State, arguments: Sequence[object]) -> dict[Link, Any]:
    return {link: item for link, (item, _) in _follow(state, arguments).items()}


def signature_now(state: State, given: State, arguments: Sequence[object]) -> Signature:
    """That of a call with the arguments in `given`, as far as it has what `state` read."""
    found, facts = _follow(state, arguments), signature_of(given)
    for link, label in labels(state).items():
        if link in found and not link.is_argument:
            item, passes = found[link]
            fact = link.fact if passes and link.kind != "tensor" else describe(item)
            if not passes and (fact == link.fact or item is ...):
                fact = "changed" if item is ... else f"another {fact}"
            facts[label] = _with_gradient(fact, item) if link.kind == "tensor" else fact
    return facts
