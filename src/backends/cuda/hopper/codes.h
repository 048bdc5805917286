// The weights of a GEMM of 8-bit codes, as its kernel reads them.
#pragma once

#include "backends/cuda/hopper/problem.h"

namespace rabbet::detail::cuda::hopper {

/// Whether B can be rearranged once and for all.
bool can_pack_codes(const GemmProblem& gemm, const Graph& graph);

/// TMA moves half a cache line far more slowly than a whole one. So a convolution of at most 64 channels takes two
/// neighbouring pixels as one, with twice the channels and filters, if it can. The new filters are half zeros.
void pair_pixels(Problem& problem, const Graph& graph);

/// See GemmConfig in device/mainloop.cuh. Only a kernel that starts at the first K tile can follow a pattern of
/// several.
int64_t k_steps(const Problem& problem, bool starts_at_first);

/// These two are for results that leave in runs of so many columns: see device/codes.cuh.
TensorMapSpec codes_map(const GemmInputs& inputs, int64_t run);
Packing packed_codes(const Group& group, const GemmProblem& gemm, int64_t run, DeviceImpl& device);

}  // namespace rabbet::detail::cuda::hopper
