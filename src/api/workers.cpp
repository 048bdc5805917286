#include "rabbet/workers.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "core/parallel.h"
#include "core/text.h"

namespace rabbet {

class detail::WorkerImpl {
 public:
  WorkerImpl(Device device, int cpu_threads)
      : device_(device), thread_([this, cpu_threads](const std::stop_token& stop) { serve(stop, cpu_threads); }) {}

  Device device() const { return device_; }

  void post(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    posted_.notify_one();
  }

 private:
  void serve(const std::stop_token& stop, int cpu_threads) {
    set_thread_count(cpu_threads);
    while (const std::function<void()> task = next_task(stop)) {
      task();
      try {
        device_.synchronize();
      } catch (...) {  // NOLINT(bugprone-empty-catch): a task that threw left this behind, and the next is not to blame
      }
    }
  }

  /// Empty only when it has been asked to stop and nothing is left.
  std::function<void()> next_task(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    if (!posted_.wait(lock, stop, [&] { return !tasks_.empty(); })) return {};
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  Device device_;
  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::deque<std::function<void()>> tasks_;
  std::jthread thread_;  ///< Last, so that it ends before the others go.
};

Worker::Worker(Device device, int cpu_threads) {
  if (cpu_threads < 0) detail::fail("Worker: the number of CPU threads is ", cpu_threads);
  impl_ = std::make_unique<detail::WorkerImpl>(device, cpu_threads > 0 ? cpu_threads : detail::thread_count());
}

Worker::~Worker() = default;
Device Worker::device() const { return impl_->device(); }
void Worker::post(std::function<void()> task) const { impl_->post(std::move(task)); }

}  // namespace rabbet
