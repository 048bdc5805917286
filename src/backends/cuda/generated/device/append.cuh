// Writes new rows into a cache, from a start that lies in device memory.
#pragma once

#include "backends/cuda/codegen/device/params.h"

template <class T, int Rank>
struct Append {
  IndexSpace<Rank> space;
  Operand<const T, Rank> rows;
  Operand<T, Rank> cache;
  const i64* start;
  i64 row_stride;

  RABBET_INLINE void operator()() const {
    const Index position = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    if (position >= space.count) return;
    const Coords<Rank> at = space.coords(position);
    cache.address(at)[*start * row_stride] = *rows.address(at);
  }
};
