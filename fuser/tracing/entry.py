"""Writes the straight-line Python through which a call enters a trace."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch

from concretize.errors import Source
from concretize.graph.scalars import SCALAR_OPS
from concretize.walk.inputs import PLAIN_TENSORS
from fuser.tracing import private
from fuser.tracing.state import Link
from fuser.tracing.terms import Guard, Term, needed_for

MISS = object()
"""What an entry returns, having done nothing, for a call that its trace does not serve."""

UNLIKE = (LookupError, AttributeError, ArithmeticError, ValueError, RuntimeError)
"""What following a link or evaluating a guard raises, for a call unlike the traced one."""

NAMESPACE = {
    "MISS": MISS,
    "PLAIN_TENSORS": PLAIN_TENSORS,
    "UNLIKE": UNLIKE,
    "math": math,
    "grad_enabled": torch.is_grad_enabled,
    "without_autocast": private.without_autocast,
}


def define(name: str, lines: Iterable[str], namespace: dict[str, Any]) -> Callable[..., Any]:
    # A file in this package, so that the search for the user's line passes over it.
    file = os.path.join(os.path.dirname(__file__), f"<{name}>")
    exec(compile("\n".join(lines), file, "exec"), namespace)
    function: Callable[..., Any] = namespace[name]
    return function


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class Entry:
    """Collects checks in the order in which they are safe to evaluate."""

    def __init__(self, parameters: Sequence[str], constants: dict[str, Any]) -> None:
        self.parameters = ", ".join(parameters)
        self._constants = constants
        self._steps: list[tuple[str, str | None]] = []
        """A statement, or a condition with what it says."""
        self._tensor_checks: list[tuple[str, str]] = []
        self._computed: dict[Term, str] = {}
        self.guards: dict[str, tuple[str, Any, Source]] = {}
        """Each guard's text, value and line, by what `mismatch` says of it."""

    def constant(self, value: Any) -> str:
        name = f"k{len(self._constants)}"
        self._constants[name] = value
        return name

    def fetch(self, link: Link) -> None:
        if link.code:
            self._steps.append((f"{link.variable} = {link.code}", None))

    def check(self, condition: str, meaning: str) -> None:
        self._steps.append((condition, meaning))

    def check_tensor(self, link: Link, like: torch.Tensor) -> None:
        """A plan checks the same, so unless a guard reads sizes this waits for the plan to miss."""
        v, device = link.variable, self.constant(like.device)
        condition = (
            f"{v}.dtype is {self.constant(like.dtype)} and {v}.ndim == {like.ndim} "
            f"and ({v}.device == {device} or takes_meta and {v}.is_meta)"
        )
        self._tensor_checks.append((condition, f"`{link.name}` is {link.fact}"))

    def check_tensors_now(self) -> None:
        self._steps += self._tensor_checks
        self._tensor_checks = []

    def term(self, term: Term) -> str:
        """Computes it, once, and gives its code."""
        for step in needed_for(term, self._computed.__contains__):
            operands = [self._computed[operand] for operand in step.operands]
            if step.op == "constant":
                self._computed[step] = self.constant(step.value)
                continue
            if step.op == "leaf":
                code = step.payload
                if "." in code:  # it reads a tensor
                    self.check_tensors_now()
            elif step.op == "item":
                code = f"{operands[0]}[{step.operands[1].value}]"
            elif step.op == "python":
                code = f"{self.constant(step.payload)}({', '.join(operands)})"
            else:
                code = SCALAR_OPS[step.op].template.format(*operands)
            self._computed[step] = code if code.isidentifier() else f"t{step.number}"
            if not code.isidentifier():
                self._steps.append((f"t{step.number} = {code}", None))
        return self._computed[term]

    def guard(self, guard: Guard) -> None:
        code, value = self.term(guard.term), guard.term.value
        if isinstance(value, bool):
            condition = code if value else f"not {code}"
        elif isinstance(value, float) and (not value or value != value):
            condition = f"repr({code}) == {repr(value)!r}"
        else:
            condition = f"{code} == {self.constant(value)}"
        meaning = f"`{guard.term.text}` is {value} ({guard.source})"
        self.guards[meaning] = guard.term.text, value, guard.source
        self.check(condition, meaning)

    def _checks(self, steps: Sequence[tuple[str, str | None]], explains: bool) -> list[str]:
        lines = []
        for code, meaning in steps:
            refusal = repr(meaning) if explains else "MISS"
            lines.append(code if meaning is None else f"if not ({code}): return {refusal}")
        return lines

    def _function(self, name: str, body: list[str], **names: Any) -> Callable[..., Any]:
        lines = [f"def {name}({self.parameters}):", *_indented(body)]
        return define(name, lines, {**NAMESPACE, **self._constants, **names})

    def finish(self, run: Sequence[str]) -> Callable[..., Any]:
        """`run` is the statements that follow the checks."""
        self._computed = {}
        checks = _indented(self._checks(self._steps, explains=False))
        body = ["try:", *checks, "except UNLIKE: return MISS", *run]
        return self._function("entry", body, takes_meta=False)

    def run_plans(self, plans: Any, inputs: str) -> list[str]:
        name = self.constant(plans)
        late = self._checks(self._tensor_checks, explains=False)
        return [
            f"outputs = {name}.recent({inputs})",
            "if type(outputs) is not list:",
            *_indented([*late, f"outputs = {name}.run({inputs})"]),
        ]

    @cached_property
    def mismatch(self) -> Callable[..., str | None]:
        """Takes the entry's arguments, or meta tensors, and gives the first demand they fail."""
        checks = _indented(self._checks([*self._steps, *self._tensor_checks], explains=True))
        body = ["try:", *checks, "except UNLIKE as error: return f'nothing raises {error!r}'"]
        return self._function("mismatch", body, takes_meta=True)
