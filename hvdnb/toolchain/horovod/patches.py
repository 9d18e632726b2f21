"""The changes that make Horovod 0.28.1 build on current TensorFlow and survive a second init."""

from dataclasses import dataclass
from pathlib import Path

from hvdnb.errors import SetupError


@dataclass(frozen=True)
class Edit:
    """Replaces `anchor`, which occurs once in `file`. In `text`, `@@` stands for the anchor."""

    file: str
    anchor: str
    text: str

    def apply(self, source: Path) -> None:
        path = source / self.file
        content = path.read_text(encoding="utf-8")
        if content.count(self.anchor) != 1:
            raise SetupError(
                f"{self.file} is not as in Horovod 0.28.1. Use the unchanged source release."
            )
        replacement = self.text.replace("@@", self.anchor)
        path.write_text(content.replace(self.anchor, replacement), encoding="utf-8")


# Horovod's XLA kernels include headers that TensorFlow no longer ships.
CURRENT_TENSORFLOW = (
    Edit(
        "horovod/tensorflow/CMakeLists.txt",
        'list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc")',
        "",
    ),
)

REINITIALISATION = (
    # A second init writes defaults for settings that the first one fixed. Those have left the
    # tuner's vector, so the write hits another setting or, with both fixed, unowned memory.
    Edit(
        "horovod/common/parameter_manager.cc",
        "    Eigen::VectorXd v = TunableParameter::BestValue();",
        "    if (fixed_values_.count(variable) != 0) return;\n@@",
    ),
    # An abandoned join() would still count after the next init, and crash its first collective.
    Edit(
        "horovod/common/process_set.cc",
        "  tensor_queue.FinalizeTensorQueue(status);",
        "@@\n  joined = false;\n  joined_size = 0;\n  last_joined_rank = -1;",
    ),
    # Without inputs or state, TensorFlow takes join() for a constant and runs only the first.
    Edit("horovod/tensorflow/mpi_ops.cc", 'REGISTER_OP("HorovodJoin")', "@@.SetIsStateful()"),
)

_COLLECTIVES = [
    *(
        f"Horovod{g}{n}"
        for g in ("", "Grouped")
        for n in ("Allreduce", "Allgather", "Reducescatter")
    ),
    "HorovodBroadcast",
    "HorovodAlltoall",
]
_UNORDERED = f"""
from tensorflow.python.framework import auto_control_deps as _order
_order.SKIPPED_ORDER_INSENSITIVE_STATEFUL_OPS = frozenset(
    [*_order.SKIPPED_ORDER_INSENSITIVE_STATEFUL_OPS, *{_COLLECTIVES}])
"""

# In a graph, TensorFlow runs a collective of constants, such as one rank's zeros, only the first
# time. Stateful ones always run. They are exempt from program order, so that they still overlap.
NO_FOLDING = (
    *(
        Edit("horovod/tensorflow/mpi_ops.cc", f'REGISTER_OP("{name}")', "@@.SetIsStateful()")
        for name in _COLLECTIVES
    ),
    Edit("horovod/tensorflow/mpi_ops.py", "def _load_library(", f"{_UNORDERED}\n\n@@"),
)

_QUEUE = "horovod/common/tensor_queue.cc"
_LOOP = "horovod/common/operations.cc"
_ACTIVITY_SOURCE = Path(__file__).with_name("horovod_activity.h").read_text(encoding="utf-8")
_ACTIVITY_DECLARATIONS = """
#include <atomic>
namespace hvdnb {
void perform(int activity);
void performed();
void ring();
void await_work(const std::atomic_bool& shut_down);
}"""

# Calls horovod_activity.h wherever a tensor enters or leaves a queue, and around each collective.
ACTIVITY = (
    Edit(_QUEUE, '#include "logging.h"', f"@@\n{_ACTIVITY_SOURCE}"),
    Edit(
        _QUEUE,
        "  message_queue_.push(std::move(message));\n  return",
        "  hvdnb::count(1, 0);\n  hvdnb::ring();\n@@",
    ),
    Edit(_QUEUE, "    message_queue_.push(std::move(messages[i]));", "@@ hvdnb::count(1, 0);"),
    Edit(_QUEUE, "[i])); hvdnb::count(1, 0);\n  }", "@@\n  hvdnb::ring();"),
    Edit(_QUEUE, "  tensor_table_.clear();", "  hvdnb::count(0, tensor_table_.size());\n@@"),
    Edit(_QUEUE, "        // Clear the tensor table of this tensor.", "hvdnb::count(0, 1);\n@@"),
    Edit(_QUEUE, "  e.FinishWithCallback(Status::OK());", "  hvdnb::count(0, 1);\n@@"),
    # A joined rank takes part in its peers' collectives: progress, though nothing leaves.
    Edit(_QUEUE, "        entry.output = entry.tensor;", "hvdnb::count(1, 1);\n@@"),
    Edit(_LOOP, '#include "operations.h"', f"@@{_ACTIVITY_DECLARATIONS}"),
    Edit(
        _LOOP,
        "        PerformOperation(response, process_set);",
        "hvdnb::perform(response.response_type());\n@@\nhvdnb::performed();",
    ),
    # The callbacks run the operations that follow, which is computing.
    Edit(_LOOP, "  if (!status.in_progress()) {", "  hvdnb::performed();\n@@"),
    Edit(
        _LOOP,
        "  // This delay determines thread frequency",
        "  hvdnb::await_work(state.shut_down);\n@@",
    ),
    Edit(_LOOP, "    horovod_global.shut_down = true;", "@@\n    hvdnb::ring();"),
)

# Gradients that nothing else reads are summed where they lie, which saves MPI a copy.
GROUPS_IN_PLACE = (
    Edit(
        "horovod/tensorflow/mpi_ops.cc",
        "      auto tensor = context->input(i);\n"
        "      OP_REQUIRES_OK_ASYNC(\n"
        "          context, context->allocate_output(i, tensor.shape(), &outputs[i]),",
        "      OP_REQUIRES_OK_ASYNC(context, context->forward_input_or_allocate_output(\n"
        "          {i}, i, context->input(i).shape(), &outputs[i]),",
    ),
)

# TensorFlow starts a cheap operation at once. An expensive one may wait until its thread has
# computed all else, and these only queue their tensors.
SENT_AT_ONCE = tuple(
    Edit(
        "horovod/tensorflow/mpi_ops.cc",
        f"class Horovod{name}Op : public AsyncOpKernel {{",
        "@@\n  bool IsExpensive() override { return false; }",
    )
    for name in ("GroupedAllreduce", "Reducescatter", "Allgather")
)

# The TensorFlow bindings take longest to compile. Started last, they would leave cores idle.
LONGEST_FILE_FIRST = (
    Edit(
        "horovod/tensorflow/CMakeLists.txt",
        "${SOURCES} ${TF_SOURCES}",
        "${TF_SOURCES} ${SOURCES}",
    ),
)

CPU_EDITS = (
    CURRENT_TENSORFLOW
    + REINITIALISATION
    + NO_FOLDING
    + ACTIVITY
    + GROUPS_IN_PLACE
    + SENT_AT_ONCE
    + LONGEST_FILE_FIRST
)

_TORCH_BUILD = "horovod/torch/CMakeLists.txt"
CURRENT_TORCH = (
    Edit(_TORCH_BUILD, "set(CMAKE_CXX_STANDARD 14)", "set(CMAKE_CXX_STANDARD 20)"),
    # Python 3.12 has no distutils.
    Edit(
        _TORCH_BUILD,
        "from distutils.sysconfig import get_python_inc; print(get_python_inc())",
        "import sysconfig; print(sysconfig.get_path('include'))",
    ),
    # This binding is for CPUs, whichever torch is installed.
    Edit(
        "cmake/Modules/FindPytorch.cmake",
        "if(Pytorch_ROCM)\n",
        "set(Pytorch_CUDA FALSE)\nset(Pytorch_ROCM FALSE)\n@@",
    ),
    Edit(_TORCH_BUILD, "${SOURCES} ${PYTORCH_SOURCES}", "${PYTORCH_SOURCES} ${SOURCES}"),
)

_TORCH_BINDINGS = "horovod/torch/mpi_ops_v2.cc"
# A collective without a name is named after its handle. After a failed cell, the ranks have used
# different numbers of those, so each job counts from 0 instead.
NAMES_BY_JOB = (
    Edit(_TORCH_BINDINGS, "std::string GetOpName(", "std::atomic_int unnamed{0};\n@@"),
    Edit(
        _TORCH_BINDINGS,
        '".noname." + std::to_string(handle)',
        '".noname." + std::to_string(unnamed++)',
    ),
    Edit(
        _TORCH_BINDINGS,
        '  m.def("horovod_torch_reset", &Reset);',
        '@@\n  m.def("hvdnb_restart_names", [] { unnamed = 0; });',
    ),
)

TORCH_EDITS = CURRENT_TORCH + REINITIALISATION + ACTIVITY + NAMES_BY_JOB
