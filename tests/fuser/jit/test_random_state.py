"""Random programs that read and change Python's state, which also changes between their calls."""

import collections
import copy
import random

import pytest

import fuser

READS = [
    *("{o}.{a}", "getattr({o}, '{a}', 0)", "hasattr({o}, '{a}')", "len(vars({o}))", "{o} is {p}"),
    *("{d}['{a}']", "{d}.get('{a}', 0)", "'{a}' in {d}", "len({d})", "not {d}", "[*{d}]"),
    *("sum({d}.values())", "{d}.pop('{a}', 0)", "{d}.setdefault('{a}', {n})", "{d} == {e}"),
    *("{l}[{i}]", "len({l})", "not {l}", "sum({l})", "{l}.pop()", "{l} is {m}", "{l}[1:]"),
    *("{n} in {o}.s", "len({o}.s)", "sorted({o}.s)", "G"),
]
WRITES = [
    *("{o}.{a} = {n}", "{o}.{a} += {n}", "del {o}.{a}", "{o}.{a} = {p}.{b}", "{o}.{a} += {p}.{b}"),
    *("{d}['{a}'] = {n}", "{d}['{a}'] += {n}", "del {d}['{a}']", "{d}.clear()", "{d}.update({e})"),
    *("{l}.append({n})", "{l}[{i}] = {n}", "{l}[{i}] += {n}", "{l}.clear()", "{l} += [{n}]"),
    *(
        "{l}.reverse()",
        "{l} = {m}",
        "{d} = {e}",
        "{l} = [{n}]",
        "{d} = dict({e})",
        "{o}.next = {p}",
    ),
    *("{o}.s.add({n})", "{o}.s.discard({n})", "G += {n}", "G = {n}", "type({o}).{a} = {n}"),
]


def statement(rng, forms):
    o, p = rng.choices(["u", "v", "u.next"], k=2)
    a, b = rng.choices("ab", k=2)
    names = {"d": f"{o}.d", "e": f"{p}.d", "l": f"{o}.l", "m": f"{p}.l"}
    numbers = {"n": rng.randint(0, 2), "i": rng.randint(-2, 1)}
    form = rng.choice(forms)
    text = form.format(o=o, p=p, a=a, b=b, **names, **numbers)
    text = f"seen.append(copy({text}))" if form in READS else text
    return f"    try: {text}\n    except (LookupError, AttributeError): seen.append('raised')\n"


def function(rng, name, forms, length):
    body = "".join(statement(rng, forms) for _ in range(length))
    return f"def {name}(u, v):\n    global G\n    seen = []\n{body}    return seen\n"


def run(source, mapping, calls, fast):
    scope = {"__name__": "program", "G": 0, "copy": copy.copy}
    exec(source, scope)
    kind = type("Node", (), {})
    nodes = [kind() for _ in range(3)]
    for node, following in zip(nodes, reversed(nodes)):
        vars(node).update(a=1, d=mapping(a=1), l=[1, 2], s={1}, next=following)
    subject = fast(scope["subject"])
    for name, u, v in calls:
        yield (subject if name == "subject" else scope[name])(nodes[u], nodes[v])
        for node in nodes:
            shared = [(node.d is x.d, node.l is x.l, node.next is x) for x in nodes]
            numbers = [(vars(node).get(name), getattr(kind, name, None)) for name in "ab"]
            yield repr((numbers, node.d, node.l, sorted(node.s), shared, scope["G"]))


@pytest.mark.filterwarnings("ignore:.*(traced again|keeps recompiling)")
@pytest.mark.parametrize("seed", range(20))
def test_each_call_sees_and_leaves_what_eagers_does(seed):
    rng = random.Random(seed)
    source = function(rng, "subject", READS + WRITES, rng.randint(1, 5))
    source += "".join(function(rng, f"change{n}", WRITES, 1) for n in range(6))
    names = ["subject"] * 9 + [f"change{n}" for n in range(6)]
    calls = [(rng.choice(names), rng.randrange(3), rng.randrange(3)) for _ in range(20)]
    program = source, rng.choice([dict, collections.OrderedDict, collections.Counter]), calls
    assert list(run(*program, fuser.jit)) == list(run(*program, lambda f: f)), source
