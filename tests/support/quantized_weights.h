// Random weights of a few bits, in the form that the importer gives them.
#pragma once

#include <optional>

#include "api/quantization.h"
#include "core/shapes.h"
#include "rabbet/rabbet.h"

namespace rabbet::test {

/// Every value of a byte type is as likely.
inline Tensor random_bytes(const Shape& shape, std::uint64_t seed, DType dtype = DType::u8) {
  return cast(floor(uniform(shape, seed) * 255.9) - (dtype == DType::i8 ? 128 : 0), dtype);
}

/// As MatMulNBits stores them. A product with them has results of about its input's size.
struct QuantizedWeights {
  struct Format {
    int64_t bits = 4;
    int64_t block = 32;
    std::optional<DType> zeros = {};
    DType scales = DType::f32;
  };

  QuantizedWeights(int64_t depth, int64_t n, Format given, std::uint64_t seed = 1)
      : k(depth),
        format(given),
        bytes(random_bytes({n, detail::round_up(k, format.block) * format.bits / 8}, seed)),
        scales(cast((uniform({n, detail::ceil_div(k, format.block)}, seed + 1) + 0.5) *
                        (2 / std::sqrt(static_cast<double>(k)) / (1 << format.bits)),
                    format.scales)),
        zeros(format.zeros ? cast(uniform(scales.shape(), seed + 2) * ((1 << format.bits) - 0.1), *format.zeros)
                           : full(scales.shape(), 1 << (format.bits - 1), DType::u8)) {}

  /// [k, n].
  Tensor matrix(DType dtype = DType::f32) const {
    const Tensor whole = detail::dequantized(detail::unpacked(bytes, format.bits), scales, zeros, 1, format.block);
    return transpose(cast(slice(whole, 1, 0, k), dtype));
  }
  Tensor operator()(const Tensor& rows) const { return matmul(rows, matrix(rows.dtype())); }

  int64_t k;
  Format format;
  Tensor bytes;
  Tensor scales;
  Tensor zeros;
};

}  // namespace rabbet::test
