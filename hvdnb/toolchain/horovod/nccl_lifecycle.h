// Compiled into the end of Horovod's operations.cc. It keeps NCCL's communicators from one init to
// the next, and aborts them on all ranks together once one rank has missed a collective.
#include <map>
#include <thread>

namespace hvdnb {

using horovod::common::horovod_global;

// How long a shutdown waits for collectives that every rank has launched.
constexpr std::chrono::seconds LAST_WAIT{3};

static std::mutex failure_mutex;
// Why this rank's communicators cannot be used. Empty while they can.
static std::string failure;
static std::atomic<long long> in_flight{0};
static std::atomic_bool keeps_communicators{false};
static bool can_agree = false;

void launched() { ++in_flight; }
void landed() { --in_flight; }
void left_loop_together() { can_agree = true; }

// The peers' kernels would wait for ever, or pair up with this rank's next collective. A shutdown
// reaches all ranks, and `settle_nccl` then frees them.
void fail(const std::string& reason) {
  {
    std::lock_guard<std::mutex> guard(failure_mutex);
    if (failure.empty()) failure = reason;
  }
  horovod_global.shut_down = true;
  ring();
}

static bool has_failed() {
  std::lock_guard<std::mutex> guard(failure_mutex);
  return !failure.empty();
}

void require_no_failure() {
  std::lock_guard<std::mutex> guard(failure_mutex);
  if (!failure.empty()) throw std::logic_error(failure);
}

// The lock keeps `check` away from a communicator that is being aborted.
void watch(const std::function<void()>& check) {
  try {
    std::lock_guard<std::mutex> guard(failure_mutex);
    if (check && failure.empty()) check();
  } catch (const std::exception& error) {
    fail(error.what());
  }
}

struct Trouble {
  bool has_failed, is_in_flight;
};

static Trouble on_any_rank() {
  // In this order, since only a collective in flight can still fail.
  bool is_in_flight = in_flight > 0;
  std::vector<long long> flags{is_in_flight, has_failed()};
  if (can_agree) horovod_global.global_controller->CrossRankBitwiseOr(flags, flags.size());
  return {flags[1] != 0, flags[0] != 0};
}

static void await_landing(std::chrono::steady_clock::time_point deadline) {
  while (in_flight > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

static void abort_communicators(const std::vector<horovod::common::NCCLContext*>& contexts) {
  fail("hvdnb broke off a collective, since another rank has failed or did not finish its part.");
  // An aborted kernel sends garbage, so every rank has to distrust its results before the first.
  if (can_agree) horovod_global.global_controller->Barrier(horovod::common::Communicator::GLOBAL);
  // Side by side, since one communicator's kernel may wait in the stream behind another's.
  std::vector<std::thread> aborts;
  for (auto* context : contexts) {
    for (auto& of_stream : context->nccl_comms) {
      for (auto& entry : of_stream) {
        if (entry.second) aborts.emplace_back(ncclCommAbort, entry.second);
      }
    }
  }
  for (auto& each : aborts) each.join();
  await_landing(std::chrono::steady_clock::time_point::max());
  for (auto* context : contexts) context->nccl_comms.clear();
  horovod_global.current_nccl_stream = 0;
  std::lock_guard<std::mutex> guard(failure_mutex);
  failure.clear();
}

// At a shutdown. Afterwards every launched collective has run its callback.
void settle_nccl() {
  using namespace horovod::common;
  std::vector<NCCLContext*> contexts{&nccl_context, &local_nccl_context, &cross_nccl_context};
  Trouble trouble = on_any_rank();
  if (trouble.is_in_flight && !trouble.has_failed) {
    await_landing(std::chrono::steady_clock::now() + LAST_WAIT);
    trouble = on_any_rank();
  }
  if (trouble.has_failed || trouble.is_in_flight || !can_agree) {
    abort_communicators(contexts);
  } else if (!keeps_communicators) {
    for (auto* context : contexts) context->ShutDown();
  }
  can_agree = false;
}

extern "C" {

// Only for a caller whose process sets mean the same ranks after every init.
void horovod_hvdnb_keep_communicators() { keeps_communicators = true; }

// While Horovod is down. Each group of ranks that it runs on has communicators of its own.
void horovod_hvdnb_use_communicators(int group) {
  using namespace horovod::common;
  struct Kept {
    decltype(nccl_context.nccl_comms) all, local, cross;
    int stream = 0;
  };
  static std::map<int, Kept> kept;
  static int current = 0;
  for (Kept* each : {&kept[current], &kept[group]}) {
    std::swap(each->all, nccl_context.nccl_comms);
    std::swap(each->local, local_nccl_context.nccl_comms);
    std::swap(each->cross, cross_nccl_context.nccl_comms);
    std::swap(each->stream, horovod_global.current_nccl_stream);
  }
  current = group;
}

// Collectives that have been handed to the GPU, and have not ended.
long long horovod_hvdnb_in_flight() { return in_flight; }

}  // extern "C"
}  // namespace hvdnb
