#pragma once

#include <map>

#include "backends/cpu/fused/program.h"
#include "graph/group.h"

namespace rabbet::detail::cpu {

/// Turns the inputs, literals, fetches and elementwise nodes of a group into instructions, as they are asked for.
class Translator {
 public:
  /// Adds the group's tracks to the program's space, which must be cut before anything is translated.
  Translator(const Group& group, Program& program);

  /// Starts a section that runs on whole tiles. If `same_tile`, the last such section's values are still good.
  Section begin_tiles(bool same_tile = false);
  /// Starts a section that runs on one value for each lane of a reduction. Tiles read those with `steps`.
  Section begin_lanes(Steps steps);

  /// A node in whichever type it comes, translated if it has not been.
  Slot value(NodeId id);
  Slot value(NodeId id, DType as);
  Slot convert(Slot slot, DType to);
  /// Gives the value of a node that the caller translates itself.
  void define(NodeId id, Slot slot);
  void store(size_t output);
  /// Adds to the current section.
  Slot add(Instruction instruction) { return program_.add(section_, std::move(instruction)); }

 private:
  using Values = std::map<NodeId, Slot>;

  Values& known() { return on_lanes_ ? lane_values_ : tile_values_; }
  Slot translate(NodeId id);
  Slot load(NodeId id);
  Slot apply(Loop loop, std::vector<Slot> operands, DType result, int64_t cost);
  Slot elementwise(const Node& node);

  const Group& group_;
  Program& program_;
  std::vector<bool> rounded_;
  std::vector<Track> input_tracks_;
  std::vector<Track> output_tracks_;
  std::map<NodeId, Instruction> fetches_;

  Section section_ = Program::prologue;
  bool on_lanes_ = false;
  Steps lane_steps_;
  Values lane_values_;
  Values tile_values_;
  std::map<std::pair<Slot, DType>, Slot> conversions_;
};

}  // namespace rabbet::detail::cpu
