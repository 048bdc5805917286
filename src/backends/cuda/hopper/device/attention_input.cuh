#pragma once

#include "backends/cuda/codegen/device/tma.cuh"
#include "backends/cuda/hopper/device/params.h"

/// Some rows of one head, in boxes of 64 columns.
template <u32 Boxes>
RABBET_INLINE void load_boxes(const AttentionOperand& from, u32 to, u32 box_bytes, Mbarrier full, const Coords<4>& head,
                              u32 row) {
  const Array<u32, 3> at{head[0] * from.varies[0], head[1] * from.varies[1], head[2] * from.varies[2]};
  UNROLL for (u32 i = 0; i < Boxes; ++i)
      cp_async_bulk_tensor(to + i * box_bytes, from.map, at, row, i * box_columns, full);
}
