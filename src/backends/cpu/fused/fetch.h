// Instructions that find their elements in memory.
#pragma once

#include "backends/cpu/fused/tile_interpreter.h"
#include "backends/cpu/loops/range.h"
#include "graph/group.h"

namespace rabbet::detail::cpu {

/// For any fetch but a scatter, on tiles of at most `tile_elements` columns. Adds its tracks to the space.
Instruction make_fetch(const Group& group, const Node& node, Space& space);
Instruction make_pool(const Group& group, const Node& node, Space& space);

/// Wraps and checks the indices of a gather or a scatter.
class IndexRule {
 public:
  IndexRule(const Graph& graph, const Node& node, int64_t axis);

  int64_t operator()(int64_t index) const {
    if (index < least_ || index >= size_) refuse(index);
    return index < 0 ? index + size_ : index;
  }

 private:
  [[noreturn]] void refuse(int64_t index) const;

  std::string_view operation_;
  int64_t size_;
  DType dtype_;
  int64_t least_;
};

}  // namespace rabbet::detail::cpu
