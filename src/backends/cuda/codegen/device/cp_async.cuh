// Copies to shared memory that pass through no register, from sm_80 on.
#pragma once

#include "backends/cuda/codegen/device/params.h"

/// Starts a copy of 4, 8 or 16 bytes to shared memory, or of zeros. A condition costs less here than around it.
/// Only 16 bytes can pass the L1 cache by.
template <int Bytes, bool IsReread = (Bytes < 16)>
RABBET_INLINE void cp_async(u32 to, const void* from, bool real, bool wanted = true) {
#define COPY(cache)                                                                       \
  asm volatile(                                                                           \
      "{ .reg .pred zeros, wanted; setp.eq.u32 zeros, %3, 0; setp.ne.u32 wanted, %4, 0; " \
      "@wanted cp.async." cache ".shared.global [%0], [%1], %2, zeros; }"                 \
      :                                                                                   \
      : "r"(to), "l"(from), "n"(Bytes), "r"(u32(real)), "r"(u32(wanted))                  \
      : "memory")
  if constexpr (IsReread)
    COPY("ca");
  else
    COPY("cg");
#undef COPY
}

/// Commits a group of this thread's copies. It may be empty.
RABBET_INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for this thread's copies, except for the latest groups.
template <int Pending>
RABBET_INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}
