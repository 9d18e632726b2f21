// Compiled into Horovod's cuda_operations.cc, in place of its one file that needs nvcc. Copies are
// CUDA's own. The driver compiles the scaling kernels from SCALE_PTX, so they fit any card.
#include <cuda.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <stdexcept>

namespace horovod {
namespace common {
namespace {

constexpr unsigned THREADS_IN_BLOCK = 256;

// Not linked, so that Horovod also loads on a host without a driver.
void* driver_function(const char* name) {
  static void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = driver ? dlsym(driver, name) : nullptr;
  if (!function) throw std::logic_error(std::string("NVIDIA's driver has no ") + name);
  return function;
}

template <typename Function, typename... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static auto function = reinterpret_cast<Function*>(driver_function(name));
  CUresult result = function(arguments...);
  if (result != CUDA_SUCCESS) {
    throw std::logic_error(std::string(name) + " failed with CUDA error " + std::to_string(result));
  }
}

#define CALL_DRIVER(name, ...) call_driver<decltype(name)>(#name, __VA_ARGS__)

void require(const char* name, cudaError_t result) {
  if (result != cudaSuccess) {
    throw std::logic_error(std::string(name) + " failed: " + cudaGetErrorString(result));
  }
}

CUfunction scale_kernel(DataType dtype) {
  static std::mutex mutex;
  static std::map<int, CUmodule> modules;
  int device;
  require("cudaGetDevice", cudaGetDevice(&device));
  std::lock_guard<std::mutex> guard(mutex);
  CUmodule& module = modules[device];
  if (!module) CALL_DRIVER(cuModuleLoadData, &module, SCALE_PTX);
  CUfunction kernel;
  CALL_DRIVER(cuModuleGetFunction, &kernel, module, ("scale_" + DataType_Name(dtype)).c_str());
  return kernel;
}

}  // namespace

void ScaleBufferCudaImpl(const void* source, void* target, const int64_t elements, double factor,
                         DataType dtype, cudaStream_t stream) {
  if (elements == 0) return;
  uint64_t count = elements;
  void* arguments[] = {&source, &target, &count, &factor};
  unsigned blocks = (count + THREADS_IN_BLOCK - 1) / THREADS_IN_BLOCK;
  CALL_DRIVER(cuLaunchKernel, scale_kernel(dtype), blocks, 1u, 1u, THREADS_IN_BLOCK, 1u, 1u, 0u,
              stream, arguments, nullptr);
}

void BatchedD2DMemcpyCudaImpl(BatchedD2DParams& copies, int count, cudaStream_t stream) {
  for (int i = 0; i < count; ++i) {
    if (copies.sizes[i] == 0) continue;
    require("cudaMemcpyAsync", cudaMemcpyAsync(copies.out[i], copies.in[i], copies.sizes[i],
                                               cudaMemcpyDeviceToDevice, stream));
  }
}

void BatchedScaledD2DMemcpyCudaImpl(BatchedD2DParams& copies, int count, double factor,
                                    DataType dtype, cudaStream_t stream) {
  if (factor == 1.0) return BatchedD2DMemcpyCudaImpl(copies, count, stream);
  for (int i = 0; i < count; ++i) {
    int64_t elements = copies.sizes[i] / DataType_Size(dtype);
    ScaleBufferCudaImpl(copies.in[i], copies.out[i], elements, factor, dtype, stream);
  }
}

}  // namespace common
}  // namespace horovod
