// Compiled into Horovod's tensor_queue.cc. It tells hvdnb what a rank is doing, also from inside a
// compiled graph, and lets Horovod's thread sleep while there is nothing to do.
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace hvdnb {

// An activity is one of these, or the Response::ResponseType of the collective under way.
constexpr int COMPUTING = -2, WAITING = -1;

struct Span {
  long long activity, began, ended;  // Nanoseconds on the monotonic clock.
};

static std::mutex mutex;
static std::condition_variable bell;
static long long entered = 0, left = 0, waited = 0, communicated = 0, since = 0;
static int collective = COMPUTING, sleep_ms = 0;
static Span* spans = nullptr;
static long long span_count = 0, span_room = 0;

// Books the time since the last change. The caller holds the mutex.
static void book() {
  auto clock = std::chrono::steady_clock::now().time_since_epoch();
  long long now = std::chrono::duration_cast<std::chrono::nanoseconds>(clock).count();
  int activity = collective != COMPUTING ? collective : entered != left ? WAITING : COMPUTING;
  if (activity != COMPUTING) {
    (activity == WAITING ? waited : communicated) += now - since;
    Span* last = span_count ? &spans[span_count - 1] : nullptr;
    if (last && last->activity == activity && last->ended == since) {
      last->ended = now;
    } else if (span_count < span_room) {
      spans[span_count++] = {activity, since, now};
    }
  }
  since = now;
}

static void count(long long in, long long out) {
  std::lock_guard<std::mutex> guard(mutex);
  book();
  entered += in;
  left += out;
}

static long long read(const long long& counter) {
  std::lock_guard<std::mutex> guard(mutex);
  book();
  return counter;
}

void perform(int activity) {
  std::lock_guard<std::mutex> guard(mutex);
  book();
  collective = activity;
}

void performed() { perform(COMPUTING); }

void ring() {
  { std::lock_guard<std::mutex> guard(mutex); }
  bell.notify_one();
}

void await_work(const std::atomic_bool& shut_down) {
  std::unique_lock<std::mutex> lock(mutex);
  bell.wait_for(lock, std::chrono::milliseconds(sleep_ms),
                [&] { return entered != left || shut_down; });
}

extern "C" {

// Tensors that have entered and left the queues. While these differ, the rank waits for its peers.
long long horovod_hvdnb_entered() { return read(entered); }
long long horovod_hvdnb_left() { return read(left); }
long long horovod_hvdnb_waited() { return read(waited); }
long long horovod_hvdnb_communicated() { return read(communicated); }

// Horovod's thread polls its peers thousands of times a second, on the cores that compute. After
// this call it sleeps that long, or until this rank queues a tensor.
void horovod_hvdnb_sleep(int milliseconds) {
  std::lock_guard<std::mutex> guard(mutex);
  sleep_ms = milliseconds;
}

// Records into `buffer` from now on. Returns how many spans the previous buffer holds.
long long horovod_hvdnb_record(Span* buffer, long long room) {
  std::lock_guard<std::mutex> guard(mutex);
  book();
  long long recorded = span_count;
  spans = buffer, span_room = room, span_count = 0;
  return recorded;
}

}  // extern "C"
}  // namespace hvdnb
