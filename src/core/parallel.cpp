#include "core/parallel.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace rabbet::detail {
namespace {

/// Carries an exception out of a worker thread.
class FirstError {
 public:
  template <class F>
  void guard(const F& work) noexcept {
    try {
      work();
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      if (!error_) error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::mutex mutex_;
  std::exception_ptr error_;
};

}  // namespace

int thread_count() { return omp_get_max_threads(); }
void set_thread_count(int count) { omp_set_num_threads(count); }

void parallel_ranges(std::int64_t count, std::int64_t grain,
                     const std::function<void(std::int64_t, std::int64_t)>& work) {
  if (count <= 0) return;
  const std::int64_t parts = std::min<std::int64_t>(count / std::max<std::int64_t>(grain, 1), thread_count());
  if (parts <= 1) {
    work(0, count);
    return;
  }
  FirstError error;
  // The parallel region keeps all its threads: OpenMP runtimes destroy and recreate threads when that changes.
#pragma omp parallel for schedule(static, 1)
  for (std::int64_t part = 0; part < parts; ++part)
    error.guard([&] { work(count * part / parts, count * (part + 1) / parts); });
  error.rethrow();
}

void parallel_tasks(std::size_t count, const std::function<void(std::size_t)>& task) {
  FirstError error;
  std::atomic<std::size_t> next = 0;
  const auto work_off = [&, size = thread_count()] {
    set_thread_count(size);  // a kernel is built for the threads that will run it
    for (std::size_t i = next++; i < count; i = next++) error.guard([&] { task(i); });
  };
  {
    std::vector<std::jthread> helpers;
    static const std::size_t cores = std::thread::hardware_concurrency();  // it reads a file
    const std::size_t threads = std::min<std::size_t>({count, cores, 16});
    while (helpers.size() + 1 < threads) helpers.emplace_back(work_off);
    work_off();
  }
  error.rethrow();
}

void parallel_copy(void* to, const void* from, std::size_t bytes) {
  constexpr std::int64_t grain = 512 << 10;
  parallel_ranges(static_cast<std::int64_t>(bytes), grain, [&](std::int64_t begin, std::int64_t end) {
    std::memcpy(static_cast<char*>(to) + begin, static_cast<const char*>(from) + begin, end - begin);
  });
}

}  // namespace rabbet::detail
