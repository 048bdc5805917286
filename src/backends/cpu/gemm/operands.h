// A conv or a matmul as a batch of matrix products, whose operands are read a block at a time.
#pragma once

#include <memory>
#include <string>

#include "backends/cpu/loops/range.h"
#include "graph/group.h"

namespace rabbet::detail::cpu {

/// How a micro-kernel reads its operands.
struct BlockTypes {
  DType left;
  DType right;
  /// It takes this many steps of the depth at once, and so may read beyond the end of a row of a.
  int64_t run = 1;
};

/// For each item, c[m, n] = a[m, k] * b[k, n]. Blocks come converted to the micro-kernel's types.
class Operands {
 public:
  struct Block {
    const void* first;
    int64_t pitch;
  };

  virtual ~Operands() = default;
  /// A row-major block of a: where it lies, if `in_place`, else in `buffer`.
  virtual Block left(const void* a, int64_t item, Range rows, Range depth, void* buffer) const = 0;
  /// Copies a block of b into rows that lie `pitch` apart.
  virtual void right(const void* b, int64_t item, Range depth, Range columns, void* to, int64_t pitch) const = 0;

  int64_t items = 1;
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  bool in_place = false;
  /// How far each item's result lies from the last one's, among the rows and columns of the whole.
  int64_t item_rows = 0;
  int64_t item_columns = 0;
  /// 1 if all items share one b, `items` if each has its own, else 0.
  int64_t distinct_rights = 0;
  /// Tells apart the ways in which one tensor can be read as b.
  std::string reading;
};

/// Of a PackedMatMul, only a can be read.
std::shared_ptr<const Operands> operands_of(const Group& group, BlockTypes types);

}  // namespace rabbet::detail::cpu
