#include "plan/kernel_bench.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/parallel.h"
#include "core/text.h"
#include "graph/scalar_math.h"
#include "plan/timing.h"

namespace rabbet::detail {
namespace {

constexpr int64_t period = 8191;  // a prime, so that it lines up with no stride

Value value_of(KernelBench::Injection injection) {
  using Limits = std::numeric_limits<double>;
  return {.real = injection == KernelBench::Injection::nan ? Limits::quiet_NaN() : Limits::infinity()};
}

/// Made-up numbers lie within `reach` of `middle`.
struct Spread {
  double middle = 0;
  double reach = 1;
};

/// Packed weights use all their bits, and come out about as large as other weights.
Spread spread_of(const Graph& graph, NodeId input) {
  for (const Node& node : graph.nodes) {
    if (!node.is<PackedMatMul>() && !node.is<Unpack>()) continue;
    const bool multiplies = node.is<PackedMatMul>();
    const auto weights = std::span(node.operands).subspan(multiplies ? 1 : 0);
    const double middle = 1 << ((multiplies ? node.as<PackedMatMul>().format : node.as<Unpack>().format).bits - 1);
    if (input == weights[0]) return {128, 128};
    if (input == weights[1]) return {0, 1 / middle};
    if (input == weights.back()) return {middle, middle};
  }
  return {0, is_floating(graph[input].dtype) ? 1.0 : 5.0};
}

std::vector<std::byte> random_pattern(const Node& input, size_t seed, bool holds_indices, Spread spread) {
  const DType dtype = input.dtype;
  std::vector<std::byte> pattern(period * size_of(dtype));
  if (const auto& op = input.as<Input>(); op.settled && !op.bounds.empty()) {  // a length
    store_value(dtype, to_value(op.bounds[1], dtype), pattern.data());
    return pattern;
  }
  if (holds_indices && is_integer(dtype)) return pattern;
  for (int64_t i = 0; i < period; ++i) {
    const double unit = static_cast<double>(math::scramble(seed * period + i + 1) >> 40) * 0x1p-23 - 1;
    const double value = dtype == DType::boolean ? static_cast<double>(unit > 0) : spread.middle + spread.reach * unit;
    store_value(dtype, to_value(value, dtype), &pattern[i * size_of(dtype)]);
  }
  return pattern;
}

std::vector<std::byte> poison(DType dtype) {
  // Not NaN: an injected NaN must be told apart from an element that was never written.
  std::vector<std::byte> pattern(period * size_of(dtype), std::byte{0x7b});
  return pattern;
}

/// Relative to the element and to a typical element.
double tolerance(const Group& group) {
  double result = group.allow_tf32 ? 4e-3 : 1e-11;
  for (const Node& node : group.graph.nodes) {
    if (node.dtype == DType::f32) result = std::max(result, 1e-4);
    if (node.dtype == DType::f16) result = std::max(result, 4e-3);
    if (node.dtype == DType::bf16) result = std::max(result, 3e-2);
    if (node.dtype == DType::f8e4m3) result = std::max(result, node.is<Input>() ? 4e-3 : 0.13);
    if (node.dtype == DType::f8e5m2 && !node.is<Input>()) result = std::max(result, 0.26);
  }
  return result;
}

/// A last place of f16's subnormals, and all of the other types', which may be flushed.
double underflow(DType dtype) { return dtype == DType::f16 ? 0x1p-24 : dtype == DType::f64 ? 0x1p-1022 : 0x1p-126; }

std::vector<Evaluator::Index> positions_in(const Shape& shape, size_t random_samples) {
  const int64_t size = element_count(shape);
  std::vector<Evaluator::Index> positions;
  for (unsigned corner = 0; corner < 1U << std::min<size_t>(shape.size(), 5); ++corner) {
    Evaluator::Index& index = positions.emplace_back();
    for (size_t axis = 0; axis < shape.size(); ++axis) index[axis] = ((corner >> (axis % 5)) & 1) * (shape[axis] - 1);
  }
  // A few steps from the first and the last element: where the NaN must stop, and where partial tiles lie.
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    for (int64_t step = 1; step < std::min<int64_t>(shape[axis], 5); ++step) {
      positions.emplace_back()[axis] = step;
      positions.emplace_back(Evaluator::index_at(size - 1, shape))[axis] -= step;
    }
  }
  for (size_t i = 0; i < std::min<size_t>(random_samples, size); ++i)
    positions.push_back(Evaluator::index_at(static_cast<int64_t>(math::scramble(i + 1) % size), shape));
  return positions;
}

/// Of each output. A sum over a whole batch is slow in the reference.
size_t most_samples(const Group& group) {
  constexpr int64_t most_evaluations = 1 << 24;
  const Node* anchor = group.anchor();
  if (group.anchored_by<ConvWeightGradient>())
    return std::max<int64_t>(most_evaluations / 8 * anchor->shape[0] / group.graph.operand(*anchor, 1).size(), 8);
  if (!group.anchored_by<Reduce>()) return SIZE_MAX;
  const int64_t terms = group.graph.operand(*anchor, 0).size() / anchor->size();
  const int64_t work = terms * group.graph.size() * std::ssize(group.graph.outputs);
  return group.graph.outputs.size() > 1 || anchor->shape[0] == 1 ? most_evaluations / 4 / work : SIZE_MAX;
}

/// Behind each element of such an output lies a whole column of a product.
bool sums_a_product(const Group& group, size_t output) {
  const auto is_its_sum = [&](const Node& node) {
    return node.is<Reduce>() && node.size() >= group.output(output).size();
  };
  return group.merged && std::ranges::any_of(group.graph.nodes, is_its_sum);
}

/// Behind each element of some merged groups lie whole matrices, which would take the reference minutes. And the scores
/// of made-up projections are so steep that any rounding shows. Only Rabbet's own kernels take such groups.
bool is_beyond_the_reference(const Group& group) {
  constexpr double most_terms = 1 << 19;
  double terms = 1;
  for (const Node& node : group.graph.nodes) {
    if ((node.is<Attention>() && terms > 1) || node.is<AttentionGradient>()) return true;
    if (node.is<Reduce>() && most_samples(group) < 2) return true;
    if (node.is<MatMul>()) terms *= static_cast<double>(group.graph.operand(node, 0).shape.back());
  }
  return group.merged && terms > most_terms;
}

}  // namespace

bool KernelBench::suits(const Group& group) {
  // Made-up indices are all 0. A scatter would apply every update to one element, in an order that is no permutation.
  // Made-up weights turn a recurrence chaotic, and an FFT may keep a NaN out of one part of a number.
  return (!group.has_several_results() || group.anchored_by<AttentionGradient>()) && !group.anchored_by<Recurrence>() &&
         !group.anchored_by<Fft>() && std::ranges::none_of(group.graph.nodes, &Node::is<Scatter>);
}

KernelBench::KernelBench(const Group& group, DeviceImpl& device)
    : group_(group), device_(device), stream_(device.current_stream()) {
  const bool indexes = group.graph.takes_indices();
  for (size_t i = 0; i < group.graph.inputs.size(); ++i) {
    const Spread spread = spread_of(group.graph, group.graph.inputs[i]);
    inputs_.push_back(make_operand(group.input(i), random_pattern(group.input(i), i, indexes, spread)));
  }
  for (size_t i = 0; i < group.graph.outputs.size(); ++i) {
    const Node& output = group.output(i);
    outputs_.push_back(output.is<Append>() ? inputs_[group.input_index(output.operands[0])]
                                           : make_operand(output, poison(output.dtype)));
    output_addresses_.push_back(outputs_.back().first);
  }
}

std::vector<std::byte*> KernelBench::addresses() const {
  std::vector<std::byte*> result;
  for (const auto* operands : {&inputs_, &outputs_}) {
    for (const Operand& operand : *operands) result.push_back(operand.first);
  }
  return result;
}

KernelBench::Operand KernelBench::make_operand(const Node& node, std::vector<std::byte> pattern) {
  Operand operand{std::move(pattern), nullptr, nullptr, extent_of(node.shape, node.strides)};
  if (node.is_immediate()) {
    operand.first = operand.pattern.data();
    return operand;
  }
  // The first element is aligned as the group says, and no better.
  const size_t element = size_of(node.dtype);
  const size_t lead = operand.extent.lead(element, Arena::alignment) + node.alignment % vector_bytes;
  operand.buffer = device_.allocate(lead + operand.extent.end * element);
  operand.first = operand.buffer->data() + lead;
  fill(operand, node.dtype);
  return operand;
}

void KernelBench::fill(const Operand& operand, DType dtype) {
  std::byte* start = operand.first + operand.extent.begin * static_cast<int64_t>(size_of(dtype));
  const size_t bytes = operand.extent.size() * size_of(dtype);
  stream_.upload(start, operand.pattern.data(), std::min(bytes, operand.pattern.size()));
  for (size_t done = operand.pattern.size(); done < bytes; done *= 2)
    stream_.copy(start + done, start, std::min(done, bytes - done));
}

KernelBench::Extras KernelBench::prepare(const Kernel& kernel) {
  Extras extras;
  const auto allocate = [&](size_t bytes) { return extras.buffers.emplace_back(device_.allocate(bytes))->data(); };
  for (const Operand& input : inputs_) extras.inputs.push_back(input.first);
  for (const Packing& packing : kernel.packings) {
    void* packed = allocate(packing.bytes);
    std::vector<const void*> from{inputs_[packing.input].first};
    for (const size_t other : packing.others) from.push_back(inputs_[other].first);
    packing.pack(from, packed, stream_);
    extras.inputs[packing.input] = packed;
  }
  if (!kernel.packings.empty()) stream_.synchronize();  // a kernel may read constants before it waits for the last one
  extras.workspace = allocate(kernel.workspace_bytes);
  return extras;
}

double KernelBench::time(const Kernel& kernel, double to_beat) {
  const Extras extras = prepare(kernel);
  const auto launch = [&](StreamImpl& stream) {
    kernel.launch({extras.inputs, output_addresses_, extras.workspace, stream});
  };
  return microseconds_a_launch(launch, kernel.capturable, stream_, to_beat);
}

bool KernelBench::takes_injection() const {
  return !inputs_.empty() && is_floating(group_.input(0).dtype) && inputs_[0].extent.size() > 1;
}

/// `nudge` raises each float by that share of its magnitude.
Evaluator KernelBench::reference(Injection injection, double nudge) const {
  const bool is_injected = injection != Injection::none && takes_injection();
  return {group_, [=, this](size_t input, int64_t offset) -> Value {
            if (is_injected && input == 0 && offset == 0) return value_of(injection);
            const DType dtype = group_.input(input).dtype;
            Value value = load_value(dtype, pattern_at(input, offset));
            if (is_floating(dtype)) value.real += nudge * std::abs(value.real);
            return value;
          }};
}

const std::byte* KernelBench::pattern_at(size_t input, int64_t offset) const {
  const Operand& operand = inputs_[input];
  return &operand.pattern[(offset - operand.extent.begin) % period * size_of(group_.input(input).dtype)];
}

const KernelBench::Samples& KernelBench::samples_for(Injection injection) {
  if (const auto known = samples_.find(injection); known != samples_.end()) return known->second;
  // In a merged group each may take a product of products. An infinity shows only near the first element.
  const size_t random_samples = injection == Injection::infinity ? 0 : group_.merged ? 32 : 192;
  Samples chosen(outputs_.size());
  for (size_t i = 0; i < chosen.size(); ++i) {
    if (sums_a_product(group_, i)) continue;
    if (injection != Injection::none) {
      const std::vector<Evaluator::Index> positions = positions_in(group_.output(i).shape, random_samples);
      const size_t step = ceil_div(positions.size(), std::min(most_samples(group_), positions.size()));
      for (size_t k = 0; k < positions.size(); k += step) chosen[i].push_back({positions[k]});
      continue;
    }
    // Those that the NaN hid, which are all of them in a product of one row. An index or a flag may have hidden any.
    std::ranges::copy_if(samples_for(Injection::nan)[i], std::back_inserter(chosen[i]), [&](const Sample& sample) {
      return !is_floating(group_.output(i).dtype) || std::isnan(sample.expected.real);
    });
  }
  // The samples of a reduction share their sums, so more threads would only repeat them.
  const int64_t grain = contains(group_.graph.nodes, Role::contraction, &Node::role) ? 4
                        : group_.anchored_by<ConvWeightGradient>()                   ? 1
                                                                                     : INT64_MAX;
  for (size_t i = 0; i < chosen.size(); ++i) {
    parallel_ranges(std::ssize(chosen[i]), grain, [&](int64_t begin, int64_t end) {
      Evaluator evaluator = reference(injection);
      for (Sample& sample : std::span(chosen[i]).subspan(begin, end - begin))
        sample.expected = evaluator.at(group_.graph.outputs[i], sample.index);
    });
  }
  return samples_.emplace(injection, std::move(chosen)).first->second;
}

std::string KernelBench::check(const Kernel& kernel, bool with_infinity) {
  if (is_beyond_the_reference(group_)) return {};
  for (const Injection injection : {Injection::nan, Injection::none, Injection::infinity}) {
    if (injection == Injection::infinity ? !with_infinity : injection == Injection::none && !takes_injection())
      continue;
    for (size_t i = 0; i < outputs_.size(); ++i) fill(outputs_[i], group_.output(i).dtype);
    if (takes_injection()) {
      const DType dtype = group_.input(0).dtype;
      const Word word =
          Word::of(injection == Injection::none ? load_value(dtype, pattern_at(0, 0)) : value_of(injection), dtype);
      stream_.upload(inputs_[0].first, &word, size_of(dtype));
    }
    const Extras extras = prepare(kernel);
    kernel.launch({extras.inputs, output_addresses_, extras.workspace, stream_});
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (std::string fault = compare(i, injection); !fault.empty()) return fault;
    }
  }
  return {};
}

std::string KernelBench::compare(size_t output, Injection injection) {
  const std::vector<Sample>& samples = samples_for(injection)[output];
  if (samples.empty()) return {};
  const DType dtype = group_.output(output).dtype;
  const auto element = static_cast<int64_t>(size_of(dtype));
  const BufferPtr gathered = device_.allocate(samples.size() * element);
  for (size_t i = 0; i < samples.size(); ++i) {
    const int64_t offset = Evaluator::offset_of(samples[i].index, group_.output(output).strides);
    stream_.copy(gathered->data() + i * element, outputs_[output].first + offset * element, element);
  }
  std::vector<std::byte> results(samples.size() * element);
  stream_.download(results.data(), gathered->data(), results.size());

  // The few that a NaN hid may all be small, so the others count too.
  double squares = 0;
  for (const Injection source : {Injection::nan, injection}) {
    for (const Sample& sample : samples_for(source)[output]) {
      if (const double value = to_double(sample.expected, dtype); std::isfinite(value)) squares += value * value;
    }
    if (injection == Injection::nan) break;
  }
  const double typical = std::sqrt(squares / static_cast<double>(samples_for(Injection::nan)[output].size()));
  Evaluator nudged = reference(injection, tolerance(group_) < 1e-6 ? 0x1p-46 : 0x1p-20);
  for (size_t i = 0; i < samples.size(); ++i) {
    const Value result = load_value(dtype, &results[i * element]);
    const double got = to_double(result, dtype);
    const double want = to_double(samples[i].expected, dtype);
    if (std::isnan(want) && !std::isnan(got)) return "it loses a NaN";
    const auto is_close = [&] {
      const double excess = std::abs(got - want) - tolerance(group_) * (std::abs(want) + typical) - underflow(dtype);
      // Terms that cancel leave a sum that is far smaller than their rounding. It moves as much when they do.
      return excess <= 0 || excess <= std::abs(nudged.at(group_.graph.outputs[output], samples[i].index).real - want);
    };
    // A code may come of a float that lies near a tie.
    const bool is_code = is_8bit_integer(dtype) && std::ranges::any_of(group_.graph.nodes, is_floating, &Node::dtype);
    const bool right = is_code               ? std::abs(got - want) <= 1
                       : !is_floating(dtype) ? result.whole == samples[i].expected.whole
                       : std::isfinite(want) ? is_close()
                                             : std::isnan(want) || got == want;
    if (!right) return cat("it gives ", got, " where the reference gives ", want);
  }
  return {};
}

}  // namespace rabbet::detail
