// Queues GPU tensors in Horovod's core as a framework would, so that the tests need no TensorFlow.
#include <cuda_runtime.h>
#include <unistd.h>

#include <deque>
#include <future>

#include "horovod/common/operations.h"

using namespace horovod::common;

struct Numbers : Tensor {
  explicit Numbers(int64_t count) : count(count) { cudaMalloc(&address, size()); }
  const DataType dtype() const override { return HOROVOD_FLOAT32; }
  const TensorShape shape() const override { return TensorShape(std::vector<int64_t>{count}); }
  const void* data() const override { return address; }
  int64_t size() const override { return count * sizeof(float); }

  int64_t count;
  void* address;
};

struct Collective : OpContext {
  Framework framework() const override { return TENSORFLOW; }
  Status AllocateOutput(TensorShape shape, std::shared_ptr<Tensor>* tensor,
                        std::shared_ptr<ReadyEvent>*) override {
    if (is_out_of_memory) return Status::UnknownError("OOM when allocating the output");
    *tensor = output = std::make_shared<Numbers>(shape.num_elements());
    return Status::OK();
  }
  Status AllocatePersistent(int64_t, std::shared_ptr<PersistentBuffer>*) override {
    return Status::UnknownError("OOM when allocating the fusion buffer");
  }
  Status AllocateZeros(int64_t, DataType, std::shared_ptr<Tensor>*) override { abort(); }

  bool is_out_of_memory;
  std::shared_ptr<Tensor> output;
  std::promise<Status> status;
};

static std::deque<std::shared_ptr<Collective>> collectives;

extern "C" {

int callback_ms;

// Of one number. The kinds are 0 for a sum, 1 for a maximum and 2 for a gather.
int queue(const char* name, int device, int kind, float value, int is_out_of_memory) {
  cudaSetDevice(device);
  auto collective = std::make_shared<Collective>();
  auto input = std::make_shared<Numbers>(1);
  cudaMemcpy(input->address, &value, sizeof value, cudaMemcpyHostToDevice);
  cudaStreamSynchronize(nullptr);
  collective->is_out_of_memory = is_out_of_memory;
  collective->output = input;
  auto finish = [collective](const Status& status) {
    usleep(1000 * callback_ms);
    collective->status.set_value(status);
  };
  Status status = kind == 2 ? EnqueueTensorAllgather(collective, input, {}, name, device, finish)
                            : EnqueueTensorAllreduce(collective, input, input, {}, name, device,
                                                     finish, kind ? ReduceOp::MAX : ReduceOp::SUM);
  if (!status.ok()) finish(status);
  collectives.push_back(collective);
  return collectives.size() - 1;
}

// Waits for it. Returns its error, or else null and the last number of its result.
const char* result(int handle, float* value) {
  static Status status;
  auto& collective = *collectives[handle];
  status = collective.status.get_future().get();
  if (!status.ok()) return status.reason().c_str();
  auto* end = (const char*)collective.output->data() + collective.output->size();
  cudaMemcpy(value, end - sizeof *value, sizeof *value, cudaMemcpyDeviceToHost);
  return nullptr;
}

}  // extern "C"
