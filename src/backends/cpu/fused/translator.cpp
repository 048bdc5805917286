#include "backends/cpu/fused/translator.h"

#include <algorithm>

#include "backends/cpu/fused/fetch.h"

namespace rabbet::detail::cpu {
namespace {

/// Memory that the caller wrapped may hold any byte for true, so bools are read as bytes and converted.
DType type_in_memory(DType dtype) { return dtype == DType::boolean ? DType::u8 : dtype; }

}  // namespace

Translator::Translator(const Group& group, TileInterpreter& interpreter)
    : group_(group),
      interpreter_(interpreter),
      rounded_(group.rounded_nodes()),
      input_tracks_(group.graph.inputs.size()) {
  const Graph& graph = group.graph;
  for (const NodeId id : graph.outputs)
    output_tracks_.push_back(interpreter.space.add(graph[id].shape, graph[id].strides));

  // What only a fetch reads need not broadcast to the space.
  std::vector<bool> loaded(graph.nodes.size());
  for (const NodeId id : graph.outputs) loaded[id] = true;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].role() == Role::fetch) {
      fetches_.emplace(id, make_fetch(group, graph[id], interpreter.space));
    } else {
      for (const NodeId operand : graph[id].operands) loaded[operand] = true;
    }
  }
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    if (loaded[graph.inputs[i]]) input_tracks_[i] = interpreter.space.add(group.input(i).shape, group.input(i).strides);
  }
}

Section Translator::begin_tiles(bool same_tile) {
  if (!same_tile) tile_values_.clear();
  on_lanes_ = false;
  return section_ = interpreter_.add_section();
}

Section Translator::begin_lanes(Steps steps) {
  lane_steps_ = steps;
  on_lanes_ = true;
  return section_ = interpreter_.add_section();
}

Register Translator::value(NodeId id) {
  if (!known().contains(id)) define(id, translate(id));
  return known().at(id);
}

Register Translator::value(NodeId id, DType as) {
  return convert(convert(value(id), compute_type(group_.graph[id].dtype)), as);
}

void Translator::define(NodeId id, Register reg) {
  const DType dtype = group_.graph[id].dtype;
  if (interpreter_[reg].dtype != dtype) reg = convert(reg, compute_type(dtype));
  known()[id] = rounded_[id] ? convert(reg, dtype) : reg;
}

Register Translator::convert(Register reg, DType to) {
  const DType from = interpreter_[reg].dtype;
  if (from == to) return reg;
  if (!conversions_.contains({reg, to})) conversions_[{reg, to}] = apply(conversion_loop(from, to), {reg}, to, 1);
  return conversions_.at({reg, to});
}

void Translator::store(size_t output) {
  const DType dtype = group_.output(output).dtype;
  Register reg = convert(value(group_.graph.outputs[output]), dtype);
  if (interpreter_[reg].section != section_ || interpreter_[reg].store)
    reg = add({[reg](const Frame& frame, const Tile&, void*) { return frame[reg]; }, {reg}, dtype});
  interpreter_[reg].store = {output, output_tracks_[output], rectangle_copy(size_of(dtype))};
}

Register Translator::translate(NodeId id) {
  const Node& node = group_.graph[id];
  if (node.is<Input>()) return load(id);
  if (node.is<Literal>()) {
    const auto fill = [word = node.as<Literal>().word, copy = rectangle_copy(size_of(node.dtype))](
                          const Frame&, const Tile& tile, void* to) {
      copy(to, {0, 1}, &word.bits, {}, 1, tile.size());
      return to;
    };
    return interpreter_.add(TileInterpreter::prologue, {fill, {}, node.dtype});
  }
  if (!on_lanes_ && lane_values_.contains(id)) {
    const Register lanes = lane_values_.at(id);
    const DType dtype = interpreter_[lanes].dtype;
    const auto spread = [lanes, steps = lane_steps_, copy = rectangle_copy(size_of(dtype))](
                            const Frame& frame, const Tile& tile, void* to) {
      copy(to, tile.dense(), frame[lanes], steps, tile.rows, tile.columns);
      return to;
    };
    return add({spread, {lanes}, dtype});
  }
  if (node.is<Elementwise>()) return elementwise(node);
  Instruction fetch = fetches_.at(id);
  fetch.dtype = type_in_memory(fetch.dtype);
  return add(std::move(fetch));
}

Register Translator::load(NodeId id) {
  const Node& node = group_.graph[id];
  const size_t input = group_.input_index(id);
  const Track track = input_tracks_[input];
  const auto bytes = static_cast<int64_t>(size_of(node.dtype));
  const auto read = [=, copy = rectangle_copy(bytes)](const Frame& frame, const Tile& tile, void* to) -> const void* {
    const Patch patch = frame.patch(track, tile);
    const void* from = advance(frame.input(input), patch.start * bytes);
    if (patch.is_dense(tile)) return from;
    copy(to, tile.dense(), from, patch.steps, tile.rows, tile.columns);
    return to;
  };
  const Space& space = interpreter_.space;
  const bool once = !on_lanes_ && space.is_invariant(track) && space.tile_count(space.loops()) > 1;
  const Section section = columns_ && space.follows_columns(track) ? *columns_ : section_;
  return interpreter_.add(once ? TileInterpreter::prologue : section, {read, {}, type_in_memory(node.dtype)});
}

Register Translator::apply(Loop loop, std::vector<Register> operands, DType result, int64_t cost) {
  const auto run = [loop, a = operands.front(), b = operands[operands.size() / 2], c = operands.back()](
                       const Frame& frame, const Tile& tile, void* to) {
    loop(frame[a], frame[b], frame[c], to, tile.size());
    return to;
  };
  const bool once = std::ranges::all_of(
      operands, [&](Register reg) { return interpreter_[reg].section == TileInterpreter::prologue; });
  return interpreter_.add(once ? TileInterpreter::prologue : section_,
                          {.run = run, .reads = std::move(operands), .dtype = result, .cost = cost});
}

Register Translator::elementwise(const Node& node) {
  const auto& op = node.as<Elementwise>();
  const DType type = compute_type(op.operand_type);
  const NodeId first = node.operands[0];
  if (op.fn == Fn::copy || op.fn == Fn::cast)
    return interpreter_[value(first)].dtype == node.dtype ? value(first) : value(first, type);

  const auto multiply = [&](Register a, Register b) {
    return apply(elementwise_loop(Fn::multiply, type), {a, b}, type, 1);
  };
  if (op.fn == Fn::pow) {
    // Exporters write squares and cubes this way, and the general function takes fifty times as long.
    const std::optional<double> exponent = group_.graph.literal_value(node.operands[1]);
    if (exponent == 2 || exponent == 3) {
      const Register base = value(first, type);
      return exponent == 2 ? multiply(base, base) : multiply(multiply(base, base), base);
    }
  }

  std::vector<Register> operands;
  operands.reserve(node.operands.size());
  for (const NodeId operand : node.operands) operands.push_back(value(operand, type));
  const int64_t cost = info_of(op.fn).domain == Domain::real ? 8 : 1;
  return apply(elementwise_loop(op.fn, type), std::move(operands), compute_type(node.dtype), cost);
}

}  // namespace rabbet::detail::cpu
