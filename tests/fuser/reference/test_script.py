import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser


def run(script):
    scope = {}
    exec(script, scope)
    return scope


def test_a_script_runs_on_its_own(tmp_path):
    with fuser.FusionDefinition() as fd:
        x, a = fd.define_tensor([-1, -1]), fd.define_scalar(dtype=torch.int64)
        fd.add_output(fd.ops.softmax(fd.ops.pad(x[:, a:], [1, 0], -torch.inf), -1))
    path = tmp_path / "repro.py"
    path.write_text(fd.repro_script([torch.randn(3, 8), -5]))
    subprocess.run([sys.executable, path], check=True, cwd=Path(fuser.__file__).parents[1])


def test_values_strides_offsets_and_shared_memory_are_rebuilt():
    with fuser.FusionDefinition() as fd:
        x, y, z = (fd.define_tensor([-1, -1]) for _ in range(3))
        fd.add_output(x + y * z, alias_input=x)
    memory = torch.randn(6, 9)
    memory[1, 2] = torch.nan
    inputs = [memory[1:4, 2:8:2], memory[:3, 1:4].T, torch.randn(3).expand(3, 3)]
    scope = run(fd.repro_script(inputs))
    rebuilt = scope["inputs"]
    fd.execute(inputs)
    assert_close(rebuilt, inputs, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert [x.storage_offset() for x in rebuilt] == [11, 1, 0]
    assert rebuilt[0].data_ptr() - rebuilt[1].data_ptr() == 40


def test_large_inputs_give_a_short_script_with_valid_indices():
    with fuser.FusionDefinition() as fd:
        weight, index = fd.define_tensor([-1, -1]), fd.define_tensor([-1], dtype=torch.int64)
        fd.add_output(fd.ops.embedding(index, weight))
    script = fd.repro_script([torch.randn(700, 8), torch.randint(700, [5000])])
    assert len(script) < 1500
    assert run(script)["outputs"][0].shape == (5000, 8)


def test_a_traced_function_with_a_library_call_gives_a_script():
    @fuser.jit
    def attend(q, n):
        return F.layer_norm(F.scaled_dot_product_attention(q, q, q)[..., :n, :], [8]) + 1

    q = torch.randn(1, 2, 5, 8)
    fd = attend.definition(q, 3)
    fd.validate([q, 3])
    assert_close(run(fd.repro_script([q, 3]))["outputs"], [attend(q, 3)])
