#pragma once

#include "backends/cuda/codegen/writer.h"
#include "backends/cuda/hopper/device/params.h"

namespace rabbet::detail::cuda::hopper {

/// The leading axes of attention's operands, as its kernels see them.
constexpr size_t head_axes = 3;

/// `strides` are over the `heads`, and then the rows and the columns of each `matrix`.
inline void bind_heads(Writer& writer, AttentionOperand& to, NodeId id, const Shape& heads, const Strides& strides,
                       std::pair<int64_t, int64_t> matrix, int64_t box_rows) {
  const auto [rows, columns] = matrix;
  TensorMapSpec map{{columns, rows}, {rows > 1 ? strides[head_axes] : columns}, box_rows};
  for (size_t axis = head_axes; axis-- > 0;) {
    to.varies[axis] = strides[axis] != 0;
    map.sizes.push_back(strides[axis] != 0 ? heads[axis] : 1);
    map.strides.push_back(strides[axis] != 0 ? strides[axis] : columns);
  }
  writer.bind(to.map, id, map);
}

}  // namespace rabbet::detail::cuda::hopper
