"""The Triton back end. Triton itself is imported when a kernel is first compiled or loaded.

facts, schedule    which variant a call needs, and how that variant tiles the kernel
module             the variant's Triton source, from `points`, `sweeps` and `writer`
dots               the same for matrix products and attention
compiler           source to binary, with no device
launcher           binary to launch, on a GPU
autotune           the fastest of a few schedules, on request
interpreter        source to launch, on host memory
"""

from codegen.triton.targets import device_target, interpreter_target, named_target

__all__ = ["device_target", "interpreter_target", "named_target"]
