// How a reduction's kernel walks its tensors, and how its threads share the rows.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "backends/cuda/generated/device/sizes.h"
#include "backends/cuda/generated/generate.h"

namespace rabbet::detail::cuda {

class ReductionLayout {
 public:
  ReductionLayout(const Group& group, bool several_passes, int processors, int column_blocks);

  /// The most threads that a block may have, whatever the sizes.
  int64_t thread_limit() const;
  std::vector<KernelSpec::Grid> launches() const;
  /// For the partial results of one reduction.
  size_t workspace_bytes() const;

  /// A gather of whole rows.
  struct Lookup {
    OperandLayout table;  ///< Its last stride is the one that an index counts.
    Strides indices;
  };

  std::map<NodeId, OperandLayout> operands;  ///< Over the kept axes, and then the reduced ones.
  std::map<NodeId, Lookup> lookups;
  Shape kept;  ///< In chunks, as is `reduced`.
  Shape reduced;
  int64_t length = 0;         ///< Of a row, in elements.
  int64_t vector_width = 1;   ///< The elements of a chunk.
  int64_t row_threads = 1;    ///< The threads that share a row, or a part of one.
  int64_t parts = 1;          ///< Of a row. If there are several, a second launch merges them.
  bool across_rows = false;   ///< A chunk's elements belong to neighbouring rows.
  bool resident = false;      ///< A row stays in registers from pass to pass.
  bool ragged = false;        ///< A row may end within a chunk.
  bool sums_columns = false;  ///< See `sums_columns` in generate.h.

 private:
  void choose_axes(bool finds_position);
  std::pair<LoopNest, LoopNest> coalesce_with_lookups(const Axes& kept_axes, const Axes& reduced_axes,
                                                      std::vector<Strides> strides);
  void choose_threads(int processors, int column_blocks);
  KernelSpec::Grid grid(ReductionPhase phase, int64_t sharing, int64_t row_parts) const;

  const Graph& graph_;
  Shape shape_;
  Shape row_shape_;
  bool several_passes_;
};

}  // namespace rabbet::detail::cuda
