"""`FusionDefinition`: define a graph once, then run it on inputs of any size."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self, TypeVar

import torch

from codegen.target import CompiledKernel
from concretize.concrete.concretization import Concretization
from concretize.graph.ir import Graph, kind_of
from concretize.graph.ops import with_named_attributes
from fuser.builder.values import GraphValue, Integer, Scalar, Tensor
from fuser.definition.ops import DefinitionOps
from fuser.diagnostics.explanation import Explanation, explain
from fuser.reference.script import repro_script
from fuser.reference.source import definition_source
from fuser.reference.validate import validate
from fuser.service.parts import PartedPlans, Plans, plans_for
from fuser.service.service import SERVICE


class DataType:
    """nvFuser's names for torch's dtypes."""

    Bool = torch.bool
    Byte = torch.uint8
    Char = torch.int8
    Short = torch.int16
    Int32 = torch.int32
    Int = Index = torch.int64
    Half = torch.float16
    BFloat16 = torch.bfloat16
    Float = torch.float32
    Double = torch.float64
    ComplexFloat = torch.complex64
    ComplexDouble = torch.complex128
    UInt64 = torch.uint64
    Float8_e4m3fn = torch.float8_e4m3fn
    Float8_e5m2 = torch.float8_e5m2
    Float8_e8m0fnu = torch.float8_e8m0fnu
    Null = None


class FusionDefinition:
    """Record ops in a `with` block. After it the definition is fixed, and any thread may run it."""

    def __init__(self, *, name: str = "fusion") -> None:
        self.name = name
        self.ops = DefinitionOps()
        self._recorder = self.ops.recorder
        self._recording = ExitStack()
        self._finished: Plans | None = None
        self._by_device: dict[torch.device, Plans] = {}

    def __enter__(self) -> Self:
        self._recording.enter_context(self._recorder.recording())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._recording.close()
        self.ops.inliner = None
        if kind is None:
            self._finished = plans_for(self._recorder.finish(), self.name)

    def define_tensor(
        self,
        shape: Sequence[int],
        contiguity: bool | Sequence[bool | None] | None = None,
        dtype: torch.dtype = torch.float32,
        is_cpu: bool = False,
        stride_order: Sequence[int] | None = None,
        *,
        name: str | None = None,
    ) -> Tensor:
        """A tensor input. A size of -1 takes any size, 0 and 1 too.

        `contiguity`, `is_cpu` and `stride_order` are nvFuser's hints. They are accepted and never
        trusted: each call's real strides and device are read.
        """
        return self._recorder.tensor_input(name, dtype, shape)

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> Tensor:
        """A tensor input with the rank and dtype of `tensor`."""
        if not isinstance(tensor, torch.Tensor):
            raise self._recorder.refuse(
                f"`tensor` must be a torch.Tensor, not {type(tensor).__name__}"
            )
        shape = list(tensor.shape) if static_sizes else [-1] * tensor.ndim
        return self.define_tensor(shape, dtype=tensor.dtype)

    def define_scalar(
        self,
        value: bool | int | float | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        *,
        name: str | None = None,
    ) -> Scalar:
        """A scalar input, or with `value` a constant. Either promotes as a Python number does."""
        if value is None or isinstance(value, torch.dtype):
            return self._recorder.scalar_input(name, value or dtype or torch.float64)
        self._recorder.check_open()
        if dtype is not None:
            value = {"b": bool, "i": int, "f": float}[kind_of(dtype)](value)
        return Scalar(self._recorder, self._recorder.position(value))

    def define_vector(
        self, values: int | Sequence[Integer] = (), dtype: torch.dtype = torch.int64, size: int = 0
    ) -> list[Scalar]:
        """A shape. Given a length, it is that many int inputs, which a call may pass as a list."""
        values = size or values
        if isinstance(values, int):
            return [self.define_scalar(dtype=dtype) for _ in range(values)]
        return [self._recorder.value(value) for value in values]

    def add_output(
        self,
        value: GraphValue,
        alias_input: Tensor | None = None,
        *,
        stride_order: Sequence[int] | None = None,
    ) -> None:
        """Returns `value` from each call, or with `alias_input`, writes it there instead."""
        self._recorder.check_open()
        if not isinstance(value, GraphValue):
            raise self._recorder.refuse(
                f"an output must be a value of this fusion, not {type(value).__name__}"
            )
        if stride_order is not None and isinstance(value, Tensor):
            value = self.ops.stride_order(value, stride_order)
        if alias_input is None:
            self._recorder.output(value)
        else:
            self._recorder.write(alias_input, value)

    @property
    def _plans(self) -> Plans:
        if self._finished is None:
            raise self._recorder.refuse(
                "a fusion can be used only after its `with` block has succeeded"
            )
        return self._finished

    @property
    def _graph(self) -> Graph:
        return self._plans.graph

    def execute(
        self, inputs: Sequence[object], *, device: torch.device | str | None = None
    ) -> list[Any]:
        """Runs on `inputs`, given in order of definition. The results carry no gradient.

        `device` is where a fusion with no tensor inputs runs.
        """
        plans = self._finished
        if plans is None or device is not None:
            plans = self._plans_on(torch.device(device or "cpu"))
        outputs = None if type(plans) is PartedPlans else plans.recent(inputs)
        return outputs if type(outputs) is list else plans.run(inputs)

    def _plans_on(self, device: torch.device) -> Plans:
        if device not in self._by_device:
            self._by_device[device] = plans_for(self._graph, self.name, device=device)
        return self._by_device[device]

    def concretize(self, inputs: Sequence[object]) -> Concretization:
        """Decides every branch for `inputs`. Nothing is compiled, and meta tensors will do."""
        return self._plans.concretize(inputs)

    def explain(self, inputs: Sequence[object]) -> Explanation:
        """Whether this call would hit, and how it would run. Nothing is compiled or cached."""
        return explain(self._plans, inputs)

    def compile(self, inputs: Sequence[object], target: str | None = None) -> list[CompiledKernel]:
        """The kernels that `inputs` would launch, each once, in order of first launch.

        `target` is "cpu", "cuda:sm_90", "hip:gfx942" or their like, and needs no such device.
        """
        return SERVICE.compile_only(self.concretize(inputs), inputs, target)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the definition, with every size still dynamic, as versioned JSON."""
        from fuser.storage import fusions

        fusions.save(self._graph, self.name, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote. The file is validated, and none of its text is evaluated."""
        from fuser.storage import fusions

        return definition_of(plans_for(*fusions.load(path)), cls)

    def __getstate__(self) -> tuple[Graph, str]:
        from fuser.storage import fusions

        fusions.check_storable(self._graph)
        return self._graph, self.name

    def __setstate__(self, state: tuple[Graph, str]) -> None:
        graph, name = state
        self._adopt(plans_for(with_named_attributes(graph), name))

    def _adopt(self, plans: Plans) -> None:
        FusionDefinition.__init__(self, name=plans.name)
        self._recorder.close()
        self._finished = plans

    def __copy__(self) -> Self:
        return definition_of(plans_for(self._graph, self.name), type(self))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self.__copy__()  # a graph is immutable

    def validate(self, inputs: Sequence[object]) -> None:
        """Raises unless values, types, strides, aliasing and writes all agree with eager's.

        It runs on copies, so `inputs` stay as they are.
        """
        validate(self._graph, inputs, self.execute)

    def repro_script(self, inputs: Sequence[object]) -> str:
        """A standalone script that defines this fusion, rebuilds `inputs` and validates it."""
        return repro_script(self._graph, inputs)

    def _graph_so_far(self) -> Graph:
        return self._finished.graph if self._finished else self._recorder.finish()

    def __str__(self) -> str:
        return str(self._graph_so_far())

    def __repr__(self) -> str:
        """Source that defines this fusion again, as `fd`."""
        return definition_source(self._graph_so_far(), self.name)


Definition = TypeVar("Definition", bound=FusionDefinition)


def definition_of(plans: Plans, kind: type[Definition]) -> Definition:
    """A finished definition that runs through `plans`, and so shares them with their owner."""
    definition = kind.__new__(kind)
    definition._adopt(plans)
    return definition


def plans_of(definition: FusionDefinition, device: torch.device | None = None) -> Plans:
    """Those that `execute` runs through, with this `device=`."""
    return definition._plans if device is None else definition._plans_on(device)


def described(subject: object) -> str:
    """What to call something that was passed in place of a definition."""
    if isinstance(getattr(subject, "fusion", None), FusionDefinition):
        return "one of `fuser.nvfuser`, whose `.fusion` would do"
    return type(subject).__name__
