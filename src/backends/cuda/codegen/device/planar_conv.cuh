// What the convolutions that run without tensor cores share, from sm_80 on.
#pragma once

#include "backends/cuda/codegen/device/async_copy.cuh"
#include "backends/cuda/codegen/device/warp.cuh"

/// How a filter slides along one axis.
struct Slide {
  int taps, stride, dilation;
};

/// A convolution's tensors and sizes. Strides are over images, rows, columns and channels.
template <class T, class Result>
struct Planes {
  Operand<const T, 4> input;
  const T* weights;
  Operand<Result, 4> result;
  i64 height, width, result_height, result_width, rows_before, columns_before, filters;

  /// As an epilogue counts its rows. A place beyond the image gives one within it.
  RABBET_INLINE Index pixel(Index image, Index row, Index column) const {
    const Index rows = Index(result_height), columns = Index(result_width);
    return (image * rows + lesser(row, rows - 1)) * columns + lesser(column, columns - 1);
  }
};

template <class T>
RABBET_INLINE T* bytes_after(T* address, i64 bytes) {
  return (T*)((const char*)address + bytes);
}

/// Has the compiler work a value out here and keep it, rather than where it is used.
RABBET_INLINE void settle(i32& value) { asm volatile("" : "+r"(value)); }
RABBET_INLINE void settle(i64& value) { asm volatile("" : "+l"(value)); }

/// The same against ptxas, which would read special registers again in every turn of a loop. Warps must be whole.
RABBET_INLINE u32 kept(u32 value) { return from_partner(value, 0); }
