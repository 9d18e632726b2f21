"""The further changes for the variant of Horovod that reduces on GPUs."""

from pathlib import Path

from hvdnb.toolchain.horovod.patches import CPU_EDITS, Edit
from hvdnb.toolchain.horovod.scale_kernels import scale_ptx

_LOOP = "horovod/common/operations.cc"
_GPU = "horovod/common/ops/gpu_operations.cc"
_NCCL = "horovod/common/ops/nccl_operations.cc"
_BINDINGS = "horovod/tensorflow/mpi_ops.cc"


def _source(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


# TensorFlow no longer exports this function, but still hands out the stream's handle.
CURRENT_TENSORFLOW = (
    Edit(
        _BINDINGS,
        "// Forward declaration of AsGpuStreamValue",
        '#include "xla/stream_executor/stream.h"\n'
        "namespace stream_executor::gpu {\n"
        "static GpuStreamHandle AsGpuStreamValue(Stream* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n"
        "}\n"
        "}\n@@",
    ),
)

# NVIDIA's CUDA 12 wheels hold headers and libraries, but no compiler.
WITHOUT_NVCC = (
    Edit(
        "CMakeLists.txt",
        "    find_package(CUDAToolkit REQUIRED)\n"
        "    include_directories(SYSTEM ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})",
        "    include_directories(SYSTEM ${CUDA_HEADER_FOLDERS})\n"
        # Ahead of TensorFlow, which exports the same names for its own version of CUDA.
        "    list(APPEND LINKER_LIBS ${CUDA_RUNTIME} ${CMAKE_DL_LIBS})",
    ),
    Edit(
        "CMakeLists.txt",
        "    add_subdirectory(horovod/common/ops/cuda)",
        "add_library(horovod_cuda_kernels INTERFACE)\n"
        "add_library(compatible_horovod_cuda_kernels INTERFACE)",
    ),
    Edit(
        "horovod/common/ops/cuda_operations.cc",
        "#include <thread>",
        f'@@\nstatic const char SCALE_PTX[] = R"ptx({scale_ptx()})ptx";\n{_source("gpu_copies.h")}',
    ),
)

_DECLARATIONS = """
#include <functional>
#include <string>
namespace hvdnb {
void launched();
void landed();
void left_loop_together();
void fail(const std::string& reason);
void require_no_failure();
void watch(const std::function<void()>& check);
void settle_nccl();
}"""

# Calls nccl_lifecycle.h wherever a collective is launched, ends or fails.
LIFECYCLE = (
    Edit(_LOOP, '#include "operations.h"', f"@@{_DECLARATIONS}"),
    Edit(_GPU, '#include "gpu_operations.h"', f"@@{_DECLARATIONS}"),
    Edit(_NCCL, '#include "nccl_operations.h"', f"@@{_DECLARATIONS}"),
    Edit(
        _LOOP,
        "} // namespace common\n} // namespace horovod",
        f"@@\n{_source('nccl_lifecycle.h')}\n{_source('gpu_check.h')}",
    ),
    Edit(_LOOP, "    while (RunLoopOnce(state))\n      ;", "@@\n    hvdnb::left_loop_together();"),
    Edit(
        _LOOP,
        "  nccl_context.ShutDown();\n  local_nccl_context.ShutDown();\n"
        "  cross_nccl_context.ShutDown();",
        "  hvdnb::settle_nccl();",
    ),
    # The two places where one rank can miss a collective that all have agreed on.
    Edit(
        _LOOP,
        '            << "InitializeBuffer Failed";',
        "@@\nif (first_entry.device != CPU_DEVICE_ID) hvdnb::fail(status.reason());",
    ),
    Edit(
        _LOOP,
        "  if (!status.in_progress()) {",
        "@@\nif (!status.ok() && response.response_type() != Response::ERROR &&\n"
        "    !entries.empty() && entries[0].device != CPU_DEVICE_ID) hvdnb::fail(status.reason());",
    ),
    Edit(_NCCL, "  nccl_comm_ = &nccl_comm;", "  hvdnb::require_no_failure();\n@@"),
    # This abort would leave a freed communicator on the list.
    Edit(_NCCL, "    ncclCommAbort(nccl_comm);\n    throw", "    throw"),
    # Only the elastic way of waiting looks for errors meanwhile, and survives one.
    Edit(_GPU, "  bool elastic = global_state_->elastic_enabled;", "  bool elastic = true;"),
    Edit(_GPU, "  gpu_context_->finalizer_thread_pool.execute(", "  hvdnb::launched();\n@@"),
    Edit(
        _GPU,
        f"WaitForEventsElastic(evt_queue, entries, timeline,\n{' ' * 48}error_check_callback);",
        "WaitForEventsElastic(evt_queue, entries, timeline,\n"
        "    [&] { hvdnb::watch(error_check_callback); });\nhvdnb::require_no_failure();",
    ),
    Edit(_GPU, "              gpu_evt_err_msg = e.what();", "@@\nhvdnb::fail(gpu_evt_err_msg);"),
    Edit(_GPU, "          gpu_context->ReleaseEvent(event);\n        }", "@@\nhvdnb::landed();"),
)

# Horovod has join() for GPUs alone, since TensorFlow would otherwise put it on the CPU.
JOIN_ON_CPUS = (
    Edit(
        _BINDINGS,
        '#else\nREGISTER_KERNEL_BUILDER(Name("HorovodJoin")',
        '#endif\n#if 1\nREGISTER_KERNEL_BUILDER(Name("HorovodJoin")',
    ),
    Edit(
        "horovod/tensorflow/mpi_ops.py",
        "    return MPI_LIB.horovod_join()",
        '    with tf.device("GPU:0" if tf.config.get_visible_devices("GPU") else "CPU:0"):\n    @@',
    ),
)

NCCL_EDITS = CPU_EDITS + CURRENT_TENSORFLOW + WITHOUT_NVCC + LIFECYCLE + JOIN_ON_CPUS
