// The tensor memory accelerator (TMA): one thread asks for a whole box to be copied. A box's rows are 128 bytes, and
// swizzled: in shared memory the 16-byte pieces of row r lie at their index XOR r % 8.
#pragma once

#include "backends/cuda/codegen/device/mbarrier.cuh"
#include "backends/cuda/codegen/device/mma_sync.cuh"

/// Where the filter lies on the image for a box's first pixel.
struct Im2colCoord {
  u32 image;
  int z, y, x;
};

#define TMA_LOAD(rank, mode) "cp.async.bulk.tensor." rank ".shared::cluster.global" mode ".mbarrier::complete_tx::bytes"

RABBET_INLINE void cp_async_bulk_prefetch(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from)), "r"(bytes));
}

RABBET_INLINE void prefetch_tensormap(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

/// Into the L2 cache.
RABBET_INLINE void cp_async_bulk_prefetch_tensor(const TensorMap& map, TileCoord at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(at.column),
               "r"(at.row), "r"(at.batch));
}

RABBET_INLINE void cp_async_bulk_tensor(u32 to, const TensorMap& map, TileCoord at, Mbarrier full) {
  asm volatile(TMA_LOAD("3d", "") " [%0], [%1, {%3, %4, %5}], [%2];"
               :
               : "r"(to), "l"(&map), "r"(full.address), "r"(at.column), "r"(at.row), "r"(at.batch)
               : "memory");
}

/// For a batch that has three axes, the outermost first.
RABBET_INLINE void cp_async_bulk_tensor(u32 to, const TensorMap& map, const Array<u32, 3>& batch, u32 row, u32 column,
                                        Mbarrier full) {
  asm volatile(TMA_LOAD("5d", "") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
               :
               : "r"(to), "l"(&map), "r"(full.address), "r"(column), "r"(row), "r"(batch[2]), "r"(batch[1]),
                 "r"(batch[0])
               : "memory");
}

/// To the same address in both CTAs of a cluster of two.
RABBET_INLINE void cp_async_bulk_tensor_multicast(u32 to, const TensorMap& map, TileCoord at, Mbarrier full) {
  asm volatile(TMA_LOAD("3d", "") ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;"
               :
               : "r"(to), "l"(&map), "r"(full.address), "r"(at.column), "r"(at.row), "r"(at.batch), "h"(u16(3))
               : "memory");
}

/// One tap of the filter for a run of output pixels, which may cross rows and images.
RABBET_INLINE void cp_async_bulk_tensor_im2col(u32 to, const TensorMap& map, Im2colCoord at, u32 channel, u32 dy,
                                               u32 dx, Mbarrier full) {
  asm volatile(TMA_LOAD("4d", ".im2col") " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
               :
               : "r"(to), "l"(&map), "r"(full.address), "r"(channel), "r"(at.x), "r"(at.y), "r"(at.image), "h"(u16(dx)),
                 "h"(u16(dy))
               : "memory");
}

/// The same in three dimensions.
RABBET_INLINE void cp_async_bulk_tensor_im2col(u32 to, const TensorMap& map, Im2colCoord at, u32 channel, u32 dz,
                                               u32 dy, u32 dx, Mbarrier full) {
  asm volatile(TMA_LOAD("5d", ".im2col") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};"
               :
               : "r"(to), "l"(&map), "r"(full.address), "r"(channel), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.image),
                 "h"(u16(dx)), "h"(u16(dy)), "h"(u16(dz))
               : "memory");
}

/// What lies outside the tensor is dropped.
RABBET_INLINE void cp_async_bulk_tensor_store(const TensorMap& map, TileCoord at, u32 from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
               :
               : "l"(&map), "r"(from), "r"(at.column), "r"(at.row), "r"(at.batch)
               : "memory");
}

RABBET_INLINE void cp_async_bulk_tensor_store(const TensorMap& map, const Array<u32, 3>& batch, u32 row, u32 column,
                                              u32 from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];"
               :
               : "l"(&map), "r"(from), "r"(column), "r"(row), "r"(batch[2]), "r"(batch[1]), "r"(batch[0])
               : "memory");
}

/// A plain run from shared memory. Both addresses and its length are multiples of 16.
RABBET_INLINE void cp_async_bulk(void* to, u32 from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(__cvta_generic_to_global(to)),
               "r"(from), "r"(bytes)
               : "memory");
}

/// The other way, for what is read only once, and so should be the first to leave the L2 cache.
RABBET_INLINE void cp_async_bulk_once(u32 to, const void* from, u32 bytes, Mbarrier full) {
  constexpr u64 evict_first = 0x12f0000000000000;  // what createpolicy gives
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(to), "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(full.address), "l"(evict_first)
      : "memory");
}

/// Between a thread's writes to shared memory and a copy that reads them.
RABBET_INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

RABBET_INLINE void cp_async_bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Until all but this thread's newest groups of stores have read their shared memory.
template <int Pending>
RABBET_INLINE void cp_async_bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

template <bool Transposed = false>
RABBET_INLINE void stmatrix_x4(u32 row, const Array<u32, 4>& m) {
#define STMATRIX(how)                                                                                           \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" how ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(m[0]), \
               "r"(m[1]), "r"(m[2]), "r"(m[3])                                                                  \
               : "memory")
  if constexpr (Transposed) STMATRIX(".trans");
  if constexpr (!Transposed) STMATRIX("");
#undef STMATRIX
}
