#pragma once

#include <map>

#include "backends/cpu/fused/tile_interpreter.h"
#include "graph/group.h"

namespace rabbet::detail::cpu {

/// Turns the inputs, literals, fetches and elementwise nodes of a group into instructions, as they are asked for.
class Translator {
 public:
  /// Adds the group's tracks to the interpreter's space, which must be cut before anything is translated.
  Translator(const Group& group, TileInterpreter& interpreter);

  /// Adds a section for the inputs that are the same in every row, such as a bias. The caller runs it on the tallest
  /// of the tiles that share their columns, before any of them.
  Section hoist_columns() { return *(columns_ = interpreter_.add_section()); }
  /// Starts a section that runs on whole tiles. If `same_tile`, the last such section's values are still good.
  Section begin_tiles(bool same_tile = false);
  /// Starts a section that runs on one value for each lane of a reduction. Tiles read those with `steps`.
  Section begin_lanes(Steps steps);

  /// A node in whichever type it comes, translated if it has not been.
  Register value(NodeId id);
  Register value(NodeId id, DType as);
  Register convert(Register reg, DType to);
  /// Gives the value of a node that the caller translates itself.
  void define(NodeId id, Register reg);
  void store(size_t output);
  /// Adds to the current section.
  Register add(Instruction instruction) { return interpreter_.add(section_, std::move(instruction)); }

 private:
  using Values = std::map<NodeId, Register>;

  Values& known() { return on_lanes_ ? lane_values_ : tile_values_; }
  Register translate(NodeId id);
  Register load(NodeId id);
  Register apply(Loop loop, std::vector<Register> operands, DType result, int64_t cost);
  Register elementwise(const Node& node);

  const Group& group_;
  TileInterpreter& interpreter_;
  std::vector<bool> rounded_;
  std::vector<Track> input_tracks_;
  std::vector<Track> output_tracks_;
  std::map<NodeId, Instruction> fetches_;

  Section section_ = TileInterpreter::prologue;
  std::optional<Section> columns_;
  bool on_lanes_ = false;
  Steps lane_steps_;
  Values lane_values_;
  Values tile_values_;
  std::map<std::pair<Register, DType>, Register> conversions_;
};

}  // namespace rabbet::detail::cpu
