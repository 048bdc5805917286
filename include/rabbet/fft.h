// Fourier transforms of any length, scaled as NumPy's are. A last axis of 2 holds a number's real and imaginary parts.
// Floats keep their dtype, and other types give f64.
#pragma once

#include <cstdint>
#include <optional>

#include "rabbet/tensor.h"

namespace rabbet {

/// Of complex [..., n, 2].
Tensor fft(const Tensor& x);
Tensor ifft(const Tensor& x);
/// Real [..., n] gives the bins [..., n / 2 + 1, 2].
Tensor rfft(const Tensor& x);
/// Bins [..., m, 2] give real [..., n], where n is 2 * (m - 1) by default. Missing bins are zero, and extra ones
/// unused.
Tensor irfft(const Tensor& x, std::optional<std::int64_t> n = {});

}  // namespace rabbet
