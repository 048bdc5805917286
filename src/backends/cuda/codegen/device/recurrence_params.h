// What the persistent and the stepwise recurrence are given.
#pragma once

#include "backends/cuda/codegen/device/params.h"

namespace rabbet::detail::cuda {

/// See Recurrence in graph/ops.h.
template <class T = void, class State = void>
struct RecurrenceParams {
  const T* inputs;
  const T* weights;
  const State* states;
  const int64_t* lengths;
  T* result;
  int steps, batch, directions, size;
  bool backward;

#ifdef __CUDACC__
  RABBET_INLINE int length(int row) const { return row < batch ? min(max(lengths[row], i64(0)), i64(steps)) : 0; }
  RABBET_INLINE bool goes_backward(int direction) const { return backward != (direction == 1); }
  /// Counts the runs of `size` states or results, or of the inputs of all gates, that lie before this one.
  RABBET_INLINE Index run(int place, int row, int direction) const {
    return (Index(place) * batch + row) * directions + direction;
  }
#endif
};

}  // namespace rabbet::detail::cuda
