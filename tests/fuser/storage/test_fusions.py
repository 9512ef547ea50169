import copy
import json
import math
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import fuser
from concretize.errors import FormatError
from concretize.graph.ops import OPS
from fuser.storage import fusions
from fuser.storage.attributes import attribute_types

SAMPLE = Path(__file__).parent / "samples" / "window.json"


def assorted():
    with fuser.FusionDefinition(name="assorted") as fd:
        x = fd.define_tensor([-1, -1], name="x")
        total = fd.define_tensor([-1], name="total")
        a = fd.define_scalar(dtype=torch.int64, name="a")
        y = fd.ops.pad(x[:, a:], [1, 2], -math.inf)
        fd.add_output(fd.ops.softmax(y, -1))
        fd.add_output(fd.ops.cast(fd.ops.permute(x, [1, 0]) * -0.0, torch.float16))
        fd.add_output(fd.ops.where(x > 0, x, math.nan))
        fd.add_output(fd.ops.reshape(fd.ops.cat([x, x], 0), [-1]))
        fd.add_output(x.size(0) // 2)
        fd.add_output(total + fd.ops.sum(x, [1]), alias_input=total)
    return fd


def through_a_file(fd, folder):
    fd.save(folder / "fusion.json")
    return fuser.FusionDefinition.load(folder / "fusion.json")


COPIES = {
    "file": through_a_file,
    "pickle": lambda fd, _: pickle.loads(pickle.dumps(fd)),
    "deepcopy": lambda fd, _: copy.deepcopy(fd),
}


def edited(folder, change):
    document = json.loads(SAMPLE.read_text())
    change(document)
    (folder / "edited.json").write_text(json.dumps(document))
    return folder / "edited.json"


def node(document, op):
    return next(node for node in document["nodes"] if node["op"] == op)


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_computes_what_the_original_does(how, tmp_path):
    fd, x, totals = assorted(), torch.randn(4, 9), torch.zeros(2, 4)
    expected = fd.execute([x, totals[0], -3])
    again = COPIES[how](fd, tmp_path)
    assert (again.name, str(again)) == ("assorted", str(fd))
    assert_close(again.execute([x, totals[1], -3]), expected, rtol=0, atol=0, equal_nan=True)
    assert_close(totals[1], x.sum(1))


@pytest.mark.parametrize("how", COPIES)
def test_a_long_chain_is_copied_without_recursion(how, tmp_path):
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        for _ in range(10_000):
            x = x + 1
        fd.add_output(x)
    assert str(COPIES[how](fd, tmp_path)) == str(fd)


def test_saving_a_loaded_fusion_gives_the_same_file(tmp_path):
    fuser.FusionDefinition.load(SAMPLE).save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == SAMPLE.read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_sample_of_version_1_loads_however_an_editor_saved_it(encoding, tmp_path):
    (tmp_path / "w.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    x = torch.randn(3, 8)
    (out,) = fuser.FusionDefinition.load(tmp_path / "w.json").execute([x, 2, -1])
    assert_close(out, (x[:, 2:-1] * 0.125).softmax(-1))


def test_a_definition_that_release_0_1_pickled_still_runs():
    fd = pickle.loads(SAMPLE.with_suffix(".pickle").read_bytes())
    x, cache = torch.randn(3, 8), torch.zeros(3, 6)
    (out,) = fd.execute([x, cache, 2, 6])
    y = (x[:, 2:6] * 0.5).softmax(-1)
    assert fd.name == "window"
    assert_close(out, y.t().sum(1, keepdim=True).double())
    assert_close(cache, torch.nn.functional.pad(y, [0, 2]))


def test_every_op_has_attributes_that_can_be_stored():
    for op in OPS.keys() - {"call"}:
        attribute_types(op)


def rewinding(x):
    with torch.random.fork_rng(devices=[]):
        return x + torch.rand_like(x)


def test_a_fusion_that_calls_python_is_refused_and_leaves_no_file(tmp_path):
    definition = fuser.jit(rewinding).definition(torch.eye(3))
    with pytest.raises(FormatError, match=r"(?s)calls `get_rng_state`.*test_fusions\.py"):
        definition.save(tmp_path / "fusion.json")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_no_text_of_the_file_reaches_a_kernel_and_no_file_is_read(target, tmp_path, fresh):
    other = tmp_path / "marker_file.py"
    other.write_text("marker_line\n")

    def mark(document):
        document["name"] = node(document, "input")["name"] = "marker_name"
        document["sources"] = [{"file": str(other), "line": 1} for _ in document["sources"]]

    fd = fuser.FusionDefinition.load(edited(tmp_path, mark))
    inputs = [torch.randn(3, 8), 2, -1]
    assert "marker" not in "".join(k.source + k.assembly for k in fd.compile(inputs, target))
    assert "marker_file.py:1" in str(fd.concretize(inputs).key)
    with pytest.raises(fuser.FuserError, match=r"marker_file\.py:1") as caught:
        fd.execute([torch.randn(3), 2, -1])
    assert "marker_line" not in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(version=2), "version 2, and this fuser reads version 1"),
        (lambda d: d.pop("format"), "not a saved fusion"),
        (lambda d: d.update(extra=1), "`extra`"),
        (lambda d: d.update(outputs=[999]), "output 0: there is no value at node 999"),
        (lambda d: d.update(outputs=[-1]), "`outputs.0`"),
        (lambda d: d.update(writes=[{"input": 1, "node": 0}]), "only a tensor input"),
        (lambda d: node(d, "softmax").update(op="call"), "'call' is not an op"),
        (lambda d: node(d, "softmax").update(args=[]), "cannot take 0 operands"),
        (lambda d: node(d, "softmax").update(args=[999]), "not defined yet"),
        (lambda d: node(d, "softmax").update(attrs={"axes": [True]}), "`attrs.axes.0`"),
        (lambda d: node(d, "softmax").update(attrs={"axes": [5]}), "do not suit"),
        (lambda d: node(d, "mul").update(attrs={"dtype": "load"}), "'load' is not a dtype"),
        (lambda d: node(d, "constant").update(attrs={"value": "1 + 1"}), "`attrs.value"),
        (lambda d: node(d, "input").update(shape=[-1]), "a size for each axis"),
    ],
)
def test_a_bad_field_is_named(change, message, tmp_path):
    with pytest.raises(FormatError, match=message):
        fuser.FusionDefinition.load(edited(tmp_path, change))


@pytest.mark.parametrize("data", [b"", b"[]", b"\x80\x04\x95", b"[" * 100_000, b'{"format": '])
def test_what_is_not_a_fusion_is_refused(data, tmp_path):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(FormatError, match="cannot load"):
        fuser.FusionDefinition.load(tmp_path / "bad")


def test_an_oversized_file_is_refused(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(fusions.MAX_BYTES + 1)
    with pytest.raises(FormatError, match="larger than 128 MB"):
        fuser.FusionDefinition.load(tmp_path / "huge")


JUNK = st.one_of(
    st.integers(-2, 12),
    st.lists(st.integers(-1, 12), max_size=4),
    st.sampled_from([None, True, 1.5, "int64", {}, *OPS]),
)


@settings(max_examples=300, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_an_edited_file_loads_and_concretizes_or_gives_our_error(tmp_path, data):
    assorted().save(tmp_path / "f.json")
    document = json.loads((tmp_path / "f.json").read_text())
    item = data.draw(st.sampled_from(document["nodes"]))
    holder = data.draw(st.sampled_from([item, item.get("attrs", item)]))
    holder[data.draw(st.sampled_from(list(holder)))] = data.draw(JUNK)
    (tmp_path / "f.json").write_text(json.dumps(document))
    try:
        fd = fuser.FusionDefinition.load(tmp_path / "f.json")
        fd.concretize([torch.randn(4, 9), torch.zeros(4), 2])
    except fuser.FuserError:
        pass


def test_a_fusion_that_holds_a_generator_can_be_copied_but_not_pickled():
    x = torch.tensor([2.0, 1.0])
    source = torch.Generator()
    fd = fuser.jit(
        lambda x: x.sort().values + torch.randint(1, 2, [2], generator=source)
    ).definition(x)
    for twin in (copy.copy(fd), copy.deepcopy(fd)):
        assert twin.execute([x])[0].tolist() == [2, 3]
    with pytest.raises(
        fuser.FuserError, match=r"cannot save this fusion: it calls `.*randint.* a Generator"
    ):
        pickle.dumps(fd)
