#include "rabbet/collectives.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "api/dispatch.h"
#include "api/trace.h"
#include "api/transports.h"
#include "rabbet/creation.h"
#include "rabbet/elementwise.h"
#include "rabbet/views.h"

namespace rabbet {

using namespace detail;

namespace {

/// Enough to fill the links, and few enough that the first starts early in a backward pass.
constexpr size_t bucket_bytes = size_t{25} << 20;

using Members = std::vector<size_t>;  ///< Of a bucket, by their positions in the call.

/// In the order in which they are complete. A trace computes its nodes in the same order on every rank.
std::vector<Members> buckets_of(const std::vector<Tensor>& tensors, const std::vector<DType>& types) {
  Members order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  if (Trace* trace = Trace::current()) {
    std::vector<NodeId> nodes;
    for (const Tensor& tensor : tensors) nodes.push_back(impl_of(tensor).is_traced() ? trace->node_of(tensor) : 0);
    std::ranges::stable_sort(order, {}, [&](size_t i) { return nodes[i]; });
  }
  std::vector<Members> buckets;
  std::map<DType, std::pair<Members, size_t>> open;
  for (const size_t i : order) {
    const size_t bytes = byte_count({tensors[i].shape(), types[i]});
    if (bytes == 0) continue;
    auto& [bucket, filled] = open[types[i]];
    // A large tensor, such as an embedding's gradient, must not hold up those that were ready before it.
    if (!bucket.empty() && filled + bytes > bucket_bytes) {
      buckets.push_back(std::exchange(bucket, {}));
      filled = 0;
    }
    bucket.push_back(i);
    filled += bytes;
  }
  for (auto& [type, rest] : open) buckets.push_back(std::move(rest.first));
  return buckets;
}

/// With no plan, since the cache of eager plans would keep the connections open for good.
std::vector<Tensor> exchange_now(const Collective& collective, const std::vector<Tensor>& operands) {
  DeviceImpl& device = collective.transport->device();
  device.current_stream().check_not_captured();
  std::vector<Tensor> dense;  // alive until the work is queued
  std::vector<Tensor> results;
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
  for (const Tensor& operand : operands) {
    inputs.push_back(dense.emplace_back(contiguous(operand)).data());
    outputs.push_back(results.emplace_back(empty(operand.shape(), operand.dtype(), operand.device())).mutable_data());
  }
  const BufferPtr scratch = device.allocate(Transport::scratch_bytes);
  collective.transport->run(collective, {inputs, outputs, scratch->data(), device.current_stream()});
  return results;
}

/// The tensors travel in `types`, which the results have too. `agreed` is what else the ranks must agree on.
std::vector<Tensor> exchange_all(const Collective& kind, const std::vector<Tensor>& tensors,
                                 const std::vector<DType>& types, Key agreed) {
  agreed.add(kind.name, kind.root.value_or(-1));
  std::vector<Tensor> results(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    agreed.add(tensors[i].shape(), tensors[i].dtype());
    if (!kind.transport || tensors[i].size() == 0) results[i] = clone(cast(tensors[i], types[i]));
  }
  if (!kind.transport) return results;
  const std::uint64_t call = agreed.hash();
  for (const Members& bucket : buckets_of(tensors, types)) {
    const auto collective = std::make_shared<Collective>(kind);
    collective->is_collective = true;
    collective->is_own_gradient = !kind.root;
    collective->signature = Key().add(call, bucket).hash();
    std::vector<Tensor> operands;
    for (const size_t i : bucket)
      collective->results.push_back(operands.emplace_back(cast(tensors[i], types[i])).spec());
    const std::string identity =
        cat(reinterpret_cast<std::uintptr_t>(kind.transport.get()), ' ', collective->signature);
    const std::vector<Tensor> values = Trace::current() != nullptr
                                           ? dispatch_several(Custom{collective, identity}, operands)
                                           : exchange_now(*collective, operands);
    for (size_t i = 0; i < bucket.size(); ++i) results[bucket[i]] = values[i];
  }
  return results;
}

Collective collective_of(std::string_view name, const std::shared_ptr<Transport>& transport, Device device,
                         const std::vector<Tensor>& tensors) {
  for (const Tensor& tensor : tensors) {
    if (tensor.device() != device)
      fail(name, ": the communicator is on ", device.name(), ", but a tensor is on ", tensor.device().name());
  }
  Collective collective;
  collective.name = name;
  collective.transport = transport;
  return collective;
}

}  // namespace

Communicator::Communicator(int rank, int size, const std::string& folder, Device device,
                           const CommunicatorOptions& options)
    : rank_(rank), size_(size), device_(device) {
  if (Trace::current() != nullptr) fail("Communicator: make it outside `compile`, and capture it");
  // Before the meeting, so that a missing library is reported at once.
  const CollectiveProvider* provider =
      size > 1 || device.kind() != DeviceKind::cpu ? &collective_provider(device.kind()) : nullptr;
  if (provider != nullptr) provider->version();
  Meeting meeting(rank, size, folder, device.kind(), options);
  if (provider != nullptr) transport_ = provider->connect(meeting, Access::impl(device));
  barrier();
  meeting.leave();
  barrier();  // or a rank that meets there again could read an old file
}

std::vector<Tensor> Communicator::all_reduce(const std::vector<Tensor>& tensors, Combine combine,
                                             std::string_view tag) const {
  const Collective kind = collective_of("all_reduce", transport_, device_, tensors);
  std::vector<DType> types;
  for (const Tensor& tensor : tensors) {
    const DType dtype = tensor.dtype();
    if (!is_floating(dtype) && (combine == Combine::mean || dtype == DType::boolean))
      fail("all_reduce: there is no ", combine == Combine::mean ? "mean" : "sum", " of ", dtype, ": cast it first");
    types.push_back(size_of(dtype) >= 4 ? dtype : is_floating(dtype) ? DType::f32 : DType::i32);
  }
  std::vector<Tensor> results = exchange_all(kind, tensors, types, Key().add(combine, tag));
  for (size_t i = 0; i < results.size(); ++i)
    results[i] = cast(combine == Combine::mean ? results[i] / size_ : results[i], tensors[i].dtype());
  return results;
}

Tensor Communicator::all_reduce(const Tensor& x, Combine combine) const {
  return all_reduce(std::vector{x}, combine)[0];
}

std::vector<Tensor> Communicator::broadcast(const std::vector<Tensor>& tensors, int root, std::string_view tag) const {
  if (root < 0 || root >= size_) fail("broadcast: there is no rank ", root, " in a group of ", size_);
  Collective kind = collective_of("broadcast", transport_, device_, tensors);
  kind.root = root;
  std::vector<DType> types(tensors.size());
  std::ranges::transform(tensors, types.begin(), &Tensor::dtype);
  return exchange_all(kind, tensors, types, Key().add(tag));
}

Tensor Communicator::broadcast(const Tensor& x, int root) const { return broadcast(std::vector{x}, root)[0]; }

void Communicator::barrier() const {
  if (Trace::current() != nullptr) fail("barrier: it waits on the host, so call it outside `compile`");
  all_reduce({zeros({1}, DType::i32, device_)}, Combine::sum, "barrier");
  device_.synchronize();
}

}  // namespace rabbet
