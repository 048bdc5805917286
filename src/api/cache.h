// A KV cache that grows in place, while each of its states behaves as a tensor of its own.
//
// The states are the first rows of one Room, and a row that any of them holds is never written again. A state has no
// address: whatever needs one, such as a view, a write or an export, first gets the state a copy of its rows.
#pragma once

#include <atomic>
#include <memory>

#include "api/tensor_impl.h"

namespace rabbet::detail {

/// Row-major.
struct Room {
  BufferPtr buffer;
  Shape capacity;
  int64_t axis = 0;
  std::atomic<int64_t> filled = 0;

  /// Reserves the rows from `rows` up to `wanted`. False if another call has gone on from there.
  bool claim(int64_t rows, int64_t wanted) { return filled.compare_exchange_strong(rows, wanted); }
};

Tensor front_of(std::shared_ptr<Room> room, TensorSpec spec);
/// Null for any other tensor, and once it has its copy.
std::shared_ptr<Room> room_of(const Tensor& tensor);

}  // namespace rabbet::detail
