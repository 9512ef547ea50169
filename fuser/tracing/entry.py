"""Writes the straight-line Python through which a call enters a trace."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from concretize.errors import Source
from concretize.symbolic import operations
from concretize.symbolic.expr import Expr, parts
from concretize.symbolic.printing import Statements
from concretize.walk.inputs import PLAIN_TENSORS
from fuser.service.parts import Plans
from fuser.torch_private import modes
from fuser.tracing.shortcut import MANY_LINKS, STALE, Compare, Shortcut
from fuser.tracing.state import Link
from fuser.tracing.terms import Guard, Term

MISS = object()
"""What an entry returns, having done nothing, for a call that its trace does not serve."""

UNLIKE = (LookupError, AttributeError, ArithmeticError, ValueError, RuntimeError)
"""What following a link or evaluating a guard raises, for a call unlike the traced one."""

NAMESPACE = {
    "MISS": MISS,
    "STALE": STALE,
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
        self._links: dict[Link, range] = {}
        """The positions of each one's steps."""
        self._tensor_checks: dict[str, list[tuple[str, str]]] = {}
        """By variable, those that have not been made yet."""
        self._numbers: Statements | None = Statements(self._assign, str, self.constant, "t")
        self.guards: dict[str, tuple[str, object, Source, Expr]] = {}
        """Each guard's text, value, line and test, by what `mismatch` says of it."""

    def constant(self, value: Any) -> str:
        name = f"k{len(self._constants)}"
        self._constants[name] = value
        return name

    def follow(self, link: Link, checks: bool) -> None:
        start = len(self._steps)
        if link.code:
            self._assign(f"{link.variable} = {link.code}")
        if link.check and checks:
            self.check(link.check, f"`{link.name}` is {link.fact}")
        self._links[link] = range(start, len(self._steps))

    def check(self, condition: str, meaning: str) -> None:
        self._steps.append((condition, meaning))

    def check_tensor(self, link: Link, like: torch.Tensor, shape: torch.Size | None) -> None:
        """A plan checks the same, so unless a guard reads sizes this waits for the plan to miss."""
        v, device = link.variable, self.constant(like.device)
        condition = (
            f"{v}.dtype is {self.constant(like.dtype)} and {v}.ndim == {like.ndim} "
            f"and ({v}.device == {device} or takes_meta and {v}.is_meta)"
        )
        checks = self._tensor_checks[v] = [(condition, f"`{link.name}` is {link.fact}")]
        if shape is not None:
            meaning = f"`{link.name}.shape` is {list(shape)}"
            checks.append((f"{v}.shape == {tuple(shape)}", meaning))

    def check_tensors_now(self) -> None:
        self._steps += self._late_checks()
        self._tensor_checks = {}

    def _late_checks(self) -> list[tuple[str, str]]:
        return [check for checks in self._tensor_checks.values() for check in checks]

    def _assign(self, statement: str) -> None:
        self._steps.append((statement, None))

    def _ready_for(self, exprs: Sequence[Expr]) -> Statements:
        assert self._numbers, "the entry is finished"
        for part in parts(exprs, self._numbers.known):
            if part.op in operations.TENSOR_READS:
                self._steps += self._tensor_checks.pop(part.args[0].attr, ())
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
        if len(self._links) < MANY_LINKS:
            return self._function("entry", [*self._tried(self._steps), *run], takes_meta=False)
        shortcut = Shortcut(list(self._links), self._constants, partial(self._quick, run))
        learn = "if shortcut.is_learning: shortcut.learn(locals())"
        body = [*self._tried(self._steps), learn, *run]
        full = self._function("entry", body, takes_meta=False, shortcut=shortcut)

        def enter(*arguments: object) -> object:
            result = shortcut.enter(*arguments)
            return full(*arguments) if result is STALE else result

        return enter

    def _tried(self, steps: Sequence[tuple[str, str | None]]) -> list[str]:
        checks = _indented(self._checks(steps, explains=False))
        return ["try:", *checks, "except UNLIKE: return MISS"]

    def _quick(
        self,
        run: Sequence[str],
        settled: Collection[Link],
        anchors: Mapping[str, int],
        comparer: Callable[[Sequence[str]], Compare],
    ) -> Callable[..., object]:
        """See `shortcut.Writer`."""
        skipped = {position for link in settled for position in self._links[link]}
        cut = next(steps.start for link, steps in self._links.items() if not link.is_argument)
        later = [step for n, step in enumerate(self._steps) if n >= cut and n not in skipped]
        head, tail = self._tried(self._steps[:cut]), [*self._tried(later or [("pass", None)]), *run]
        unbound = set(self._function("entry", [*head, *tail]).__code__.co_names)
        names = [link.variable for link in self._links if link in settled and link.code]
        names = [name for name in names if name in unbound]
        body = [
            *head,
            *(f"if id({name}) != {address}: return STALE" for name, address in anchors.items()),
            "found = compare()",
            "if found is None: return STALE",
            f"[{', '.join(names)}] = found",
            *tail,
        ]
        return self._function("entry", body, takes_meta=False, compare=comparer(names))

    def late_checks(self) -> list[str]:
        """Those that wait for a plan to miss."""
        return self._checks(self._late_checks(), explains=False)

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
        checks = _indented(self._checks([*self._steps, *self._late_checks()], explains=True))
        body = ["try:", *checks, "except UNLIKE as error: return f'nothing raises {error!r}'"]
        return self._function("mismatch", body, takes_meta=True)
