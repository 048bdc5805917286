#include "cpu/group_case.h"

#include <hwy/targets.h>
#include <omp.h>

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "graph/evaluator.h"

namespace rabbet::detail::cpu {
namespace {

constexpr int64_t guard = 256;
constexpr std::byte poison{0x7b};

std::string describe(const Graph& graph) {
  std::string text;
  for (const Node& node : graph.nodes) text += cat(name_of(node.op), ' ', node.spec(), ' ', node.strides, '\n');
  return text;
}

}  // namespace

Strides GroupCase::strides_for(const Shape& shape, Layout layout) {
  if (layout == Layout::row_major) return row_major_strides(shape);
  if (layout == Layout::channels_last) return channels_last_strides(shape);
  Axes order = row_major_order(shape.size());
  shuffle(order);
  if (layout == Layout::permuted) return dense_strides(shape, order);
  Shape padded = shape;
  for (int64_t& size : padded) size += between(0, 1);
  Strides strides = dense_strides(padded, order);
  const int64_t step = between(1, 2);
  for (int64_t& stride : strides) stride *= one_in(4) ? -step : step;
  return strides;
}

GroupCase::Memory GroupCase::poisoned(const Node& node) {
  const Extent extent = extent_of(node.shape, node.strides);
  const auto bytes = static_cast<int64_t>(size_of(node.dtype));
  return {std::vector(extent.size() * bytes + 2 * guard, poison), guard - extent.begin * bytes};
}

NodeId GroupCase::input(const Shape& shape, DType dtype, Layout layout, int64_t least, int64_t most) {
  return input(shape, dtype, layout, [&] { return between(least, most); });
}

NodeId GroupCase::input(const Shape& shape, DType dtype, Layout layout, const std::function<int64_t()>& next) {
  const NodeId id = graph.append({Input{.constant = one_in(2)}, {}, dtype, shape, strides_for(shape, layout)});
  Memory& memory = inputs_.emplace_back(poisoned(graph[id]));
  const size_t bytes = size_of(dtype);
  for (size_t at = guard; at + guard < memory.bytes.size(); at += bytes) {
    store_value(dtype, to_value(next(), dtype), &memory.bytes[at]);
  }
  return id;
}

void GroupCase::output(NodeId id, Layout layout) {
  graph[id].strides = strides_for(graph[id].shape, layout);
  graph.outputs.push_back(id);
}

void GroupCase::plant_nan(NodeId input) {
  const Node& node = graph[input];
  if (!is_floating(node.dtype)) return;
  const int64_t offset =
      Evaluator::offset_of(Evaluator::index_at(between(0, node.size() - 1), node.shape), node.strides);
  std::byte* first = inputs_[group.input_index(input)].first();
  store_value(node.dtype, {.real = NAN}, first + offset * static_cast<int64_t>(size_of(node.dtype)));
}

std::vector<GroupCase::Memory> GroupCase::run(const Kernel& kernel, bool in_place) {
  StreamImpl& stream = device().current_stream();
  std::vector<const void*> inputs;
  for (Memory& memory : inputs_) inputs.push_back(memory.first());
  std::vector<Memory> results;
  for (const NodeId id : graph.outputs) results.push_back(poisoned(graph[id]));
  std::vector<void*> outputs;
  for (Memory& memory : results) outputs.push_back(memory.first());

  const Node& first = group.output(0);
  for (const size_t i : kernel.overwritable) {
    if (!in_place || group.input(i).strides != first.strides || !is_dense(first.shape, first.strides)) continue;
    inputs[i] = std::memcpy(outputs[0], inputs[i], byte_count(first.spec()));
    break;
  }
  std::vector<BufferPtr> buffers;
  const auto guarded = [&](size_t bytes) {
    return std::memset(buffers.emplace_back(device().allocate(bytes + guard))->data(), 0xff, bytes + guard);
  };
  for (const Packing& packing : kernel.packings) {
    void* packed = guarded(packing.bytes);
    std::vector from{inputs[packing.input]};
    for (const size_t other : packing.others) from.push_back(inputs[other]);
    packing.pack(from, packed, stream);
    inputs[packing.input] = packed;
  }
  auto* workspace = static_cast<unsigned char*>(guarded(kernel.workspace_bytes));
  kernel.launch({inputs, outputs, workspace, stream});
  workspace += kernel.workspace_bytes;
  EXPECT_EQ(std::count(workspace, workspace + guard, 0xff), guard) << "it wrote beyond its workspace";
  return results;
}

void GroupCase::compare(std::vector<Memory>& got, std::vector<Memory>& want) const {
  for (size_t output = 0; output < got.size(); ++output) {
    const DType dtype = group.output(output).dtype;
    const std::vector<std::byte>& bytes = got[output].bytes;
    if (bytes == want[output].bytes) continue;
    for (size_t at = 0; at < bytes.size(); at += size_of(dtype)) {
      const Value a = load_value(dtype, &bytes[at]);
      const Value b = load_value(dtype, &want[output].bytes[at]);
      if (a.whole == b.whole ||
          (is_floating(dtype) && (a.real == b.real || (std::isnan(a.real) && std::isnan(b.real))))) {
        continue;
      }
      FAIL() << "output " << output << " has " << to_double(a, dtype) << " for " << to_double(b, dtype) << " at byte "
             << static_cast<int64_t>(at) - got[output].origin << '\n'
             << describe(graph);
    }
  }
}

std::vector<std::string> GroupCase::check(const Provider& provider) {
  if (provider.accepts(group, device().target()).kind == Fit::no) return {};
  std::vector<Memory> want = run(*reference_provider().build(group, device(), "default"), false);
  std::vector<std::string> ran;
  for (const std::string& candidate : provider.candidates(group, device(), Tune::full)) {
    SCOPED_TRACE(candidate);
    std::unique_ptr<Kernel> kernel;
    if (test::error_of([&] { kernel = provider.build(group, device(), candidate); }) != "no error") continue;
    for (const bool in_place : {false, true}) {
      std::vector<Memory> got = run(*kernel, in_place);
      compare(got, want);
    }
    ran.push_back(candidate);
  }
  return ran;
}

void for_each_seed(int seeds, const std::function<void(GroupCase&)>& test) {
  std::vector<int64_t> targets;
  for (const int64_t target : {HWY_AVX3_DL | HWY_AVX3, HWY_AVX3, HWY_AVX2, HWY_NEON, HWY_STATIC_TARGET}) {
    if ((hwy::SupportedTargets() & target) == target) targets.push_back(target);
  }
  const int threads = omp_get_max_threads();
  for (int seed = 0; seed < seeds && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    hwy::SetSupportedTargetsForTest(targets[seed / 3 % targets.size()]);
    omp_set_num_threads(1 + seed % 3);
    GroupCase group_case(seed);
    test(group_case);
  }
  omp_set_num_threads(threads);
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace rabbet::detail::cpu
