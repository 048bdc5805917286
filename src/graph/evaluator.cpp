#include "graph/evaluator.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <numbers>
#include <numeric>
#include <utility>

#include "core/text.h"
#include "graph/recurrence.h"
#include "graph/scalar_math.h"
#include "graph/shape_rules.h"

namespace rabbet::detail {
namespace {

template <class Function>
Value apply_as(DType type, Value a, Value b, Value c) {
  return with_type(type, [&]<class Element>(Element) -> Value {
    using T = std::conditional_t<std::is_integral_v<Element>, Element, double>;
    if constexpr (!Function::template takes<T>) {
      return {};
    } else if constexpr (std::is_integral_v<T>) {
      return {.whole = static_cast<int64_t>(+Function::apply(T(a.whole), T(b.whole), T(c.whole)))};
    } else if constexpr (std::is_same_v<decltype(Function::apply(T())), bool>) {
      return {.whole = static_cast<int64_t>(Function::apply(a.real, b.real, c.real))};
    } else {
      return {.real = static_cast<double>(Function::apply(a.real, b.real, c.real))};
    }
  });
}

bool is_nan(Value value, DType type) { return is_floating(type) && std::isnan(value.real); }

/// The order of sorting: NaN comes last.
bool precedes(Value a, Value b, DType type) {
  return !is_nan(a, type) && (is_nan(b, type) || apply_fn(Fn::less, type, a, b).whole != 0);
}

Fn combiner_of(Reduction kind) {
  constexpr std::array combiners{Fn::add,  Fn::multiply, Fn::minimum,    Fn::maximum,
                                 Fn::less, Fn::greater,  Fn::logical_or, Fn::logical_and};
  return combiners.at(static_cast<size_t>(kind));
}

}  // namespace

Value apply_fn(Fn fn, DType type, Value a, Value b, Value c) {
  static constexpr std::array table{
#define RABBET_OP(name, ...) &apply_as<math::name##_op>,
#include "graph/elementwise.def"
#undef RABBET_OP
  };
  return table[static_cast<size_t>(fn)](type, a, b, c);
}

Evaluator::Evaluator(const Group& group, Reader read)
    : graph_(group.graph), read_(std::move(read)), rounded_(group.rounded_nodes()), states_(graph_.nodes.size()) {
  for (NodeId id = 0; id < graph_.size(); ++id) {
    const Node& node = graph_[id];
    const Strides strides = node.is<Input>() ? node.strides : row_major_strides(node.shape);
    states_[id].strides = broadcast_strides(node.shape, strides, node.shape.size());
    states_[id].input = group.input_index(id);
  }
}

Evaluator::Index Evaluator::index_at(int64_t position, const Shape& shape) {
  Index index{};
  for (size_t axis = shape.size(); axis-- > 0; position /= shape[axis]) index[axis] = position % shape[axis];
  return index;
}

int64_t Evaluator::offset_of(const Index& index, const Strides& strides) {
  return std::inner_product(strides.begin(), strides.end(), index.begin(), int64_t{0});
}

Value Evaluator::at(NodeId id, const Index& index) {
  const Node& node = graph_[id];
  State& state = states_[id];
  const int64_t position = offset_of(index, state.strides);
  if (node.is<Input>()) return read(id, position);
  if (position != state.last_position) {
    const DType stored = rounded_[id] ? node.dtype : compute_type(node.dtype);
    state.last_value = convert_value(compute(id, index), node.dtype, stored);
    state.last_position = position;
  }
  return state.last_value;
}

Value Evaluator::read(NodeId id, int64_t offset) {
  State& state = states_[id];
  if (graph_[id].is<Input>()) return read_(state.input, offset);
  if (const auto found = state.known.find(offset); found != state.known.end()) return found->second;
  const Value value = at(id, index_at(offset, graph_[id].shape));
  return state.known[offset] = value;
}

Value Evaluator::operand(const Node& reader, size_t i, const Index& index, DType as) {
  const Node& source = graph_.operand(reader, i);
  // Clearing an Index costs more than most operations do.
  if (source.shape.empty() || source.shape.size() == reader.shape.size())
    return convert_value(at(reader.operands[i], index), source.dtype, compute_type(as));
  Index aligned{};
  std::copy_n(index.begin() + (reader.shape.size() - source.shape.size()), source.shape.size(), aligned.begin());
  return convert_value(at(reader.operands[i], aligned), source.dtype, compute_type(as));
}

int64_t Evaluator::position_along(const Node& reader, const Index& index, int64_t axis) {
  const int64_t size = graph_.operand(reader, 0).shape[axis];
  const int64_t position = operand(reader, 1, index, DType::i64).whole;
  const DType dtype = graph_.operand(reader, 1).dtype;
  const int64_t least = is_signed_integer(dtype) ? -size : 0;
  if (position < least || position >= size) refuse_index(name_of(reader.op), position, dtype, size);
  return position < 0 ? position + size : position;
}

Value Evaluator::compute(NodeId id, const Index& index) {
  const Node& node = graph_[id];
  if (node.is<Literal>()) return node.as<Literal>().word.value(node.dtype);
  if (node.is<Iota>()) return {.whole = offset_of(index, states_[id].strides)};
  if (node.is<Elementwise>()) return elementwise(node, index);
  if (node.is<Gather>()) {
    Index source = index;
    source[node.as<Gather>().axis] = position_along(node, index, node.as<Gather>().axis);
    return at(node.operands[0], source);
  }
  if (node.is<Reshape>())
    return at(node.operands[0], index_at(offset_of(index, states_[id].strides), graph_.operand(node, 0).shape));
  if (node.is<Permute>()) return permute(node, index);
  if (node.is<Broadcast>()) return operand(node, 0, index, node.dtype);
  if (const auto* slice = std::get_if<Slice>(&node.op)) {
    Index source = index;
    source[slice->axis] = slice->start + (slice->count > 1 ? slice->step * index[slice->axis] : 0);
    return at(node.operands[0], source);
  }
  if (node.is<Scatter>()) return scatter(node, index);
  if (node.is<Concat>()) return concat(node, index);
  if (node.is<Append>()) return append(node, index);
  if (node.is<Pad>()) return pad(node, index);
  if (node.is<Pool>()) return pool(node, index);
  if (node.is<PoolPosition>()) return pool_position(node, index);
  if (node.is<Unpool>()) return unpool(node, index);
  if (node.is<ConvWeightGradient>()) return conv_weight_gradient(node, index);
  if (node.is<MatMul>()) return matmul(node, index);
  if (node.is<Conv>()) return conv(node, index);
  if (node.is<PackedMatMul>()) return packed_matmul(node, index);
  if (node.is<Unpack>()) return {.real = weight(node, 0, node.as<Unpack>().format, index[0], index[1])};
  if (node.is<Fft>()) return fft(node, index);

  auto& known = states_[id].known;
  const int64_t position = offset_of(index, states_[id].strides);
  if (!known.contains(position)) {
    if (node.is<Reduce>()) known[position] = reduce(node, index);
    if (node.is<Scan>()) scan_lane(id, index);
    if (node.is<ArgSort>()) sort_lane(id, index);
    if (node.is<Attention>()) attend_row(id, index);
    if (node.is<Recurrence>()) recur_row(id, index[1], index[2]);
  }
  return known.at(position);
}

Value Evaluator::elementwise(const Node& node, const Index& index) {
  const auto& op = node.as<Elementwise>();
  std::array<Value, 3> values{};
  for (size_t i = 0; i < node.operands.size(); ++i) values.at(i) = operand(node, i, index, op.operand_type);
  return apply_fn(op.fn, compute_type(op.operand_type), values[0], values[1], values[2]);
}

Value Evaluator::reduce(const Node& node, Index index) {
  const auto& op = node.as<Reduce>();
  const DType type = compute_type(op.operand_type);
  const Shape sizes = permuted(graph_.operand(node, 0).shape, op.axes);
  const bool wants_position = op.kind == Reduction::argmin || op.kind == Reduction::argmax;
  Index step{};
  Value result;
  int64_t position = 0;
  int64_t best = 0;
  do {
    for (size_t i = 0; i < op.axes.size(); ++i) index[op.axes[i]] = step[i];
    const Value value = operand(node, 0, index, type);
    const Value combined = apply_fn(combiner_of(op.kind), type, value, result);
    if (position == 0 || (wants_position && !is_nan(result, type) && (is_nan(value, type) || combined.whole != 0))) {
      result = value;
      best = position;
    } else if (!wants_position) {
      result = combined;
    }
    ++position;
  } while (next_index(step, sizes));
  return wants_position ? Value{.whole = best} : result;
}

void Evaluator::scan_lane(NodeId id, Index index) {
  const Node& node = graph_[id];
  const auto& op = node.as<Scan>();
  Value sum;
  for (index[op.axis] = 0; index[op.axis] < node.shape[op.axis]; ++index[op.axis]) {
    sum = apply_fn(Fn::add, compute_type(op.operand_type), sum, operand(node, 0, index, op.operand_type));
    states_[id].known[offset_of(index, states_[id].strides)] = sum;
  }
}

void Evaluator::sort_lane(NodeId id, Index index) {
  const Node& node = graph_[id];
  const auto& op = node.as<ArgSort>();
  const DType type = compute_type(graph_.operand(node, 0).dtype);
  std::vector<Value> values;
  for (index[op.axis] = 0; index[op.axis] < node.shape[op.axis]; ++index[op.axis])
    values.push_back(at(node.operands[0], index));
  Axes order = row_major_order(values.size());
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
    return op.descending ? precedes(values[b], values[a], type) : precedes(values[a], values[b], type);
  });
  for (index[op.axis] = 0; index[op.axis] < node.shape[op.axis]; ++index[op.axis])
    states_[id].known[offset_of(index, states_[id].strides)] = {.whole = order[index[op.axis]]};
}

Value Evaluator::permute(const Node& node, const Index& index) {
  const Axes& order = node.as<Permute>().order;
  Index source{};
  for (size_t axis = 0; axis < order.size(); ++axis) source[order[axis]] = index[axis];
  return at(node.operands[0], source);
}

Value Evaluator::scatter(const Node& node, const Index& index) {
  const auto& op = node.as<Scatter>();
  constexpr std::array combiners{Fn::copy, Fn::add, Fn::multiply, Fn::minimum, Fn::maximum};
  Value result = at(node.operands[0], index);
  Index source = index;
  for (source[op.axis] = 0; source[op.axis] < graph_.operand(node, 1).shape[op.axis]; ++source[op.axis]) {
    if (position_along(node, source, op.axis) != index[op.axis]) continue;
    const Value update = operand(node, 2, source, node.dtype);
    result = apply_fn(combiners.at(static_cast<size_t>(op.mode)), compute_type(node.dtype), update, result);
  }
  return result;
}

Value Evaluator::concat(const Node& node, Index index) {
  const int64_t axis = node.as<Concat>().axis;
  size_t part = 0;
  while (index[axis] >= graph_.operand(node, part).shape[axis]) index[axis] -= graph_.operand(node, part++).shape[axis];
  return operand(node, part, index, node.dtype);
}

Value Evaluator::append(const Node& node, Index index) {
  const int64_t axis = node.as<Append>().axis;
  const int64_t row = index[axis] - at(node.operands[2], {}).whole;
  if (row < 0 || row >= graph_.operand(node, 1).shape[axis]) return at(node.operands[0], index);
  index[axis] = row;
  return at(node.operands[1], index);
}

Value Evaluator::pad(const Node& node, Index index) {
  const auto& op = node.as<Pad>();
  for (size_t axis = 0; axis < node.shape.size(); ++axis) {
    index[axis] = padded_source(index[axis] - op.before[axis], graph_.operand(node, 0).shape[axis], op.mode);
    if (index[axis] < 0) return operand(node, 1, {}, node.dtype);
  }
  return at(node.operands[0], index);
}

Value Evaluator::pool(const Node& node, const Index& index) {
  const auto& op = node.as<Pool>();
  const Shape& image = graph_.operand(node, 0).shape;
  const bool is_max = op.kind == Pooling::max;
  Value result = is_max ? lowest_value(node.dtype) : Value{};
  int64_t cells = 0;
  Index tap{};
  do {
    Index source = index;
    bool inside = true;
    bool inside_padding = true;
    for (size_t i = 0; i < op.size.size(); ++i) {
      const int64_t position =
          index[i + 2] * op.window.stride[i] + tap[i] * op.window.dilation[i] - op.window.before[i];
      inside = inside && position >= 0 && position < image[i + 2];
      inside_padding = inside_padding && position < image[i + 2] + op.window.after[i];
      source[i + 2] = position;
    }
    if (op.kind == Pooling::padded_average ? inside_padding : inside) ++cells;
    if (inside)
      result = apply_fn(is_max ? Fn::maximum : Fn::add, compute_type(node.dtype), result, at(node.operands[0], source));
  } while (next_index(tap, op.size));
  return is_max ? result : Value{.real = result.real / static_cast<double>(cells)};
}

Value Evaluator::dot(const Node& node, Value sum, int64_t count, std::array<int64_t, 2> offsets,
                     std::array<int64_t, 2> steps) {
  const bool floating = is_floating(node.dtype);
  for (int64_t i = 0; i < count; ++i) {
    const Value a = read(node.operands[0], offsets[0] + i * steps[0]);
    const Value b = read(node.operands[1], offsets[1] + i * steps[1]);
    sum = floating ? Value{.real = sum.real + a.real * b.real} : Value{.whole = sum.whole + a.whole * b.whole};
  }
  return sum;
}

Value Evaluator::matmul(const Node& node, const Index& index) {
  const size_t rank = node.shape.size();
  const Node& a = graph_.operand(node, 0);
  const Node& b = graph_.operand(node, 1);
  Strides a_strides = broadcast_strides(a.shape, states_[node.operands[0]].strides, rank);
  Strides b_strides = broadcast_strides(b.shape, states_[node.operands[1]].strides, rank);
  const std::array steps{std::exchange(a_strides[rank - 1], 0), std::exchange(b_strides[rank - 2], 0)};
  return dot(node, {}, a.shape.back(), {offset_of(index, a_strides), offset_of(index, b_strides)}, steps);
}

double Evaluator::weight(const Node& node, size_t first, BlockFormat format, int64_t row, int64_t k) {
  const int64_t bit = k % format.block * format.bits;
  const Index place{row, k / format.block, bit / 8};
  const auto number = [&](size_t i) { return to_double(at(node.operands[i], place), graph_.operand(node, i).dtype); };
  const int64_t code = at(node.operands[first], place).whole >> (bit % 8) & ((1 << format.bits) - 1);
  const double zero = node.operands.size() > first + 2 ? number(first + 2) : 1 << (format.bits - 1);
  return (static_cast<double>(code) - zero) * number(first + 1);
}

Value Evaluator::packed_matmul(const Node& node, Index index) {
  int64_t& k = index[node.shape.size() - 1];
  const int64_t column = node.shape.back() > 1 ? k : 0;
  double sum = 0;
  for (k = 0; k < graph_.operand(node, 0).shape.back(); ++k)
    sum += at(node.operands[0], index).real * weight(node, 1, node.as<PackedMatMul>().format, column, k);
  return {.real = sum};
}

void Evaluator::attend_row(NodeId id, Index index) {
  const Node& node = graph_[id];
  const auto& op = node.as<Attention>();
  const size_t rows = node.shape.size() - 2;
  const size_t columns = rows + 1;
  const auto offset = [&](size_t i, int64_t row, int64_t column) {
    Index place = index;
    place[rows] = row;
    place[columns] = column;
    return offset_of(place, states_[node.operands[i]].strides);
  };
  const Node& k = graph_.operand(node, 1);
  const std::array steps{states_[node.operands[0]].strides[columns], states_[node.operands[1]].strides[columns]};
  std::vector<double> weights(op.has_count ? at(node.key_count(), {}).whole : k.shape[rows]);
  for (int64_t key = 0; key < std::ssize(weights); ++key) {
    weights[key] =
        op.scale * dot(node, {}, k.shape[columns], {offset(0, index[rows], 0), offset(1, key, 0)}, steps).real;
    if (node.bias() == no_node) continue;
    const double bias = read(node.operands[3], offset(3, index[rows], key)).real;
    weights[key] = op.bias_fills && bias <= math::hiding_bias ? bias : static_cast<float>(weights[key] + bias);
  }
  const double largest = std::ranges::max(weights);
  double total = 0;
  for (double& weight : weights) total += weight = std::exp(weight - largest);
  for (index[columns] = 0; index[columns] < node.shape[columns]; ++index[columns]) {
    double sum = 0;
    for (int64_t key = 0; key < std::ssize(weights); ++key)
      sum += weights[key] * read(node.operands[2], offset(2, key, index[columns])).real;
    states_[id].known[offset_of(index, states_[id].strides)] = {
        .real = op.zero_for_nan && std::isnan(total) ? 0 : sum / total};
  }
}

void Evaluator::recur_row(NodeId id, int64_t row, int64_t direction) {
  const Node& node = graph_[id];
  const auto& op = node.as<Recurrence>();
  const RecurrenceSizes sizes(graph_, node);
  const int64_t steps = sizes.steps;
  const int64_t gates = sizes.gates;
  const int64_t size = sizes.size;
  const int64_t count = sizes.states;
  const auto operand_at = [&](size_t i, const Index& index) { return at(node.operands[i], index); };
  const auto give = [&](int64_t place, const std::vector<Value>& values, int64_t state) {
    for (int64_t unit = 0; unit < size; ++unit)
      states_[id].known[offset_of({place, row, direction, unit}, states_[id].strides)] = values[state * size + unit];
  };
  std::vector<Value> states;
  for (int64_t i = 0; i < count * size; ++i) states.push_back(operand_at(2, {i / size, row, direction, i % size}));
  const int64_t length = std::clamp<int64_t>(operand_at(3, {row}).whole, 0, steps);
  for (int64_t step = 0; step < length; ++step) {
    const int64_t time = op.backward != (direction == 1) ? length - 1 - step : step;
    const std::vector<Value> before = states;
    for (int64_t unit = 0; unit < size; ++unit) {
      Evaluator cell(*op.cell, [&](size_t input, int64_t /*offset*/) {
        const auto i = static_cast<int64_t>(input);
        if (i < gates) return operand_at(0, {time, row, direction, i, unit});
        if (i >= 2 * gates) return before[(i - 2 * gates) * size + unit];
        Value sum;
        for (int64_t k = 0; k < size; ++k)
          sum.real += before[k].real * operand_at(1, {direction, i - gates, unit, k}).real;
        return sum;
      });
      for (int64_t i = 0; i < count; ++i) states[i * size + unit] = cell.at(op.cell->graph.outputs[i], {});
    }
    give(count + time, states, 0);
  }
  for (int64_t time = length; time < steps; ++time) give(count + time, std::vector<Value>(size), 0);
  for (int64_t i = 0; i < count; ++i) give(i, states, i);
}

Value Evaluator::fft(const Node& node, Index index) {
  const Shape& shape = graph_.operand(node, 0).shape;
  const size_t axis = shape.size() - 2;
  const int64_t length = shape[axis];
  const int64_t bin = index[axis];
  const bool is_imaginary = index[axis + 1] == 1;
  const double step = (node.as<Fft>().inverse ? 2 : -2) * std::numbers::pi / static_cast<double>(length);
  std::complex<double> sum;
  for (index[axis] = 0; index[axis] < length; ++index[axis]) {
    std::array<double, 2> parts{};
    for (index[axis + 1] = 0; index[axis + 1] < shape.back(); ++index[axis + 1])
      parts.at(index[axis + 1]) = at(node.operands[0], index).real;
    sum += std::complex(parts[0], parts[1]) * std::polar(1.0, step * static_cast<double>(index[axis] * bin % length));
  }
  return {.real = is_imaginary ? sum.imag() : sum.real()};
}

Value Evaluator::conv(const Node& node, const Index& index) {
  const auto& op = node.as<Conv>();
  const Node& x = graph_.operand(node, 0);
  const Node& w = graph_.operand(node, 1);
  const Strides& x_strides = states_[node.operands[0]].strides;
  const Strides& w_strides = states_[node.operands[1]].strides;
  const int64_t in_per_group = x.shape[1] / op.groups;
  const int64_t out_per_group = node.shape[1] / op.groups;
  const int64_t first_channel = index[1] / out_per_group * in_per_group;
  const auto filter = std::span(w.shape).subspan(2);

  Index source{index[0], first_channel};
  Index tap = op.transposed ? Index{first_channel, index[1] % out_per_group} : Index{index[1], 0};
  Value sum;
  do {
    bool inside = true;
    for (size_t i = 0; i < filter.size(); ++i) {
      const int64_t shift = tap[i + 2] * op.window.dilation[i] - op.window.before[i];
      const int64_t stride = op.window.stride[i];
      source[i + 2] = op.transposed ? (index[i + 2] - shift) / stride : index[i + 2] * stride + shift;
      inside = inside && source[i + 2] >= 0 && source[i + 2] < x.shape[i + 2] &&
               (!op.transposed || (index[i + 2] - shift) % stride == 0);
    }
    if (inside) {
      sum = dot(node, sum, in_per_group, {offset_of(source, x_strides), offset_of(tap, w_strides)},
                {x_strides[1], w_strides[op.transposed ? 0 : 1]});
    }
  } while (next_index(std::span(tap).subspan(2), filter));
  return sum;
}

}  // namespace rabbet::detail
