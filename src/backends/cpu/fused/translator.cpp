#include "backends/cpu/fused/translator.h"

#include <algorithm>

#include "backends/cpu/fused/fetch.h"

namespace rabbet::detail::cpu {
namespace {

/// Memory that the caller wrapped may hold any byte for true, so bools are read as bytes and converted.
DType type_in_memory(DType dtype) { return dtype == DType::boolean ? DType::u8 : dtype; }

}  // namespace

Translator::Translator(const Group& group, Program& program)
    : group_(group), program_(program), rounded_(group.rounded_nodes()), input_tracks_(group.graph.inputs.size()) {
  const Graph& graph = group.graph;
  for (const NodeId id : graph.outputs) output_tracks_.push_back(program.space.add(graph[id].shape, graph[id].strides));

  // What only a fetch reads need not broadcast to the space.
  std::vector<bool> loaded(graph.nodes.size());
  for (const NodeId id : graph.outputs) loaded[id] = true;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].role() == Role::fetch) {
      fetches_.emplace(id, make_fetch(group, graph[id], program.space));
    } else {
      for (const NodeId operand : graph[id].operands) loaded[operand] = true;
    }
  }
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    if (loaded[graph.inputs[i]]) input_tracks_[i] = program.space.add(group.input(i).shape, group.input(i).strides);
  }
}

Section Translator::begin_tiles(bool same_tile) {
  if (!same_tile) tile_values_.clear();
  on_lanes_ = false;
  return section_ = program_.add_section();
}

Section Translator::begin_lanes(Steps steps) {
  lane_steps_ = steps;
  on_lanes_ = true;
  return section_ = program_.add_section();
}

Slot Translator::value(NodeId id) {
  if (!known().contains(id)) define(id, translate(id));
  return known().at(id);
}

Slot Translator::value(NodeId id, DType as) {
  return convert(convert(value(id), compute_type(group_.graph[id].dtype)), as);
}

void Translator::define(NodeId id, Slot slot) {
  const DType dtype = group_.graph[id].dtype;
  if (program_[slot].dtype != dtype) slot = convert(slot, compute_type(dtype));
  known()[id] = rounded_[id] ? convert(slot, dtype) : slot;
}

Slot Translator::convert(Slot slot, DType to) {
  const DType from = program_[slot].dtype;
  if (from == to) return slot;
  if (!conversions_.contains({slot, to})) conversions_[{slot, to}] = apply(conversion_loop(from, to), {slot}, to, 1);
  return conversions_.at({slot, to});
}

void Translator::store(size_t output) {
  const DType dtype = group_.output(output).dtype;
  Slot slot = convert(value(group_.graph.outputs[output]), dtype);
  if (program_[slot].section != section_ || program_[slot].store) {
    slot = add({[slot](const Frame& frame, const Tile&, void*) { return frame[slot]; }, {slot}, dtype});
  }
  program_[slot].store = {output, output_tracks_[output], rectangle_copy(size_of(dtype))};
}

Slot Translator::translate(NodeId id) {
  const Node& node = group_.graph[id];
  if (node.is<Input>()) return load(id);
  if (node.is<Literal>()) {
    const auto fill = [word = node.as<Literal>().word, copy = rectangle_copy(size_of(node.dtype))](
                          const Frame&, const Tile& tile, void* to) {
      copy(to, {0, 1}, &word.bits, {}, 1, tile.size());
      return to;
    };
    return program_.add(Program::prologue, {fill, {}, node.dtype});
  }
  if (!on_lanes_ && lane_values_.contains(id)) {
    const Slot lanes = lane_values_.at(id);
    const DType dtype = program_[lanes].dtype;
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

Slot Translator::load(NodeId id) {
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
  const Space& space = program_.space;
  const bool once = !on_lanes_ && space.is_invariant(track) && space.tile_count(space.loops()) > 1;
  return program_.add(once ? Program::prologue : section_, {read, {}, type_in_memory(node.dtype)});
}

Slot Translator::apply(Loop loop, std::vector<Slot> operands, DType result, int64_t cost) {
  const auto run = [loop, a = operands.front(), b = operands[operands.size() / 2], c = operands.back()](
                       const Frame& frame, const Tile& tile, void* to) {
    loop(frame[a], frame[b], frame[c], to, tile.size());
    return to;
  };
  const bool once =
      std::ranges::all_of(operands, [&](Slot slot) { return program_[slot].section == Program::prologue; });
  return program_.add(once ? Program::prologue : section_,
                      {.run = run, .reads = std::move(operands), .dtype = result, .cost = cost});
}

Slot Translator::elementwise(const Node& node) {
  const auto& op = node.as<Elementwise>();
  const DType type = compute_type(op.operand_type);
  const NodeId first = node.operands[0];
  if (op.fn == Fn::copy || op.fn == Fn::cast) {
    return program_[value(first)].dtype == node.dtype ? value(first) : value(first, type);
  }

  const auto multiply = [&](Slot a, Slot b) { return apply(elementwise_loop(Fn::multiply, type), {a, b}, type, 1); };
  if (op.fn == Fn::pow) {
    // Exporters write squares and cubes this way, and the general function takes fifty times as long.
    const std::optional<double> exponent = group_.graph.literal_value(node.operands[1]);
    if (exponent == 2 || exponent == 3) {
      const Slot base = value(first, type);
      return exponent == 2 ? multiply(base, base) : multiply(multiply(base, base), base);
    }
  }

  std::vector<Slot> operands;
  operands.reserve(node.operands.size());
  for (const NodeId operand : node.operands) operands.push_back(value(operand, type));
  const int64_t cost = info_of(op.fn).domain == Domain::real ? 8 : 1;
  return apply(elementwise_loop(op.fn, type), std::move(operands), compute_type(node.dtype), cost);
}

}  // namespace rabbet::detail::cpu
