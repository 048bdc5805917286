// How the warps of a CTA, and the CTAs of a cluster, wait for each other and for TMA, from sm_90 on.
// Addresses in shared memory are 32-bit numbers throughout.
#pragma once

#include "backends/cuda/codegen/device/warp.cuh"

/// True in one lane of a warp, and always the same one.
RABBET_INLINE bool elect_sync() {
  u32 yes;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(yes));
  return yes;
}

/// The same address in another CTA's shared memory.
RABBET_INLINE u32 mapa(u32 rank, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

/// A phase ends when enough threads have arrived and all the bytes that were expected have arrived.
struct Mbarrier {
  u32 address;

  RABBET_INLINE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  RABBET_INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  RABBET_INLINE void arrive_cluster(u32 rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(mapa(rank, address)) : "memory");
  }
  RABBET_INLINE void arrive_expect_tx(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  /// For the end of the phase with this parity. On a new barrier, parity 1 counts as ended.
  template <bool ClusterScope = false>
  RABBET_INLINE void wait(u32 parity) const {
#define TRY_WAIT(scope)                                                 \
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.acquire." scope \
               ".shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"   \
               : "=r"(done)                                             \
               : "r"(address), "r"(parity)                              \
               : "memory")
    u32 done;
    do {
      if constexpr (ClusterScope) TRY_WAIT("cluster");
      if constexpr (!ClusterScope) TRY_WAIT("cta");
    } while (!done);
#undef TRY_WAIT
  }
};

/// Ends a kernel's prologue: afterwards every CTA of the cluster may use every barrier.
template <bool InCluster>
RABBET_INLINE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if (InCluster) asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/// Stores into distributed shared memory, and counts the bytes on an mbarrier there. See `mapa` for both addresses.
RABBET_INLINE void st_async(u32 to, Mbarrier mbarrier, f32 value) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];"
               :
               : "r"(to), "r"(mbarrier.address), "f"(value)
               : "memory");
}
RABBET_INLINE void st_async(u32 to, Mbarrier mbarrier, const Array<f32, 4>& v) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
               :
               : "r"(to), "r"(mbarrier.address), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3])
               : "memory");
}
