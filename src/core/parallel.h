#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace rabbet::detail {

/// The threads that the calling thread's CPU kernels use. OMP_NUM_THREADS sets it, unless `set_thread_count` has.
int thread_count();
void set_thread_count(int count);

/// Splits [0, count) into one range a thread, each of at least `grain` items, for arithmetic.
/// The first exception is rethrown.
void parallel_ranges(std::int64_t count, std::int64_t grain,
                     const std::function<void(std::int64_t begin, std::int64_t end)>& work);

/// Runs tasks of uneven length, such as compilations, on threads of their own. The first exception is rethrown.
void parallel_tasks(std::size_t count, const std::function<void(std::size_t)>& task);

/// memcpy, on several threads if it is large: one core cannot keep up with the bus to a GPU.
void parallel_copy(void* to, const void* from, std::size_t bytes);

}  // namespace rabbet::detail
