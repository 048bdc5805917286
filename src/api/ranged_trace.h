#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "api/segmented.h"
#include "api/trace.h"
#include "graph/symbols.h"
#include "passes/capacity.h"
#include "rabbet/explanation.h"

namespace rabbet::detail {

enum class AxisKind : std::uint8_t { fixed, free, cache };
using AxisKinds = std::vector<std::vector<AxisKind>>;  ///< By argument and axis.

/// One trace, and the lengths that it is proven for. It never changes once it is finished.
class RangedTrace {
 public:
  using Lengths = Symbols::Numbers;  ///< One for each symbol.

  /// Axes of one kind and size share a symbol. An empty one stays fixed, and so does a free one of size 1.
  RangedTrace(const std::vector<Tensor>& arguments, const AxisKinds& kinds, bool speculates);
  /// If the first axis is as long as the other two together, it needs no buckets of its own.
  void guard_sum(const std::array<LengthHints::Axis, 3>& axes);
  /// Without a graph for a function that runs in segments, and for a segment that computes nothing.
  void finish(std::optional<SizedGraph> graph, bool has_assumption);

  const Symbols& symbols() const { return *symbols_; }
  const Sizes& argument_shape(size_t i) const { return arguments_[i]; }
  const Sizes& result_shape(size_t i) const { return graph_->shapes[graph_->graph.outputs[i]]; }
  const SizedGraph* graph() const { return graph_.get(); }
  const std::vector<CacheLink>& caches() const { return caches_; }
  std::uint64_t id() const { return id_; }
  bool speculates() const { return speculates_; }
  bool has_assumption() const { return has_assumption_; }
  const std::vector<size_t>& free_symbols() const { return free_; }
  /// Whether it appends a few rows to a cache that attention reads: a decoder's step.
  bool is_step(const Lengths& lengths) const;
  /// The symbol of the caches' length, if they have one.
  std::optional<size_t> cache_symbol() const { return cache_symbol_; }

  struct Match {
    Lengths lengths;
    Symbols::Numbers values;
  };
  /// For arguments with the traced types and ranks. Nothing unless they pass the guards.
  std::optional<Match> match(const std::vector<Tensor>& arguments) const;
  /// Whether a plan for a range would be worth its copies. Small sizes have a plan each anyway.
  bool pays(const Match& match, const Target& target) const;
  /// The buckets that lengths fall in, by their upper ends.
  Lengths buckets(Lengths lengths) const;
  /// The largest lengths in those buckets that pass the guards.
  Lengths capacity(Lengths lengths) const;
  /// Whether each value is at most as large as at the capacity.
  bool fits(const Symbols::Numbers& values, const Symbols::Numbers& capacity) const;

  /// `why` is for those that nothing in the trace pinned, if they serve one size all the same.
  std::vector<FreeAxis> free_axes(const Lengths& capacity, const std::string& why = {}) const;

 private:
  struct Source {
    size_t argument;
    size_t axis;
  };

  bool has_large_convolutions(const Match& match) const;
  int64_t appended_rows(const Lengths& lengths) const;

  std::uint64_t id_;
  bool speculates_;
  bool has_assumption_ = false;
  bool attends_ = false;
  std::vector<Source> sources_;  ///< By symbol.
  std::shared_ptr<Symbols> symbols_;
  std::vector<Sizes> arguments_;
  std::unique_ptr<const SizedGraph> graph_;
  std::vector<CacheLink> caches_;
  std::vector<size_t> free_;
  std::optional<size_t> cache_symbol_;
  Polynomial appended_;
  Sizes extents_;  ///< The distinct sizes of the graph's axes that vary.
};

}  // namespace rabbet::detail
