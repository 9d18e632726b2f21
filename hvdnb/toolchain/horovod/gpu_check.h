// Compiled into the end of Horovod's operations.cc, for the check at a start. It brings its own
// tensors, since cells may configure TensorFlow only as long as that has run nothing.
#include <cstring>
#include <future>

namespace hvdnb {
namespace {

using namespace horovod::common;

void require(cudaError_t result) {
  if (result != cudaSuccess) throw std::logic_error(cudaGetErrorString(result));
}

class GpuMemory : public Tensor, public PersistentBuffer {
public:
  explicit GpuMemory(int64_t bytes) : bytes_(bytes) { require(cudaMalloc(&address, bytes)); }
  ~GpuMemory() override { cudaFree(address); }
  const DataType dtype() const override { return HOROVOD_FLOAT32; }
  const TensorShape shape() const override {
    return TensorShape(std::vector<int64_t>{bytes_ / static_cast<int64_t>(sizeof(float))});
  }
  const void* data() const override { return address; }
  int64_t size() const override { return bytes_; }
  const void* AccessData(std::shared_ptr<OpContext>) const override { return address; }

  void* address = nullptr;

private:
  int64_t bytes_;
};

// It passes for TensorFlow's, so that the fusion buffer is there before any model takes memory.
class CheckContext : public OpContext {
public:
  explicit CheckContext(int device) : device_(device) {}
  Framework framework() const override { return TENSORFLOW; }
  Status AllocatePersistent(int64_t size, std::shared_ptr<PersistentBuffer>* buffer) override {
    try {
      require(cudaSetDevice(device_));
      *buffer = std::make_shared<GpuMemory>(size);
      return Status::OK();
    } catch (const std::exception& error) {
      return Status::UnknownError(error.what());
    }
  }
  Status AllocateOutput(TensorShape, std::shared_ptr<Tensor>*,
                        std::shared_ptr<ReadyEvent>*) override {
    return Status::UnknownError("There is no memory for an output.");
  }
  Status AllocateZeros(int64_t, DataType, std::shared_ptr<Tensor>*) override {
    return Status::UnknownError("There is no memory for zeros.");
  }

private:
  int device_;
};

// The text of what `work` throws, or else null.
const char* complaint_of(const std::function<void()>& work) {
  static thread_local std::string complaint;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    complaint = error.what();
    return complaint.c_str();
  }
}

void sum_rows(int device, float* values, int rows, int columns, double factor) {
  const int64_t bytes = columns * sizeof(float);
  std::vector<std::shared_ptr<Tensor>> tensors;
  std::vector<std::string> names;
  std::vector<StatusCallback> callbacks;
  std::vector<std::future<Status>> results;
  require(cudaSetDevice(device));
  for (int row = 0; row < rows; ++row) {
    auto tensor = std::make_shared<GpuMemory>(bytes);
    require(cudaMemcpy(tensor->address, values + row * columns, bytes, cudaMemcpyHostToDevice));
    auto result = std::make_shared<std::promise<Status>>();
    tensors.push_back(tensor);
    names.push_back("hvdnb_check_" + std::to_string(row));
    callbacks.push_back([result](const Status& status) { result->set_value(status); });
    results.push_back(result->get_future());
  }
  // A copy from pageable memory may return before it has reached the GPU.
  require(cudaStreamSynchronize(nullptr));
  std::vector<std::shared_ptr<OpContext>> contexts(rows, std::make_shared<CheckContext>(device));
  std::vector<ReadyEventList> ready(rows);
  Status status = EnqueueTensorAllreduces(contexts, tensors, tensors, ready, names, device,
                                          callbacks, ReduceOp::SUM, 1.0, factor);
  for (int row = 0; row < rows && status.ok(); ++row) status = results[row].get();
  if (!status.ok()) throw std::logic_error(status.reason());
  for (int row = 0; row < rows; ++row) {
    require(cudaMemcpy(values + row * columns, tensors[row]->data(), bytes, cudaMemcpyDeviceToHost));
  }
}

}  // namespace

extern "C" {

// Fills in 16 bytes of UUID, and the CUDA versions of the driver and of the library.
const char* horovod_hvdnb_open_gpu(int device, char* uuid, int* versions) {
  return complaint_of([&] {
    cudaDriverGetVersion(&versions[0]);
    cudaRuntimeGetVersion(&versions[1]);
    require(cudaSetDevice(device));
    cudaDeviceProp properties;
    require(cudaGetDeviceProperties(&properties, device));
    std::memcpy(uuid, properties.uuid.bytes, sizeof properties.uuid.bytes);
  });
}

// One grouped allreduce, with each row as a GPU tensor. The scaled sums replace the values.
const char* horovod_hvdnb_sum_rows(int device, float* values, int rows, int columns,
                                   double factor) {
  return complaint_of([&] { sum_rows(device, values, rows, columns, factor); });
}

}  // extern "C"
}  // namespace hvdnb
