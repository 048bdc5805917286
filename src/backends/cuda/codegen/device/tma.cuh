// The tensor memory accelerator: one thread asks for a whole box to be copied. A box's rows are 64 elements, and in
// shared memory the 16-byte pieces of row r lie at their index XOR r % 8.
#pragma once

#include "backends/cuda/codegen/device/barrier.cuh"

/// A box's first element, in a stack of matrices.
struct Corner {
  u32 plane, row, column;
};

/// Where the filter lies on the image for a box's first pixel.
struct FilterOrigin {
  u32 image;
  int y, x;
};

/// See runtime/tensor_map.h. It must stay among the kernel's parameters.
struct alignas(64) TensorMap {
  u64 opaque[16];

  RABBET_INLINE void prefetch_descriptor() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  /// Into the L2 cache.
  RABBET_INLINE void prefetch(Corner at) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(this), "r"(at.column),
                 "r"(at.row), "r"(at.plane));
  }

  RABBET_INLINE void load(u32 to, Barrier landed, Corner at) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];" ::
            "r"(to),
        "l"(this), "r"(landed.address), "r"(at.column), "r"(at.row), "r"(at.plane)
        : "memory");
  }

  /// From a stack of matrices that has three axes, the outermost first.
  RABBET_INLINE void load(u32 to, Barrier landed, const Pack<u32, 3>& plane, u32 row, u32 column) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6, %7}], "
        "[%2];"
        :
        : "r"(to), "l"(this), "r"(landed.address), "r"(column), "r"(row), "r"(plane[2]), "r"(plane[1]), "r"(plane[0])
        : "memory");
  }

  /// To the same place in both blocks of a pair.
  RABBET_INLINE void load_for_pair(u32 to, Barrier landed, Corner at) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to),
        "l"(this), "r"(landed.address), "r"(at.column), "r"(at.row), "r"(at.plane), "h"(u16(3))
        : "memory");
  }

  /// One tap of the filter for a run of output pixels, which may cross rows and images.
  RABBET_INLINE void load_tap(u32 to, Barrier landed, FilterOrigin at, u32 channel, u32 down, u32 across) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
        "l"(this), "r"(landed.address), "r"(channel), "r"(at.x), "r"(at.y), "r"(at.image), "h"(u16(across)),
        "h"(u16(down))
        : "memory");
  }

  /// What lies outside the tensor is dropped.
  RABBET_INLINE void store(u32 from, Corner at) const {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(this),
                 "r"(from), "r"(at.column), "r"(at.row), "r"(at.plane)
                 : "memory");
  }
};

/// A plain run from shared memory. Both addresses and its length are multiples of 16.
RABBET_INLINE void store_bytes(void* to, u32 from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(__cvta_generic_to_global(to)),
               "r"(from), "r"(bytes)
               : "memory");
}

/// Between a thread's writes to shared memory and a copy that reads them.
RABBET_INLINE void show_writes_to_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

RABBET_INLINE void close_store_group() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Until all but this thread's newest groups of stores have read their shared memory.
template <int Pending>
RABBET_INLINE void await_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

/// The address that a lane gives to move the `part`-th 16 columns of a box of 16 rows, as a left operand.
RABBET_INLINE u32 matrix_row(u32 box, u32 part) {
  const u32 lane = lane_index();
  return box + lane % 16 * box_row_bytes + ((2 * part + lane / 16) ^ lane % 8) * 16;
}

/// The inverse of `load_matrices`.
RABBET_INLINE void store_matrices(u32 row, const Pack<u32, 4>& m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(m[0]), "r"(m[1]),
               "r"(m[2]), "r"(m[3])
               : "memory");
}
