"""Every tuning fact is explained, by name, line and value."""

import ast
from pathlib import Path

import pytest
import torch

import codegen
import fuser
from fuser.diagnostics.variants import FACTS
from fuser.service import kernels
from tests.fuser.diagnostics.fusions import define, events_of, holds, values_of, window

r = torch.randn


def rows(fd, x, n):
    return fd.ops.sum(x[:, :n], [1])


def columns(fd, x, n):
    return fd.ops.sum(x[:n], [0])


def both_ways(fd, x, n):
    return fd.ops.sum(x[:n], [0])[:2] + fd.ops.sum(x[:n], [1])[:2]


def part(fd, x, n):
    return x[:, :n] * 2


def shifted(fd, x, n):
    return x[0, n : n + 64] * 2


def some_rows(fd, x, n):
    return x[:n] @ fd.ops.transpose(x, 0, 1)


def some_columns(fd, x, n):
    return x @ fd.ops.transpose(x[:n], 0, 1)


def some_queries(fd, x, n):
    return fd.ops.softmax(x[:n] @ fd.ops.transpose(x, 0, 1), -1) @ x


def some_features(fd, x, n):
    return fd.ops.softmax(x[:, :n] @ fd.ops.transpose(x[:, :n], 0, 1), -1) @ x[:, :n]


def of_n(target, body, shape, old, new, words):
    return target, body, [r(shape), old], [r(shape), new], words, "n", old, new


def spaced(stride, device="cpu"):
    return torch.empty_strided((2, 4), (stride, 1), device=device)


# The target, the fusion, two calls, the words for each, and what changed.
CASES = {
    "many short rows": ("auto", rows, [r(512, 20), 9], [r(512, 20), 3], "no -> yes", "n", 9, 3),
    "columns swept apart": (
        *("auto", both_ways, [r(99, 20), 70], [r(99, 20), 9], "no -> yes"),
        *("n", 70, 9),
    ),
    "row length bucket": ("triton", rows, [r(2, 99), 9], [r(2, 99), 41], "16 -> 64", "n", 9, 41),
    "column length bucket": (
        *("triton", columns, [r(99, 3), 5], [r(99, 3), 41], "8 -> 64"),
        *("n", 5, 41),
    ),
    "tile width": ("triton", part, [r(2, 99), 9], [r(2, 99), 41], "flat -> 64", "n", 9, 41),
    "16-byte alignment": (
        *("triton", shifted, [r(2, 128), 4], [r(2, 128), 5], "aligned -> unaligned"),
        *("n", 4, 5),
    ),
    "64-bit indices": (
        *("triton", part, [spaced(8), 3], [spaced(2**31, "meta"), 3], "no -> yes"),
        *("x.stride()", (8, 1), (2**31, 1)),
    ),
    "row count bucket": of_n("auto", some_rows, (30, 128), 4, 9, "few -> some"),
    "few columns": of_n("auto", some_columns, (70, 16), 30, 20, "no -> yes"),
    "few queries": of_n("auto", some_queries, (30, 16), 20, 9, "no -> yes"),
    "product shape": of_n("triton", some_rows, (24, 16), 9, 20, "few rows -> medium"),
    "head width": of_n("triton", some_features, (4, 128), 32, 96, "up to 64 -> up to 128"),
}


def names_of_facts():
    """As the back ends' source spells them, so that a new fact cannot be overlooked."""
    for file in Path(codegen.__path__[0]).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.Call(ast.Name("Fact"), [name, *_]) | ast.Assign(
                    [ast.Attribute(attr="fact")], name
                ):
                    yield from (n.value for n in ast.walk(name) if isinstance(n, ast.Constant))


def test_no_fact_lacks_words_or_a_case():
    """TF32 is a setting and no input. Its report is tested with Triton's products."""
    assert set(names_of_facts()) - {"TF32"} == FACTS.keys() == CASES.keys()


@pytest.mark.parametrize("fact", CASES)
def test_each_fact_is_explained(fact, monkeypatch):
    target, body, before, after, words, name, old, new = CASES[fact]
    monkeypatch.setenv("FUSER_TARGET", target)
    monkeypatch.setenv("FUSER_MATMUL", "generated")
    fd = define(body, x=2, n=int)
    fd.execute(before)
    foreseen = fd.explain(after)
    (change,) = foreseen.cause.changes
    assert not foreseen.hit
    assert change.subject.startswith(f"{fact} of fused_")
    assert f"{change.old} -> {change.new}" == words
    assert values_of(change) == {name: (str(old), str(new))}
    assert change.source.text.startswith("return ") and change.source.file == __file__
    if not after[0].is_meta:
        (event,) = events_of(fd.execute, after)
        assert (event.level, event.function) == ("kernel variant", body.__name__)
        assert event.changes == [change]
        assert events_of(fd.execute, after) == []


@pytest.mark.parametrize("target", ["auto", "triton"])
@pytest.mark.parametrize("body", [rows, columns, part])
def test_the_stated_condition_holds_exactly_when_the_variant_is_reused(body, target, monkeypatch):
    monkeypatch.setenv("FUSER_TARGET", target)
    fd = define(body, x=2, n=int)
    fd.execute([r(20, 20), 9])
    lengths = (2, 7, 8, 9, 16, 17, 64, 65, 128, 132, 1024, 1025, 16384, 20000)
    shapes = [(other, size) for other in (2, 64, 300, 500) for size in (30000, 30001)]
    calls = [
        [torch.empty(shape[::-1] if body is columns else shape, device="meta"), n]
        for shape in shapes
        for n in lengths
    ]
    sources = [fd.compile(call)[0].source for call in calls]
    for source, example in dict(zip(sources, calls)).items():
        explanation = fd.explain(example)
        if not explanation.hit:
            stated = [holds(explanation.cause.reuse, x=x, n=n) for x, n in calls]
            assert stated == [other == source for other in sources]


def test_a_variant_that_must_be_compiled_is_refused_and_one_in_memory_is_not(fresh):
    first, second, short = window(), window(), [r(512, 20), 1, 4]
    first.execute([r(512, 20), 1, 19])
    second.execute([r(512, 20), 1, 19])
    before = fuser.stats()
    with fuser.no_recompiles(), pytest.raises(fuser.RecompileError, match="last = 4, was 19"):
        first.execute(short)
    assert fuser.stats() == before
    first.execute(short)
    with fuser.no_recompiles():
        (event,) = events_of(second.execute, short)
    assert (event.kernels_compiled, event.kernels_reused) == (0, 1)


def test_a_kernel_from_disk_is_reported(fresh, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FUSER_CACHE_SIZE_MB", "8")
    fd, inputs = window(), [r(4, 20), 1, 19]
    fd.execute(inputs)
    fuser.reset()
    plan, hit = events_of(fd.execute, inputs)
    assert (plan.kernels_compiled, plan.kernels_loaded, plan.kernels_reused) == (0, 1, 0)
    assert (hit.level, hit.function) == ("disk hit", "window") and "fused_" in hit.note


def test_an_evicted_kernel_is_reported(fresh, monkeypatch):
    monkeypatch.setattr(kernels, "MAX_KERNELS", 1)
    define(part, x=2, n=int).execute([r(2, 9), 3])
    _, eviction = events_of(define(rows, x=2, n=int).execute, [r(2, 9), 3])
    assert eviction.level == "eviction" and "fused_mul" in eviction.note
