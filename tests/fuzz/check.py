"""Runs one program several times, through fuser and through eager, and compares everything."""

import collections
import copy
import random

import torch

import fuser
from concretize.concrete.key import OPENS_AS
from fuser.definition.fusion import plans_of
from fuser.reference.memory import long_strides, sharing
from fuser.reference.numerics import same
from tests.fuzz.calls import Call, TooLarge
from tests.fuzz.oracle import run_eager
from tests.fuzz.program import Level


class Disagreement(AssertionError):
    """Its text ends with a script that reproduces the call."""


def _compare(what, actual, eager, value, slack):
    assert type(actual) is type(eager), f"{what} is {actual!r}, not {eager!r}"
    if not torch.is_tensor(eager):
        assert actual == eager, f"{what} is {actual}, not {eager}"
        return
    forms = [(x.dtype, x.shape) for x in (actual, eager)]
    assert forms[0] == forms[1], f"{what} is {forms[0]}, not {forms[1]}"
    right = same(actual, eager)
    if slack is not None:
        right |= ((actual.double() - eager.double()).abs() <= slack) | slack.isinf()
    elif eager.is_floating_point() and value.level is Level.EXACT:
        right &= (actual.signbit() == eager.signbit()) | eager.isnan()
    if not right.all():
        at = tuple((~right).nonzero()[0].tolist())
        allowed = "" if slack is None else f" within {slack.expand(eager.shape)[at]:.3g}"
        raise AssertionError(
            f"{what} is wrong in {int((~right).sum())} of {right.numel()} elements: "
            f"{list(at)} is {actual[at].item()}, not {eager[at].item()}{allowed}"
        )


def _twins(inputs):
    """Copies of whole storages, so that a write into a gap shows too."""
    storages = {}

    def twin(x):
        storage = x.untyped_storage()
        if storage._cdata not in storages:
            storages[storage._cdata] = storage.clone()
        geometry = x.storage_offset(), x.shape, x.stride()
        return torch.empty(0, dtype=x.dtype).set_(storages[storage._cdata], *geometry)

    return [twin(x) if torch.is_tensor(x) else x for x in inputs]


def _bytes(x):
    return torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage())


def check_success(program, execute, expected):
    inputs, final = _twins(expected.inputs), _twins(expected.inputs)
    versions = [getattr(x, "_version", None) for x in inputs]
    outputs = execute(inputs)
    eager = [expected.values[value.name] for value in program.outputs]
    places, eager_places = sharing(inputs, outputs), sharing(expected.inputs, eager)
    settled = expected.unsettled.isdisjoint(value.name for value in program.outputs)
    for value, a, b, place, eager_place in zip(
        program.outputs, outputs, eager, places, eager_places, strict=True
    ):
        what = f"output {value.name}"
        if settled or "input" in place + eager_place:
            assert place == eager_place, f"{what} {place}, but in eager it {eager_place}"
        # A view of an input shows the writes, which are checked below.
        _compare(what, a, a if "input" in place else b, value, expected.slacks.get(value.name))
        if torch.is_tensor(a) and value.name not in expected.unsettled:
            assert (a.shape, long_strides(a)) == (b.shape, long_strides(b)), (
                f"{what} of shape {list(a.shape)} has strides {a.stride()}, not {b.stride()}"
            )
    for target, value in program.writes.items():
        number, slack = program.inputs.index(target), expected.slacks.get(value.name)
        _compare(f"input {target.name}", inputs[number], expected.values[value.name], value, slack)
        assert inputs[number]._version > versions[number], f"{target.name} kept its version"
    for number in map(program.inputs.index, program.writes):
        bits = getattr(torch, f"int{8 * inputs[number].itemsize}")
        final[number].view(bits).copy_(inputs[number].view(bits))
    for value, a, b in zip(program.inputs, inputs, final):
        if torch.is_tensor(a):
            assert torch.equal(_bytes(a), _bytes(b)), f"memory around {value.name} was changed"


def on_gpu(execute):
    """Runs on copies of the inputs, and brings back all that it did to memory."""

    def moved(items, storages, device):
        def twin(x):
            key = x.untyped_storage()._cdata
            if key not in storages:
                storages[key] = _bytes(x).to(device).untyped_storage()
            geometry = x.storage_offset(), x.shape, x.stride()
            return torch.empty(0, dtype=x.dtype, device=device).set_(storages[key], *geometry)

        return [twin(x) if torch.is_tensor(x) else x for x in items]

    def run(inputs):
        copies = moved(inputs, {}, "cuda")
        pairs = [(x, y, y._version) for x, y in zip(inputs, copies) if torch.is_tensor(x)]
        outputs = execute(copies, device="cuda")
        for x, y, version in pairs:
            _bytes(x).copy_(_bytes(y))
            if y._version > version:
                torch.autograd.graph.increment_version(x)
        homes = {y.untyped_storage()._cdata: x.untyped_storage() for x, y, _ in pairs}
        return moved(outputs, homes, "cpu")

    return run


def check_failure(fd, inputs, error):
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    try:
        fd.execute(_twins(inputs))
    except fuser.FuserError as raised:
        if isinstance(raised, kind) and "internal error" not in str(raised):
            return
        raise AssertionError(f"raised {raised!r}, but eager raises {error!r}") from raised
    raise AssertionError(f"raised nothing, but eager raises {error!r}")


def calls(program, seed, large):
    """Eager's runs. The second has the first one's styles, and the third changes one or two."""
    source = random.Random(seed)
    names = [value.name for value in program.inputs]
    styles = {name: source.getrandbits(32) for name in names}
    scales = [source.choice(("small", "small", "vectors")), "vectors", "small"]
    if source.random() < large:
        scales[1] = "threads"
    if source.random() < 0.5:
        scales.append(source.choice(("degenerate", "ones")))
    for number, scale in enumerate(scales):
        if number == 2:
            styles |= {source.choice(names): source.getrandbits(32) for _ in range(2)}
        try:
            yield run_eager(program, Call(scale, styles, source.getrandbits(32), program.writes))
        except TooLarge:
            continue


def questions(graph, source):
    """Decisions to leave open: all of them, or a share."""
    kinds, share = dict.fromkeys(OPENS_AS.values()), source.choice((1, 1, 0.5, 0.2))
    every = [(node, kind) for node in range(len(graph.nodes)) for kind in kinds]
    return frozenset(question for question in every if source.random() < share)


def in_general(fd, seed, gpu=False):
    """A twin whose first plan is general already."""
    twin = copy.copy(fd)
    plans = plans_of(twin, torch.device("cuda") if gpu else None)
    plans.generality.opened = questions(plans.graph, random.Random(seed))
    return twin


def check(program, seed, large=0.05, gpu=False):
    """Gives counts of what the calls did. A share `large` of programs gets one large call."""
    counts, keys, earlier = collections.Counter(), set(), None
    fd = program.define()
    general = in_general(fd, seed, gpu)
    for number, expected in enumerate(calls(program, seed, large)):
        used, inputs, plans = fd, expected.inputs, "exact"
        try:
            if expected.failure and gpu:
                continue  # a device assert would end the process
            if expected.failure:
                step, error = expected.failure
                if earlier and not step.reads_data_to_fail:  # a cached plan must refuse the call
                    inputs = inputs + earlier[len(inputs) :]
                else:
                    used = program.ending_at(step).define()
                check_failure(used, inputs, error)
                plans = "general"
                check_failure(general if used is fd else in_general(used, seed), inputs, error)
                counts["errors"] += 1
                continue
            key, before = fd.concretize(inputs).key, fuser.stats().concretizations
            check_success(program, on_gpu(fd.execute) if gpu else fd.execute, expected)
            built = fuser.stats().concretizations - before
            assert built == (key not in keys), f"{built} plans were built for the key\n{key}"
            counts["new plans" if built else "reused plans"] += 1
            keys.add(key)
            earlier, plans = inputs, "general"
            check_success(program, on_gpu(general.execute) if gpu else general.execute, expected)
        except Exception as error:
            raise Disagreement(
                f"call {number}, with {plans} plans: {type(error).__name__}: {error}\n\n"
                f"{program}\n\n{used.repro_script(inputs)}"
            ) from error
    return counts
