// Several devices at once.
#pragma once

#include <concepts>
#include <cstddef>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "rabbet/compile.h"

namespace rabbet {

namespace detail {
class WorkerImpl;
class DeviceGroupImpl;
}  // namespace detail

/// A thread with its own stream on one device. It takes work from any thread, and does it in order.
class Worker {
 public:
  /// Its CPU work uses `cpu_threads` threads, or with 0 as many as that of the calling thread.
  explicit Worker(Device device, int cpu_threads = 0);
  /// Finishes what was submitted.
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  Device device() const;

  /// Calls `work(device())`. The future is ready when the device has finished too, and carries any error.
  template <std::invocable<Device> F>
  std::future<std::invoke_result_t<F, Device>> submit(F work) const;

 private:
  void post(std::function<void()> task) const;
  std::unique_ptr<detail::WorkerImpl> impl_;
};

/// Workers that run one compiled function on different data, copying some batches while they compute others.
/// Arguments may be on any device, and the function may not write to them. Results are on the CPU.
/// Any number of threads may use a group, except its own workers.
class DeviceGroup {
 public:
  /// One worker for each entry. A device may repeat, and workers on the CPU share its cores.
  explicit DeviceGroup(const std::vector<Device>& devices);
  /// Finishes what was submitted.
  ~DeviceGroup();
  DeviceGroup(const DeviceGroup&) = delete;
  DeviceGroup& operator=(const DeviceGroup&) = delete;

  std::size_t size() const;
  const Worker& worker(std::size_t index) const;

  /// Splits every argument evenly along axis 0 among the workers, and joins the results along it.
  std::vector<Tensor> run(const Function& function, const std::vector<Tensor>& arguments) const;

  /// Gives a whole batch to the least busy worker. Blocks while each of them has three.
  /// Do not write to the arguments until the future is ready.
  std::future<std::vector<Tensor>> submit(const Function& function, std::vector<Tensor> arguments) const;

  /// Submits batches from `next` until it gives none, and hands their results to `consume` in the same order. Both run
  /// on the calling thread, a few batches apart at most. The first error ends the stream.
  void stream(const Function& function, const std::function<std::optional<std::vector<Tensor>>()>& next,
              const std::function<void(std::vector<Tensor>)>& consume) const;

 private:
  std::unique_ptr<detail::DeviceGroupImpl> impl_;
};

template <std::invocable<Device> F>
std::future<std::invoke_result_t<F, Device>> Worker::submit(F work) const {
  using Result = std::invoke_result_t<F, Device>;
  const auto task =
      std::make_shared<std::packaged_task<Result()>>([work = std::move(work), device = device()]() mutable -> Result {
        if constexpr (std::is_void_v<Result>) {
          std::invoke(std::move(work), device);
          device.synchronize();
        } else {
          Result result = std::invoke(std::move(work), device);
          device.synchronize();
          return result;
        }
      });
  std::future<Result> future = task->get_future();
  post([task] { (*task)(); });
  return future;
}

}  // namespace rabbet
