#include "backends/cuda/nccl/watchdog.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace rabbet::detail::cuda::nccl {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds poll_interval{50};
constexpr std::chrono::seconds patience{2};  ///< With a call of NCCL's that should be short.

OwnedInContext<void*> pinned_progress(CUcontext context) {
  const ContextScope scope(context);
  void* memory = nullptr;
  RABBET_CU(cuMemHostAlloc, &memory, sizeof(Progress), CU_MEMHOSTALLOC_DEVICEMAP);
  return {new (memory) Progress, {context, RABBET_SYMBOL(driver, cuMemFreeHost)}};
}

}  // namespace

class Watchdog::Watch {
 public:
  Watch(CUcontext context, Clock::duration timeout)
      : context_(context), timeout_(timeout), progress_(pinned_progress(context)) {}

  std::promise<void> connected;
  std::promise<void> closed;

  CUcontext context() const { return context_; }
  Progress& progress() const { return *static_cast<Progress*>(progress_.get()); }

  /// The thread's work.
  void run(int rank, int size, const UniqueId& id) {
    const ContextScope scope(context_);
    try {
      RABBET_NCCL(ncclCommInitRank, &comm_, size, id, rank);
    } catch (...) {
      return connected.set_exception(std::current_exception());
    }
    connected.set_value();
    watch();
    if (fault() == Fault::none) {
      RABBET_SYMBOL(library, ncclCommDestroy)(comm_);
      return;
    }
    // No new call starts now. One that is under way either ends soon, or waits for a rank until it is aborted.
    if (calls_mutex_.try_lock_for(patience)) calls_mutex_.unlock();
    // It frees nothing while a CUDA graph holds the communicator, so replays that are queued can still run out.
    RABBET_SYMBOL(library, ncclCommAbort)(comm_);
  }

  void use(const std::function<void(Comm)>& calls) {
    const std::scoped_lock lock(calls_mutex_);
    if (fault() != Fault::none) fail("the communicator failed earlier, so make a new one. ", text_of(fault()));
    ++calls_;
    try {
      calls(comm_);
    } catch (const Error& error) {
      set_fault(Fault::rank_lost);
      fail(text_of(fault()), " (", error.what(), ')');
    }
    ++calls_;
  }

 private:
  Fault fault() const { return static_cast<Fault>(std::atomic_ref(progress().fault).load()); }

  void set_fault(Fault fault) const {
    int none = 0;
    std::atomic_ref(progress().fault).compare_exchange_strong(none, static_cast<int>(fault));
  }

  /// Until there is a fault, or the communicator is closed.
  void watch() {
    const std::future<void> closing = closed.get_future();
    std::pair<int, unsigned> seen;
    Clock::time_point seen_since = Clock::now();
    while (fault() == Fault::none && closing.wait_for(poll_interval) == std::future_status::timeout) {
      Result status = Result::success;
      RABBET_SYMBOL(library, ncclCommGetAsyncError)(comm_, &status);
      if (status != Result::success && status != Result::in_progress) set_fault(Fault::rank_lost);
      // The host's calls count only while the GPU is idle: it may go on queueing work behind a kernel that is stuck.
      const int ticks = std::atomic_ref(progress().ticks).load();
      const std::pair now(ticks, ticks % 2 != 0 ? 1 : calls_.load());
      if (std::exchange(seen, now) != now || now.second % 2 == 0) seen_since = Clock::now();
      if (Clock::now() - seen_since > timeout_) set_fault(Fault::rank_late);
    }
  }

  CUcontext context_;
  Clock::duration timeout_;
  OwnedInContext<void*> progress_;
  Comm comm_ = nullptr;
  std::timed_mutex calls_mutex_;
  std::atomic<unsigned> calls_ = 0;  ///< Odd during one. NCCL waits there for a rank that it is yet to connect to.
};

Watchdog::Watchdog(const Meeting& meeting, const UniqueId& id, CUcontext context)
    : watch_(std::make_shared<Watch>(context, meeting.timeout)) {
  std::future<void> connected = watch_->connected.get_future();
  std::promise<void> ended;
  ended_ = ended.get_future();
  std::thread([watch = watch_, rank = meeting.rank, size = meeting.size, id, ended = std::move(ended)]() mutable {
    watch->run(rank, size, id);
    watch.reset();
    ended.set_value();
  }).detach();
  if (connected.wait_for(meeting.timeout) == std::future_status::timeout) {
    watch_->closed.set_value();
    fail("Communicator: NCCL did not connect the ranks through ", meeting.interface, " within the timeout");
  }
  connected.get();
}

Watchdog::~Watchdog() {
  try {
    const ContextScope scope(watch_->context());
    RABBET_CU(cuCtxSynchronize);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the work has gone with the context
  }
  watch_->closed.set_value();
  ended_.wait_for(patience);
}

Progress* Watchdog::progress() const { return &watch_->progress(); }

void Watchdog::use(const std::function<void(Comm)>& calls) const { watch_->use(calls); }

}  // namespace rabbet::detail::cuda::nccl
