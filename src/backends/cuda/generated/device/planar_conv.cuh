// What the convolutions that run without tensor cores share, from sm_80 on.
#pragma once

#include "backends/cuda/generated/device/base.cuh"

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

/// 0 <= i < end, in one comparison.
RABBET_INLINE bool is_below(int i, int end) { return u32(i) < u32(end); }
RABBET_INLINE bool is_below(i64 i, i64 end) { return u64(i) < u64(end); }

/// Has the compiler work a value out here and keep it, rather than where it is used.
RABBET_INLINE void settle(i32& value) { asm volatile("" : "+r"(value)); }
RABBET_INLINE void settle(i64& value) { asm volatile("" : "+l"(value)); }

/// The same against ptxas, which would read special registers again in every turn of a loop. Warps must be whole.
RABBET_INLINE u32 kept(u32 value) { return __shfl_xor_sync(~0u, value, 0); }

/// Starts a copy of 4, 8 or 16 bytes to shared memory, or of zeros. A condition costs less here than around it.
template <int Bytes>
RABBET_INLINE void start_copy(u32 to, const void* from, bool real, bool wanted = true) {
#define COPY(cache)                                                                       \
  asm volatile(                                                                           \
      "{ .reg .pred zeros, wanted; setp.eq.u32 zeros, %3, 0; setp.ne.u32 wanted, %4, 0; " \
      "@wanted cp.async." cache ".shared.global [%0], [%1], %2, zeros; }"                 \
      :                                                                                   \
      : "r"(to), "l"(from), "n"(Bytes), "r"(u32(real)), "r"(u32(wanted))                  \
      : "memory")
  if constexpr (Bytes == 16)
    COPY("cg");
  else
    COPY("ca");
#undef COPY
}

/// Closes a batch of this thread's copies. It may be empty.
RABBET_INLINE void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for the whole block's copies, except for the latest batches.
template <int Latest>
RABBET_INLINE void await_copies_except() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Latest) : "memory");
  __syncthreads();
}
