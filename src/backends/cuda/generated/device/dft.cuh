// A Fourier transform as plain sums, with a thread for each bin.
#pragma once

#include "backends/cuda/codegen/device/params.h"

template <int Parts, int Sign, class T>
RABBET_INLINE void dft(const T* x, T* y, Index length, Index bins, Index count) {
  const Index own = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (own >= count) return;
  const Index bin = own % bins;
  x += own / bins * length * Parts;
  f64 real = 0, imaginary = 0;
  for (Index i = 0, phase = 0; i < length; ++i) {
    const T half_turns = T(2 * Sign) * T(phase) / T(length);
    const T c = cospi(half_turns), s = sinpi(half_turns), a = x[i * Parts], b = Parts == 2 ? x[i * Parts + 1] : 0;
    real += a * c - b * s;
    imaginary += a * s + b * c;
    phase += bin < length - phase ? bin : bin - length;
  }
  y[2 * own] = real, y[2 * own + 1] = imaginary;
}
