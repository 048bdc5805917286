// What the convolutions that run without tensor cores share, from sm_80 on.
#pragma once

#include "backends/cuda/codegen/device/cp_async.cuh"
#include "backends/cuda/codegen/device/warp.cuh"

/// How a filter slides along one axis.
struct Slide {
  int taps, stride, dilation;
};

/// As an epilogue counts its rows. A place beyond the image gives one within it.
template <class Params>
RABBET_INLINE Index epilogue_row(const Params& params, Index image, Index row, Index column) {
  const Index rows = Index(params.result_height), columns = Index(params.result_width);
  return (image * rows + lesser(row, rows - 1)) * columns + lesser(column, columns - 1);
}

template <class T>
RABBET_INLINE T* bytes_after(T* address, i64 bytes) {
  return (T*)((const char*)address + bytes);
}

/// Has the compiler work a value out here and keep it, rather than where it is used.
RABBET_INLINE void materialize(i32& value) { asm volatile("" : "+r"(value)); }
RABBET_INLINE void materialize(i64& value) { asm volatile("" : "+l"(value)); }

/// The same against ptxas, which would read special registers again in every turn of a loop. Warps must be whole.
RABBET_INLINE u32 materialized(u32 value) { return shfl_xor(value, 0); }
