#include "core/background.h"

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <list>
#include <mutex>
#include <thread>

#include "core/stream.h"

namespace rabbet::detail::background {
namespace {

class Queue {
 public:
  Queue() {
    std::atexit([] { immortal<Queue>().stop(); });
    const auto resume = [] { immortal<Queue>().starting_.unlock(); };
    pthread_atfork([] { immortal<Queue>().stop(); }, resume, resume);
  }

  void submit(const void* owner, std::function<bool()> work) {
    const std::unique_lock starting(starting_, std::chrono::milliseconds(10));
    if (!starting) return;
    std::unique_lock lock(mutex_);
    tasks_.push_back({owner, std::move(work)});
    if (is_working_) return;
    lock.unlock();
    if (thread_.joinable()) thread_.join();
    lock.lock();
    thread_ = std::thread([this] { work_off(); });
    is_working_ = true;
  }

  /// Null is everyone.
  void cancel(const void* owner) {
    const auto is_theirs = [&](const Task& task) { return owner == nullptr || task.owner == owner; };
    std::unique_lock lock(mutex_);
    idle_.wait(lock, [&] {
      tasks_.remove_if(is_theirs);
      return running_.empty() || !is_theirs(running_.front());
    });
  }

 private:
  struct Task {
    const void* owner;
    std::function<bool()> work;
  };

  void stop() {
    starting_.lock();
    cancel(nullptr);
    if (thread_.joinable()) thread_.join();
  }

  static bool attempt(const Task& task) noexcept {
    try {
      return task.work();
    } catch (...) {
      return true;
    }
  }

  void work_off() {
    std::unique_lock lock(mutex_);
    while (!tasks_.empty()) {
      running_.splice(running_.end(), tasks_, tasks_.begin());
      lock.unlock();
      const bool is_done = attempt(running_.front());
      lock.lock();
      if (is_done) running_.clear();
      tasks_.splice(tasks_.end(), running_);
      idle_.notify_all();
      // Whoever waits for a lock that the tasks take goes first.
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      lock.lock();
    }
    is_working_ = false;
  }

  std::timed_mutex starting_;  ///< Guards the thread. It stays locked over a fork, and after the end.
  std::thread thread_;
  std::mutex mutex_;
  std::condition_variable idle_;
  std::list<Task> tasks_;
  std::list<Task> running_;
  bool is_working_ = false;
};

}  // namespace

void submit(const void* owner, std::function<bool()> task) noexcept {
  try {
    immortal<Queue>().submit(owner, std::move(task));
  } catch (...) {  // NOLINT(bugprone-empty-catch): as for a task's own errors
  }
}

void cancel(const void* owner) { immortal<Queue>().cancel(owner); }

}  // namespace rabbet::detail::background
