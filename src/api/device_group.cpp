#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "api/pipeline.h"
#include "api/tensor_impl.h"
#include "core/parallel.h"
#include "core/shapes.h"
#include "core/stream.h"
#include "core/text.h"
#include "rabbet/views.h"
#include "rabbet/workers.h"

namespace rabbet {

using namespace detail;

namespace {

using Tensors = std::vector<Tensor>;

/// Two on their way through a GPU, and one ready for when the first is done.
constexpr std::size_t batches_per_worker = 3;

/// Waits for what is left when it goes, so that no batch outlives the call that submitted it, even after an error.
class Pending : Immovable {
 public:
  ~Pending() {
    for (const auto& future : futures_) future.wait();
  }

  std::size_t size() const { return futures_.size(); }
  bool oldest_is_ready() const {
    return size() > 0 && futures_.front().wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  void add(std::future<Tensors> future) {
    try {
      futures_.emplace_back();
    } catch (...) {
      future.wait();
      throw;
    }
    futures_.back() = std::move(future);
  }
  Tensors take_oldest() {
    std::future<Tensors> oldest = std::move(futures_.front());
    futures_.pop_front();
    return oldest.get();
  }

 private:
  std::deque<std::future<Tensors>> futures_;
};

/// One worker, and the batches that it has been given.
class Member : Immovable {
 public:
  Member(Device device, int cpu_threads, std::function<void()> on_done)
      : pipeline_(device), on_done_(std::move(on_done)), worker_(device, cpu_threads) {}

  const Worker& worker() const { return worker_; }

  std::future<Tensors> accept(const Function& function, Tensors arguments) {
    std::promise<Tensors> promise;
    std::future<Tensors> future = promise.get_future();
    ++waiting_;
    try {
      worker_.submit([this, function, arguments = std::move(arguments), promise = std::move(promise)](
                         Device /*device*/) mutable { serve(function, arguments, promise); });
    } catch (...) {
      --waiting_;
      throw;
    }
    return future;
  }

 private:
  struct Started {
    Pipeline::Flight flight;
    std::promise<Tensors> promise;
  };

  void serve(const Function& function, const Tensors& arguments, std::promise<Tensors>& promise) {
    try {
      Pipeline::Flight flight = pipeline_.start(function, arguments);
      started_.emplace_back(std::move(flight), std::move(promise));  // which keeps the promise if it fails
    } catch (...) {
      promise.set_exception(std::current_exception());
      on_done_();
    }
    --waiting_;
    // While there is room, starting the next batch comes before waiting for this one.
    while (started_.size() == pipeline_.depth() || (!started_.empty() && waiting_ == 0)) finish_oldest();
  }

  void finish_oldest() {
    Started& oldest = started_.front();
    try {
      oldest.promise.set_value(Pipeline::finish(oldest.flight));
    } catch (...) {
      oldest.promise.set_exception(std::current_exception());
    }
    started_.pop_front();
    on_done_();
  }

  Pipeline pipeline_;
  std::deque<Started> started_;
  std::atomic<std::size_t> waiting_ = 0;  ///< Accepted, and not yet started.
  std::function<void()> on_done_;
  Worker worker_;  ///< Last, so that it finishes before the others go.
};

thread_local const DeviceGroupImpl* employer = nullptr;

void employ(const Worker& worker, const DeviceGroupImpl* group) {
  worker.submit([group](Device /*device*/) { employer = group; });
}

std::int64_t common_rows(const Tensors& arguments) {
  if (arguments.empty()) fail("DeviceGroup::run: there are no arguments to split");
  for (const Tensor& argument : arguments) {
    if (argument.rank() == 0) fail("DeviceGroup::run: ", argument.spec(), " has no axis to split: capture it instead");
    if (argument.dim(0) != arguments[0].dim(0))
      fail("DeviceGroup::run: arguments ", arguments[0].shape(), " and ", argument.shape(), " differ along axis 0");
  }
  return arguments[0].dim(0);
}

}  // namespace

class detail::DeviceGroupImpl {
 public:
  explicit DeviceGroupImpl(const std::vector<Device>& devices) : loads_(devices.size()) {
    if (devices.empty()) fail("DeviceGroup: there are no devices");
    for (std::size_t i = 0; i < devices.size(); ++i) {
      // Workers on GPUs need cores too, to fill their staging buffers.
      const DeviceKind kind = devices[i].kind();
      const auto sharers = std::ranges::count(devices, kind, &Device::kind);
      const auto rank = std::ranges::count(std::span(devices).first(i), kind, &Device::kind);
      const auto cores = static_cast<int>(thread_count() * (rank + 1) / sharers - thread_count() * rank / sharers);
      members_.emplace_back(devices[i], std::max(cores, 1), [this, i] { release(i); });
      employ(members_.back().worker(), this);
    }
  }

  std::size_t size() const { return loads_.size(); }
  const Worker& worker(std::size_t index) const { return members_[index].worker(); }

  /// To the given worker, or else to the least busy.
  std::future<Tensors> submit(const Function& function, Tensors arguments, std::optional<std::size_t> index = {}) {
    if (employer == this) fail("DeviceGroup: one of its own workers gave it a batch, and would wait for itself");
    if (arguments.empty()) fail("DeviceGroup: a batch needs at least one argument");
    std::unique_lock lock(mutex_);
    const auto load = [&] { return index ? loads_.begin() + *index : std::ranges::min_element(loads_); };
    released_.wait(lock, [&] { return *load() < batches_per_worker; });
    const auto chosen = load();
    std::future<Tensors> future = members_[chosen - loads_.begin()].accept(function, std::move(arguments));
    ++*chosen;
    return future;
  }

 private:
  void release(std::size_t index) {
    const std::scoped_lock lock(mutex_);
    --loads_[index];
    released_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable released_;
  std::vector<std::size_t> loads_;  ///< The batches that each worker holds.
  std::deque<Member> members_;      ///< Last, so that they finish before the others go.
};

DeviceGroup::DeviceGroup(const std::vector<Device>& devices) : impl_(std::make_unique<DeviceGroupImpl>(devices)) {}
DeviceGroup::~DeviceGroup() = default;
std::size_t DeviceGroup::size() const { return impl_->size(); }

const Worker& DeviceGroup::worker(std::size_t index) const {
  if (index >= size()) fail("DeviceGroup: there is no worker ", index, " among ", size());
  return impl_->worker(index);
}

Tensors DeviceGroup::run(const Function& function, const Tensors& arguments) const {
  const std::int64_t rows = common_rows(arguments);
  std::int64_t parts = std::clamp<std::int64_t>(rows, 1, static_cast<std::int64_t>(size()));
  std::vector<TensorSpec> specs;
  for (const Tensor& argument : arguments) specs.push_back(argument.spec());
  if (parts > 1 && !(function.can_batch(specs, rows / parts) && function.can_batch(specs, ceil_div(rows, parts))))
    parts = 1;
  const auto start_of = [&](std::int64_t part) { return rows * part / parts; };
  Pending pending;
  for (std::int64_t part = 0; part < parts; ++part) {
    Tensors share;
    for (const Tensor& argument : arguments) share.push_back(slice(argument, 0, start_of(part), start_of(part + 1)));
    pending.add(impl_->submit(function, std::move(share), part));
  }

  std::vector<Tensors> pieces;  // of each result
  for (std::int64_t part = 0; part < parts; ++part) {
    const Tensors results = pending.take_oldest();
    pieces.resize(results.size());
    for (std::size_t i = 0; i < results.size(); ++i) pieces[i].push_back(results[i]);
  }
  Tensors joined;
  for (const Tensors& result : pieces) joined.push_back(parts == 1 ? result[0] : concat(result));
  return joined;
}

std::future<Tensors> DeviceGroup::submit(const Function& function, Tensors arguments) const {
  return impl_->submit(function, std::move(arguments));
}

void DeviceGroup::stream(const Function& function, const std::function<std::optional<Tensors>()>& next,
                         const std::function<void(Tensors)>& consume) const {
  Pending pending;
  while (std::optional<Tensors> batch = next()) {
    // It reads ahead, and `next` may fill the same memory again.
    for (Tensor& argument : *batch) {
      const TensorImpl& impl = impl_of(argument);
      if (has_other_holders(argument) || impl.is_traced() || impl.buffer->is_callers()) argument = clone(argument);
    }
    pending.add(submit(function, std::move(*batch)));
    while (pending.size() > batches_per_worker * size() || pending.oldest_is_ready()) consume(pending.take_oldest());
  }
  while (pending.size() > 0) consume(pending.take_oldest());
}

}  // namespace rabbet
