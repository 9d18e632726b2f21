// CUDA's runtime and driver, and NCCL, on the CPU. A stream is a thread, and a collective a task of
// it that lasts until all ranks have launched theirs, or until its communicator is aborted.
#include <cuda.h>
#include <cuda_runtime.h>
#include <mpi.h>
#include <nccl.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

// Faults, and counts. The tests reach them by name.
extern "C" {
int init_ms, kernel_ms, copies_nothing, scales_nothing, has_old_driver, has_one_card, link_is_down;
int inits, aborts;
}

struct CUstream_st {
  std::mutex mutex;
  std::condition_variable bell;
  std::deque<std::function<void()>> tasks;

  void add(std::function<void()> task) {
    std::lock_guard<std::mutex> guard(mutex);
    tasks.push_back(task);
    bell.notify_one();
  }

  void run() {
    for (;;) {
      std::unique_lock<std::mutex> lock(mutex);
      bell.wait(lock, [&] { return !tasks.empty(); });
      auto task = tasks.front();
      tasks.pop_front();
      lock.unlock();
      task();
    }
  }
};

struct CUevent_st {
  std::atomic<int> pending{0};
};

struct ncclComm {
  MPI_Comm ranks;
  int size;
  std::atomic<int> kernels{0};
  std::atomic_bool is_aborted{false}, is_freed{false};
};

static thread_local int current_device;

using Floats = std::vector<float>;

// MPI works on copies that are never freed, since an aborted request stays open.
static ncclResult_t launch(ncclComm_t comm, cudaStream_t stream, const void* in, size_t count,
                           void* out, MPI_Op op) {
  bool gathers = op == MPI_OP_NULL;
  if (comm->is_freed) abort();
  ++comm->kernels;
  stream->add([=] {
    auto* own = new Floats((const float*)in, (const float*)in + count);
    auto* all = new Floats(gathers ? count * comm->size : count, -1);
    MPI_Request request;
    if (gathers) {
      MPI_Iallgather(own->data(), count, MPI_FLOAT, all->data(), count, MPI_FLOAT, comm->ranks,
                     &request);
    } else {
      MPI_Iallreduce(own->data(), all->data(), count, MPI_FLOAT, op, comm->ranks, &request);
    }
    int is_done = 0;
    for (int ms = 0; (!is_done || ms < kernel_ms || link_is_down) && !comm->is_aborted; ++ms) {
      if (!is_done) MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
      usleep(1000);
    }
    std::memcpy(out, all->data(), all->size() * sizeof(float));
    --comm->kernels;
  });
  return ncclSuccess;
}

static ncclResult_t free_when_idle(ncclComm_t comm) {
  while (comm->kernels) usleep(1000);
  if (comm->is_freed.exchange(true)) abort();
  return ncclSuccess;
}

extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  *version = has_old_driver ? 11080 : CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return has_old_driver ? cudaErrorInsufficientDriver : cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  std::memset(properties->uuid.bytes, has_one_card ? 0 : device, sizeof properties->uuid.bytes);
  return cudaSuccess;
}
const char* cudaGetErrorString(cudaError_t) { return "a CUDA error"; }

cudaError_t cudaMalloc(void** address, size_t bytes) {
  *address = calloc(bytes, 1);
  return cudaSuccess;
}
cudaError_t cudaFree(void* address) {
  free(address);
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (!copies_nothing) stream->add([=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int*, int* greatest) {
  *greatest = 0;
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  std::thread(&CUstream_st::run, *stream = new CUstream_st).detach();
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return stream ? cudaErrorNotSupported : cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  ++event->pending;
  stream->add([=] { --event->pending; });
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  usleep(200);
  return event->pending ? cudaErrorNotReady : cudaSuccess;
}

CUresult cuModuleLoadData(CUmodule* module, const void* text) {
  *module = (CUmodule)text;
  return CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = (CUfunction)std::strstr((const char*)module, name);
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
CUresult cuLaunchKernel(CUfunction, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                        unsigned, unsigned, CUstream stream, void** arguments, void**) {
  float *from = *(float**)arguments[0], *to = *(float**)arguments[1];
  uint64_t count = std::min<uint64_t>(*(uint64_t*)arguments[2], blocks * threads);
  double factor = *(double*)arguments[3];
  if (scales_nothing) return CUDA_SUCCESS;
  stream->add([=] {
    for (uint64_t i = 0; i < count; ++i) to[i] = from[i] * factor;
  });
  return CUDA_SUCCESS;
}

const char* ncclGetErrorString(ncclResult_t) { return "remote process exited"; }
ncclResult_t ncclGetUniqueId(ncclUniqueId*) { return ncclSuccess; }
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId, int) {
  usleep(1000 * init_ms);
  *comm = new ncclComm;
  (*comm)->size = size;
  MPI_Comm_dup(size == 1 ? MPI_COMM_SELF : MPI_COMM_WORLD, &(*comm)->ranks);
  ++inits;
  return ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  if (comm->is_freed) abort();
  *error = link_is_down ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return free_when_idle(comm); }
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  ++aborts;
  comm->is_aborted = true;
  return free_when_idle(comm);
}
ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return launch(comm, stream, in, count, out, op == ncclMax ? MPI_MAX : MPI_SUM);
}
ncclResult_t ncclAllGather(const void* in, void* out, size_t bytes, ncclDataType_t, ncclComm_t comm,
                           cudaStream_t stream) {
  return launch(comm, stream, in, bytes / sizeof(float), out, MPI_OP_NULL);
}

}  // extern "C"
