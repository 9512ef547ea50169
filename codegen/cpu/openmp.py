"""Kernels start their threads through GNU's interface to OpenMP. Where the runtime lacks that, a
module defines it for itself."""

_QUERIES = ("omp_get_thread_num", "omp_get_num_threads")
GNU_FUNCTIONS = ("GOMP_parallel", "GOMP_barrier", *_QUERIES)
INTEL_FUNCTIONS = (
    *("__kmpc_fork_call", "__kmpc_push_num_threads", "__kmpc_global_thread_num", "__kmpc_barrier"),
    *_QUERIES,
)
"""All that Intel's runtime has on Windows."""

_PARALLEL = """
@openmp_place = private constant [23 x i8] c";unknown;unknown;0;0;;\\00"
@openmp_site = private global {i32, i32, i32, i32, ptr}
  {i32 0, i32 2, i32 0, i32 22, ptr @openmp_place}
declare i32 @__kmpc_global_thread_num(ptr)
declare void @__kmpc_push_num_threads(ptr, i32, i32)
declare void @__kmpc_fork_call(ptr, i32, ptr, ...)

define internal void @openmp_task(ptr %thread, ptr %bound, ptr %worker, ptr %context) nounwind {
  call void %worker(ptr %context)
  ret void
}

define internal void @GOMP_parallel(ptr %worker, ptr %context, i32 %count, i32 %flags) nounwind {
  %thread = call i32 @__kmpc_global_thread_num(ptr @openmp_site)
  call void @__kmpc_push_num_threads(ptr @openmp_site, i32 %thread, i32 %count)
  call void (ptr, i32, ptr, ...)
    @__kmpc_fork_call(ptr @openmp_site, i32 2, ptr @openmp_task, ptr %worker, ptr %context)
  ret void
}
"""
_BARRIER = """
declare void @__kmpc_barrier(ptr, i32)

define internal void @GOMP_barrier() nounwind {
  %thread = call i32 @__kmpc_global_thread_num(ptr @openmp_site)
  call void @__kmpc_barrier(ptr @openmp_site, i32 %thread)
  ret void
}
"""
_NO_BARRIER = "define internal void @GOMP_barrier() nounwind { ret void }"


def features_of(functions: dict[str, int]) -> set[str]:
    """What a runtime that has these adds to a processor's features."""
    if not functions:
        return set()
    return {"openmp"} if "GOMP_parallel" in functions else {"openmp", "intel-openmp"}


def definitions(features: frozenset[str]) -> dict[str, str]:
    if "intel-openmp" in features:
        return {"GOMP_parallel": _PARALLEL, "GOMP_barrier": _BARRIER}
    return {} if "openmp" in features else {"GOMP_barrier": _NO_BARRIER}
