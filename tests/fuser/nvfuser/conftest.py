import pytest

from fuser.nvfuser import DataType, FusionDefinition
from fuser.nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype


def _define(program, inputs):
    with FusionDefinition() as fd:
        given = [
            fd.from_pytorch(x)
            if hasattr(x, "shape")
            else fd.define_scalar(None, torch_dtype_to_nvfuser_dtype(type(x)))
            for x in inputs
        ]
        for output in program(fd, *given):
            fd.add_output(output)
    return fd


@pytest.fixture
def run():
    """Runs `program(fd, *values)`, and checks that its `repr` defines the very same graph."""

    def run(program, *inputs):
        fd = _define(program, inputs)
        scope = {"FusionDefinition": FusionDefinition, "DataType": DataType}
        exec(repr(fd), scope)
        with FusionDefinition() as again:
            scope["nvfuser_fusion"](again)
        assert (repr(again), str(again.fusion)) == (repr(fd), str(fd.fusion))
        return fd.execute(list(inputs))

    return run
