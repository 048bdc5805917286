#include "plan/constants.h"

#include <array>
#include <mutex>
#include <unordered_map>

#include "core/key.h"
#include "passes/rewrite.h"
#include "plan/builder.h"

namespace rabbet::detail {
namespace {

struct ConstantPool {
  std::mutex mutex;
  std::unordered_map<std::string, std::weak_ptr<Buffer>> buffers;
};

/// Leaves the pool with its last user.
struct Member : Immovable {
  Member(std::string name, BufferPtr made) : key(std::move(name)), buffer(std::move(made)) {}
  ~Member() {
    const std::scoped_lock lock(pool.mutex);
    const auto entry = pool.buffers.find(key);
    if (entry != pool.buffers.end() && entry->second.expired()) pool.buffers.erase(entry);
  }

  ConstantPool& pool = immortal<ConstantPool>();
  std::string key;
  BufferPtr buffer;
};

BufferPtr pooled(const std::string& key, const std::function<BufferPtr()>& make) {
  ConstantPool& pool = immortal<ConstantPool>();
  {
    const std::scoped_lock lock(pool.mutex);
    const auto entry = pool.buffers.find(key);
    if (BufferPtr buffer = entry != pool.buffers.end() ? entry->second.lock() : nullptr) return buffer;
  }
  // Two threads may make the same constant, which only costs time.
  const auto member = std::make_shared<Member>(key, make());
  BufferPtr buffer(member, member->buffer.get());
  const std::scoped_lock lock(pool.mutex);
  pool.buffers[key] = buffer;
  return buffer;
}

}  // namespace

Constants::Constants(const Graph& graph, const std::vector<bool>& is_constant, const PlanSettings& settings)
    : graph_(graph), settings_(settings), expressions_(graph.nodes.size()) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!is_constant[id]) continue;
    Key key;
    add_to_key(key, graph[id]);
    for (const NodeId operand : graph[id].operands) key.add(expressions_[operand]);
    expressions_[id] = settings.device->name() + digest(key.view());
  }
  store_milestones(is_constant);
}

/// Each constant is derived by a plan of its own, and those along one chain would each repeat all of it. So a value
/// that takes many operations is stored, and later ones start from there. Which those are depends on the expression
/// alone, so equal expressions still give equal bits.
void Constants::store_milestones(const std::vector<bool>& is_constant) {
  constexpr int most_operations = 64;
  std::vector<int> operations(graph_.nodes.size());
  for (NodeId id = 0; id < graph_.size(); ++id) {
    const Node& node = graph_[id];
    if (!is_constant[id] || node.role() == Role::source) continue;
    const bool is_stored = node.role() != Role::view && !has_several_results(node.op) && node.size() > 0;
    for (const NodeId operand : node.operands) operations[id] += operations[operand];
    if (!is_stored || ++operations[id] < most_operations) continue;
    const BufferPtr buffer = value(id).buffer;
    if (!shortened_) shortened_ = graph_;
    (*shortened_)[id].op = Constant{buffer, buffer->id(), buffer->version()};
    (*shortened_)[id].operands.clear();
    operations[id] = 0;
  }
}

Stored Constants::value(NodeId root) const {
  const Node& node = graph_[root];
  if (!node.is<Constant>())
    return {pooled(expressions_[root], [&] { return derive(root); }), 0, byte_count(node.spec())};

  const auto& source = node.as<Constant>();
  const Extent extent = extent_of(node.shape, node.strides);
  const auto element = static_cast<int64_t>(size_of(node.dtype));
  const size_t bytes = extent.size() * element;
  if (&source.buffer->device() == settings_.device) return {source.buffer, source.byte_offset, bytes};
  const auto lead = static_cast<int64_t>(extent.lead(element));
  const auto upload = [&] {
    BufferPtr copy = settings_.device->allocate(lead + extent.end * element);
    transfer(*copy, copy->data() + lead + extent.begin * element, *source.buffer,
             source.buffer->data() + source.byte_offset + extent.begin * element, bytes);
    return copy;
  };
  return {pooled(expressions_[root], upload), lead, bytes};
}

Stored Constants::packed(const Packing& packing, std::span<const NodeId> inputs,
                         std::span<const int64_t> offsets) const {
  std::vector views{inputs[packing.input]};
  for (const size_t other : packing.others) views.push_back(inputs[other]);
  const auto pack = [&] {
    StreamImpl& stream = settings_.device->current_stream();
    std::vector<Stored> sources;
    std::vector<const void*> from;
    for (const NodeId view : views) {
      const Stored& source = sources.emplace_back(value(graph_.root_of(view)));
      source.buffer->read_on(stream);
      from.push_back(source.buffer->data() + source.offset + offsets[view]);
    }
    BufferPtr buffer = settings_.device->allocate(packing.bytes);
    packing.pack(from, buffer->data(), stream);
    return buffer;
  };
  std::string key = packing.format;
  for (const NodeId view : views) key += expressions_[view];
  return {pooled(key, pack), 0, packing.bytes};
}

BufferPtr Constants::derive(NodeId root) const {
  PlanSettings once{settings_.device, settings_.target, settings_.providers};
  once.options.tune = Tune::off;
  once.options.libraries = settings_.options.libraries;
  BufferPtr buffer = settings_.device->allocate(byte_count(graph_[root].spec()));
  const Graph graph = ancestry(shortened_ ? *shortened_ : graph_, root);
  StreamImpl& stream = settings_.device->current_stream();
  assemble_plan(graph, once)->run(std::array{buffer->data()}, stream);
  if (graph.takes_indices()) {  // this runs once, so a bad index must keep its result out of the pool
    stream.synchronize();
    stream.report_faults();
  }
  return buffer;
}

}  // namespace rabbet::detail
