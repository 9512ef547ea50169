"""What of torch the service hands to each plan that it links."""

from codegen.host.runtime import Runtime
from fuser.torch_private import host, modes


def torch_runtime() -> Runtime:
    return Runtime(
        allocator=host.allocator,
        reinterpret=host.reinterpret,
        is_unshared=host.is_unshared,
        matcher=host.matcher,
        find_op=host.find_fast_op,
        library_mode=host.library_mode,
        dispatch_modes=modes.dispatch_modes,
        function_modes=modes.function_modes,
        profiling=(host.profiler, host.PROFILER_FLAG),
        profiled=host.profiled,
        enter_device=host.enter_device,
        leave_device=host.leave_device,
        current_stream=host.stream_reader(),
    )
