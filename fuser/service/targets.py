"""Chooses a back end. Neither is imported until it is needed."""

import importlib.util
from functools import cache, partial

import torch

from codegen.target import Target, TargetFor
from concretize.errors import ArgumentError, CompileError, InputError
from fuser.settings import settings


@cache
def _need_triton(purpose: str) -> None:
    if not importlib.util.find_spec("triton"):
        raise CompileError(
            f"{purpose} needs Triton, which is not installed. A GPU build of torch for Linux "
            "brings its own. Beside any other, `pip install triton`."
        )


def target_named(name: str) -> Target:
    if str(name) == "cpu":
        from codegen.cpu.target import host_target

        return host_target()
    from codegen.triton import named_target

    try:
        target = named_target(str(name))
    except ValueError as error:
        choices = '"cpu", "cuda:sm_90", "hip:gfx942" or their like'
        raise ArgumentError(f"`target` must be {choices}, but is {name!r}.") from error
    _need_triton(f"the target {name}")
    return target


def runnable_targets() -> list[Target]:
    """Every target that this machine can run kernels on."""
    from codegen.triton import device_target, interpreter_target

    targets = [target_named("cpu")]
    if importlib.util.find_spec("triton"):
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        targets += [device_target(gpu, autotune) for gpu in gpus for autotune in (False, True)]
        targets.append(interpreter_target())
    return targets


def target_for(device: torch.device, autotune: bool = False) -> Target:
    if device.type == "cuda":
        from codegen.triton import device_target

        _need_triton("a GPU")
        return device_target(device, autotune=autotune)
    if device.type != "cpu":
        raise InputError(f"fusions run on cpu and cuda tensors, but these are on device {device}.")
    if settings().target == "triton":
        from codegen.triton import interpreter_target

        _need_triton("FUSER_TARGET=triton")
        return interpreter_target()
    return target_named("cpu")


def targets_on(device: torch.device, autotune: bool = False) -> TargetFor:
    """For the devices of a fusion whose own device this is."""
    targets = cache(partial(target_for, autotune=autotune))
    targets(device)  # raises unless fusions run there
    return targets


def targets_named(name: str) -> TargetFor:
    """This target for every kernel, except that a GPU's does not take those on the CPU."""
    target, is_gpu = target_named(name), str(name) != "cpu"
    return lambda device: target_for(device) if is_gpu and device.type == "cpu" else target
