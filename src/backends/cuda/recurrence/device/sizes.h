// What these kernels and their launches agree on.
#pragma once

#include "backends/cuda/codegen/device/params.h"

namespace rabbet::detail::cuda {

/// How a cluster of the persistent kernel divides one direction of `rows` rows.
struct RecurrenceTiling {
  int element_bytes, gates, size;
  int units;  ///< Of a CTA: a multiple of 16.
  int rows;

  constexpr int ctas() const { return (size + units - 1) / units; }
  /// A warp takes 16 of the sums.
  constexpr int threads() const { return gates * units / 16 * warp_size; }
  /// In one, a quad of lanes takes 64 bytes of the state.
  constexpr int k_tiles() const { return (size * element_bytes + 63) / 64; }
  /// Those whose weights are in registers. The others are in shared memory.
  constexpr int held_tiles() const {
    const int most = threads() <= 256 ? 16 : threads() <= 384 ? 12 : 8;
    return k_tiles() < most ? k_tiles() : most;
  }

  // The padding puts neighbouring rows in different banks.
  constexpr int row_bytes() const { return (ctas() * units * element_bytes + 63) / 128 * 128 + 64; }
  constexpr int sums_pitch() const { return gates * units + 4; }

  // Shared memory holds two mbarriers, two buffers of the state, and then these.
  constexpr int sums_offset() const { return 16 + 2 * rows * row_bytes(); }
  constexpr int outbox_offset() const { return sums_offset() + 4 * rows * sums_pitch(); }
  constexpr int weights_offset() const { return outbox_offset() + rows * units * element_bytes; }
  constexpr int shared_bytes() const { return weights_offset() + (k_tiles() - held_tiles()) * threads() * 32; }
};

}  // namespace rabbet::detail::cuda
