"""What a trace takes for granted about its symbols: sizes, ints and floats alike.

Tracing sees a symbol's value only through the shape environment, which answers from what it knows
already or else records a guard. So a trace holds wherever both of these do:

- what was known when it began, which goes into the cache's key;
- what was learnt while it ran, which is saved with it, and is tested and guarded on when it loads.
"""

import base64
import pickle
from typing import Any

import sympy


class Unsavable(Exception):
    """The trace assumes something that another process could not test."""


class Assumptions:
    """Made just before a trace begins, or is looked up. `env` is torch's `ShapeEnv`."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._values = dict(values_of_symbols(env))
        self._known = dict.fromkeys(_facts(env))

    def known(self) -> list[str]:
        """`srepr` prints every digit of a float, and the sign that a symbol was made with."""
        return sorted(map(sympy.srepr, self._known))

    def learnt(self) -> str:
        """The facts that have been added since, in the form that `adopt` takes."""
        backed = values_of_symbols(self._env).keys()
        facts = [fact for fact in dict.fromkeys(_facts(self._env)) if fact not in self._known]
        # What is assumed of a value read from data is asserted by the graph, on each call.
        facts = [fact for fact in facts if fact.free_symbols <= backed]
        for fact in facts:
            if not self._holds(fact):
                raise Unsavable(f"{fact} cannot be tested before tracing")
        try:
            return base64.b64encode(pickle.dumps(facts)).decode()
        except (pickle.PicklingError, AttributeError) as error:
            raise Unsavable(f"a guard cannot be saved: {error}") from error

    def adopt(self, learnt: str) -> bool:
        """Whether a saved trace's facts hold in this call. If so, Dynamo will guard on them."""
        facts = pickle.loads(base64.b64decode(learnt))
        # In order, since an earlier fact may be what keeps a later one from dividing by zero.
        return all(map(self._holds, facts)) and all(map(self._env.evaluate_expr, facts))

    def _holds(self, fact: Any) -> bool:
        return fact.xreplace(self._values) is sympy.true


def values_of_symbols(env: Any) -> Any:
    """In the call being traced. Symbols that are read from data have none."""
    return env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val


def _facts(env: Any) -> list[sympy.Basic]:
    """Ranges and replacements mostly follow from guards, but torch can also set them directly."""
    facts = [guard.expr for guard in env.guards]
    facts += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
    facts += [sympy.Eq(*pair, evaluate=False) for pair in env.replacements.items()]
    for symbol, bounds in env.var_to_range.items():
        ends = (sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)
        finite = [(test, end) for test, end in ends if end.is_Rational or end.is_Float]
        facts += [test(symbol, end, evaluate=False) for test, end in finite]
    return facts
