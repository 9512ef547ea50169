"""Writes the straight-line Python through which a call enters a trace."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch

from concretize.errors import Source
from concretize.symbolic import operations
from concretize.symbolic.expr import Expr, parts
from concretize.symbolic.printing import Statements
from concretize.walk.inputs import PLAIN_TENSORS
from fuser.service.parts import Plans
from fuser.torch_private import modes
from fuser.tracing.state import Link
from fuser.tracing.terms import Guard, Term

MISS = object()
"""What an entry returns, having done nothing, for a call that its trace does not serve."""

UNLIKE = (LookupError, AttributeError, ArithmeticError, ValueError, RuntimeError)
"""What following a link or evaluating a guard raises, for a call unlike the traced one."""

NAMESPACE = {
    "MISS": MISS,
    "PLAIN_TENSORS": PLAIN_TENSORS,
    "UNLIKE": UNLIKE,
    **operations.NAMESPACE,
    "grad_enabled": torch.is_grad_enabled,
    "without_autocast": modes.without_autocast,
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

    def __init__(self, parameters: Sequence[str], constants: dict[str, object]) -> None:
        self.parameters = ", ".join(parameters)
        self._constants = constants
        self._steps: list[tuple[str, str | None]] = []
        """A statement, or a condition with what it says."""
        self._tensor_checks: list[tuple[str, str]] = []
        self._numbers: Statements | None = Statements(self._assign, str, self.constant, "t")
        self.guards: dict[str, tuple[str, object, Source, Expr]] = {}
        """Each guard's text, value, line and test, by what `mismatch` says of it."""

    def constant(self, value: Any) -> str:
        name = f"k{len(self._constants)}"
        self._constants[name] = value
        return name

    def fetch(self, link: Link) -> None:
        if link.code:
            self._steps.append((f"{link.variable} = {link.code}", None))

    def check(self, condition: str, meaning: str) -> None:
        self._steps.append((condition, meaning))

    def check_tensor(self, link: Link, like: torch.Tensor, shape: torch.Size | None) -> None:
        """A plan checks the same, so unless a guard reads sizes this waits for the plan to miss."""
        v, device = link.variable, self.constant(like.device)
        condition = (
            f"{v}.dtype is {self.constant(like.dtype)} and {v}.ndim == {like.ndim} "
            f"and ({v}.device == {device} or takes_meta and {v}.is_meta)"
        )
        self._tensor_checks.append((condition, f"`{link.name}` is {link.fact}"))
        if shape is not None:
            meaning = f"`{link.name}.shape` is {list(shape)}"
            self._tensor_checks.append((f"{v}.shape == {tuple(shape)}", meaning))

    def check_tensors_now(self) -> None:
        self._steps += self._tensor_checks
        self._tensor_checks = []

    def _assign(self, statement: str) -> None:
        self._steps.append((statement, None))

    def _ready_for(self, exprs: Sequence[Expr]) -> Statements:
        assert self._numbers, "the entry is finished"
        if any(part.op in operations.TENSOR_READS for part in parts(exprs, self._numbers.known)):
            self.check_tensors_now()
        return self._numbers

    def term(self, term: Term) -> str:
        """Computes it, once, and gives its code."""
        return self._ready_for([term.expression]).variable(term.expression)

    def check_guards(self, guards: Iterable[Guard]) -> None:
        tests = {guard: guard.test for guard in guards}
        numbers = self._ready_for(list(tests.values()))
        numbers.expect(tests.values())
        for (term, source), test in tests.items():
            meaning = f"`{term.text}` is {term.value} ({source})"
            self.guards[meaning] = term.table.plain_text(term), term.value, source, test
            self.check(numbers.text(test), meaning)

    def _checks(self, steps: Sequence[tuple[str, str | None]], explains: bool) -> list[str]:
        lines = []
        for code, meaning in steps:
            refusal = repr(meaning) if explains else "MISS"
            lines.append(code if meaning is None else f"if not ({code}): return {refusal}")
        return lines

    def _function(self, name: str, body: list[str], **names: object) -> Callable[..., Any]:
        lines = [f"def {name}({self.parameters}):", *_indented(body)]
        return define(name, lines, {**NAMESPACE, **self._constants, **names})

    def finish(self, run: Sequence[str]) -> Callable[..., object]:
        """`run` is the statements that follow the checks."""
        self._numbers = None  # lets go of the expressions
        checks = _indented(self._checks(self._steps, explains=False))
        body = ["try:", *checks, "except UNLIKE: return MISS", *run]
        return self._function("entry", body, takes_meta=False)

    def late_checks(self) -> list[str]:
        """Those that wait for a plan to miss."""
        return self._checks(self._tensor_checks, explains=False)

    def run_plans(self, plans: Plans, inputs: str) -> list[str]:
        name, late = self.constant(plans), self.late_checks()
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
