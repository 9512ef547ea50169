"""nvFuser's `FusionDefinition`."""

import inspect
import numbers
from collections.abc import Sequence
from types import TracebackType
from typing import Any, NoReturn, Self

import torch

from concretize.errors import InputError, UnknownOpError, located
from concretize.graph.ir import CPU, Device
from fuser.builder.values import GraphValue, Tensor
from fuser.definition import fusion
from fuser.nvfuser import tolerance
from fuser.nvfuser.descriptors import compute_tensor_descriptor
from fuser.nvfuser.ops import Ops
from fuser.nvfuser.transcript import Transcript, written
from fuser.nvfuser.values import Extent, Operand, TensorView, Val
from fuser.reference.memory import unrepeated

DeviceName = torch.device | int | str | None


def _are_strides(second: object) -> bool:
    """Whether the second argument of `define_tensor` is strides, as against contiguity."""
    return isinstance(second, Sequence) and any(type(item) is int for item in second)


def _example(given: object) -> str:
    """Source for an input like this one."""
    if not isinstance(given, torch.Tensor):
        return written(given)
    reach = sum((n - 1) * step for n, step in zip(given.shape, given.stride()))
    options = f'dtype={given.dtype}, device="{given.device}"'
    if not (given.is_floating_point() or given.is_complex()) and given.numel():
        values = unrepeated(given)  # which may be indices
        options += f", low={int(values.min())}, high={int(values.max()) + 1}"
    memory = f"torch.testing.make_tensor({reach + 1 if given.numel() else 0}, {options})"
    return f"{memory}.as_strided({list(given.shape)}, {list(given.stride())})"


class FusionDefinition:
    """Record ops in a `with` block. `fusion` is the `fuser.FusionDefinition` that this fills."""

    def __init__(self) -> None:
        self.fusion = fusion.FusionDefinition()
        self._transcript = Transcript()
        self.ops = Ops(self.fusion.ops, self._transcript)
        self._recorder = self.ops.recorder
        self._outputs: list[GraphValue] = []
        self._stored_in: dict[int, Tensor] = {}
        """For each node that is written into an input, that input."""
        self._cpu_inputs: dict[int, Tensor] = {}
        """By the node of its copy on the fusion's device."""
        self._takes_complex = self._has_writes = self._has_device = False
        self._saved_script: str | None = None

    def __enter__(self) -> Self:
        self.fusion.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if kind is None:
                self._add_outputs()
        except BaseException as failure:
            self.fusion.__exit__(type(failure), failure, None)
            raise
        self.fusion.__exit__(kind, error, traceback)

    def _add_outputs(self) -> None:
        """A value that is both written and returned is returned as that input, whichever of the
        two the script asks for first."""
        for table, renormed in self.ops.renormed.values():
            self._write(renormed, table)
        for value in self._outputs:
            self.fusion.add_output((self._cpu_inputs | self._stored_in).get(value.position, value))

    @property
    def sched(self) -> NoReturn:
        message = "fuser chooses every schedule itself, so there is no `fd.sched`."
        raise UnknownOpError(located(message, self._recorder.line()))

    # Inputs and outputs

    def define_tensor(self, *args: Any, **kwargs: Any) -> TensorView:
        """Takes `(shape, contiguity, dtype, is_cpu, stride_order)`, or else
        `(sizes, strides, dtype, static_sizes, is_cpu)`."""
        by_strides = "sizes" in kwargs or "strides" in kwargs or any(map(_are_strides, args[1:2]))
        define: Any = self._like if by_strides else self._declared
        try:
            inspect.signature(define).bind(*args, **kwargs)
        except TypeError as error:
            raise self._recorder.refuse(f"define_tensor: {error}") from None
        defined: TensorView = define(*args, **kwargs)
        return defined

    def _like(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype = torch.float32,
        static_sizes: bool = False,
        is_cpu: bool = False,
    ) -> TensorView:
        if len(sizes) != len(strides):
            raise self._recorder.refuse("`sizes` and `strides` must have the same length")
        contiguity, order = compute_tensor_descriptor(sizes, strides)
        shape = [size if static_sizes or size == 1 else -1 for size in sizes]
        return self._declared(shape, contiguity, dtype, is_cpu, order)

    def _declared(
        self,
        shape: Sequence[int],
        contiguity: bool | Sequence[bool | None] = False,
        dtype: torch.dtype = torch.float32,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
    ) -> TensorView:
        sizes = self._recorder.listed(shape, "shape")
        if isinstance(contiguity, torch.dtype):
            raise self._recorder.refuse("define_tensor: `contiguity` comes second. Write `dtype=`")
        is_cpu_scalar = is_cpu and not sizes
        with self._recorder.on(CPU if is_cpu_scalar else None):
            held = given = self.fusion.define_tensor(sizes, dtype=self.ops.checked_type(dtype))
        if is_cpu_scalar:
            held = self._moved(given, None)
            self._cpu_inputs[held.position] = given
        self._has_device |= not is_cpu_scalar
        named: dict[str, object] = {
            "shape": sizes,
            "contiguity": contiguity,
            "dtype": dtype,
            "is_cpu": is_cpu,
        }
        if stride_order and list(stride_order) != sorted(stride_order, reverse=True):
            named["stride_order"] = stride_order
        view = self.ops.as_value(held)
        self._transcript.add([view], "define_tensor", (), named)
        return view

    def _moved(self, x: Tensor, device: Device) -> Tensor:
        with self._recorder.on(device):
            return self._recorder.tensor("transfer", [x], False)

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        """As in nvFuser, an axis of size 1 is declared as such."""
        if not isinstance(tensor, torch.Tensor):
            kind = type(tensor).__name__
            raise self._recorder.refuse(f"`tensor` must be a torch.Tensor, not {kind}")
        is_cpu = tensor.is_cpu and not tensor.ndim
        return self._like(tensor.shape, tensor.stride(), tensor.dtype, static_sizes, is_cpu)

    def define_scalar(
        self, value: Operand | torch.dtype | None = None, dtype: torch.dtype | None = None
    ) -> Val:
        """An input, or with `value` a constant."""
        self._recorder.check_open()
        if isinstance(value, torch.dtype):
            value, dtype = None, value
        if value is None:
            scalar = self._scalar_input(self.ops.checked_type(dtype or torch.float64))
        elif not isinstance(value, numbers.Number):
            raise self._recorder.refuse(f"`value` must be a number, not {type(value).__name__}")
        else:
            dtype = self.ops.checked_type(dtype or self.ops.val(value).type)
            scalar = Val(self.ops, self.ops.converted(value, dtype), dtype)
            if self.ops.val(scalar.held).type is dtype:
                return scalar  # it is written where it is used
        given = None if value is None else scalar.held
        self._transcript.add([scalar], "define_scalar", [given], {"dtype": scalar.type})
        return scalar

    def _scalar_input(self, dtype: torch.dtype) -> Val:
        if not dtype.is_complex:
            return Val(self.ops, self.fusion.define_scalar(dtype=dtype), dtype)
        self._takes_complex, core = True, self.fusion.ops
        parts = [core.full([], self.fusion.define_scalar(), dtype.to_real()) for _ in range(2)]
        return Val(self.ops, core.complex(*parts), dtype)

    def define_vector(
        self, size: int | Sequence[Extent], dtype: torch.dtype = torch.int64
    ) -> list[Val]:
        """So many int inputs, which a call may pass as one list. Older scripts give a shape."""
        if isinstance(size, int):
            return [self.define_scalar(None, dtype) for _ in range(size)]
        return [self.ops.val(extent) for extent in self._recorder.listed(size, "size")]

    def add_output(
        self,
        output: Val,
        alias_input: TensorView | None = None,
        *,
        stride_order: Sequence[int] | None = None,
    ) -> None:
        """Returns `output` from each call, or with `alias_input`, writes it there instead."""
        self._recorder.check_open()
        if not isinstance(output, Val):
            kind = type(output).__name__
            raise self._recorder.refuse(f"an output must be a value of this fusion, not {kind}")
        if stride_order is not None and isinstance(output, TensorView):
            output = self.ops.stride_order(output, stride_order)
        if alias_input is not None:
            target = self.ops.tensor(alias_input, "`alias_input`")
            self._write(self.ops.tensor(output, "an output with `alias_input`"), target)
        elif isinstance(output, TensorView):
            self._outputs.append(self.ops.tensor(output, "an output"))
        else:
            self._outputs.append(self._recorder.value(self.ops.number(output)))
        named = {} if alias_input is None else {"alias_input": alias_input}
        self._transcript.add((), "add_output", [output], named)

    def _write(self, value: Tensor, target: Tensor) -> None:
        given = self._cpu_inputs.get(target.position, target)
        self.fusion.add_output(value if given is target else self._moved(value, CPU), given)
        self._has_writes = True
        if value.node.op != "input":
            self._stored_in[value.position] = given

    # Calls

    def _flat(self, inputs: Sequence[object]) -> Sequence[object]:
        if not self._takes_complex or not isinstance(inputs, list | tuple):
            return inputs
        return [(x.real, x.imag) if isinstance(x, complex) else x for x in inputs]

    def _device(self, device: DeviceName) -> torch.device | str | None:
        """Where no tensor decides it, nvFuser runs on a GPU."""
        if device is None:
            return None if self._has_device or not torch.cuda.is_available() else "cuda"
        return torch.device("cuda", device) if isinstance(device, int) else device

    def execute(
        self,
        inputs: Sequence[object],
        *,
        device: DeviceName = None,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] | None = (),
        _disable_options: Sequence[str] | None = (),
    ) -> list[Any]:
        """The last two arguments tune nvFuser's compiler, and change nothing here."""
        if save_repro_inputs:
            self._saved_script = self.repro_script_for(inputs)
        if not self._has_writes:
            return self.fusion.execute(self._flat(inputs), device=self._device(device))
        with torch.no_grad():  # nvFuser writes an input even if it requires grad
            return self.fusion.execute(self._flat(inputs), device=self._device(device))

    def validate(
        self,
        inputs: Sequence[object],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: DeviceName = None,
        **options: Any,
    ) -> list[Any]:
        """`execute`, which raises unless its outputs are those given, or by default eager's."""
        if reference_outputs is None:
            with torch.no_grad():
                self.fusion.validate(self._flat(inputs))
            return self.execute(inputs, device=device, **options)
        if not isinstance(reference_outputs, list | tuple):
            kind = type(reference_outputs).__name__
            raise InputError(f"`reference_outputs` must be a list or a tuple, but is {kind}.")
        outputs = self.execute(inputs, device=device, **options)
        with torch.no_grad():
            sums = tolerance.longest_sums(fusion.plans_of(self.fusion), self._flat(inputs))
        sources = [value.node.source for value in self._outputs]
        tolerance.compare(outputs, reference_outputs, sums, sources)
        return outputs

    # Source

    def __repr__(self) -> str:
        """A function `nvfuser_fusion(fd)` that defines this fusion again."""
        return str(self._transcript)

    def repro_script_for(self, inputs: Sequence[object] | None = None) -> str:
        """A standalone script that defines this fusion, and runs it on inputs like these."""
        lines = ["import torch", "", "from fuser.nvfuser import DataType, FusionDefinition", ""]
        lines += [repr(self), "with FusionDefinition() as fd:", "    nvfuser_fusion(fd)", ""]
        if inputs is not None:
            lines += ["inputs = [", *(f"    {_example(x)}," for x in inputs), "]"]
            lines += ["outputs = fd.execute(inputs)", ""]
        return "\n".join(lines)

    def last_repro_script(self) -> str:
        if self._saved_script is None:
            raise self._recorder.refuse("no call has passed `save_repro_inputs=True`")
        return self._saved_script
