// A network's first convolution, from the caller's image to the max pool after it: what its two kernels share.
//
// Both are called with three functions. `prologue` makes a pixel of four channels from an image's samples, `epilogue`
// is the convolution's, and `after_pool` is the work after the pool.
#pragma once

#include "backends/cuda/stem/device/params.h"

/// Four 16-bit channels.
using Pixel = Array<u32, 2>;

/// A pixel of the caller's image, on its way from memory. It is held in whole registers: to pack or unpack smaller
/// samples, a thread would have to wait for them.
template <class Sample, int Channels, Access How>
class RawPixel {
 public:
  RABBET_INLINE void load(const Sample* from, int channel_stride) {
    if constexpr (How == Access::vector) {
      words_ = load_vector<word_count>(reinterpret_cast<const u32*>(from));
    } else {
      UNROLL for (int i = 0; i < Channels; ++i) words_[i] = reinterpret_cast<const Bits*>(from)[i * channel_stride];
    }
  }

  /// Padding is zero after `prologue`, not before it.
  template <class Prologue>
  RABBET_INLINE auto prepared(Prologue prologue, bool is_inside) const {
    Array<Sample, Channels> samples;
    if constexpr (How == Access::vector) {
      samples = bits_as<decltype(samples)>(words_);
    } else {
      UNROLL for (int i = 0; i < Channels; ++i) samples[i] = bits_as<Sample>(Bits(words_[i]));
    }
    const auto channels = prologue(samples, 0);
    auto pixel = bits_as<Array<u32, sizeof channels / 4>>(channels);
    UNROLL for (u32& word : pixel.elements) word = is_inside ? word : 0;
    return pixel;
  }

 private:
  static_assert(sizeof(Sample) <= 4);
  using Bits = Word<sizeof(Sample)>;
  static constexpr int word_count = How == Access::vector ? Channels * sizeof(Sample) / 4 : Channels;

  Array<u32, word_count> words_{};
};

/// With no short circuit, which would become a branch.
RABBET_INLINE bool is_within(int y, int x, int height, int width) { return is_below(y, height) & is_below(x, width); }

RABBET_INLINE int clamped(int position, int size) { return min(max(position, 0), size - 1); }

/// It keeps NaN.
template <class T>
RABBET_INLINE u32 max_nan_x2(u32 a, u32 b) {
  if constexpr (is_same<T, f16>)
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <class T>
RABBET_INLINE uint2 max_nan_x2(uint2 a, uint2 b) {
  const auto larger = [](u32 x, u32 y) {
    f32 result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(__uint_as_float(x)), "f"(__uint_as_float(y)));
    return __float_as_uint(result);
  };
  return {larger(a.x, b.x), larger(a.y, b.y)};
}

/// Runs a kernel whose pool takes 8-bit codes. Each passes for the 16-bit float with its rank as bits, which sorts
/// alike.
template <class T, class Code, class Kernel, class Prologue, class Epilogue, class AfterPool>
RABBET_INLINE void pool_codes(const Kernel& kernel, Prologue prologue, Epilogue epilogue, AfterPool after_pool) {
  constexpr u32 signs = is_signed<Code> ? 0x8080 : 0;
  kernel(
      prologue,
      [&]<int N>(const Array<f32, N>& sums, Index row, Index column) {
        const auto pairs = bits_as<Array<u16, N / 2>>(epilogue(sums, row, column));
        Array<u32, N / 2> spread;
        UNROLL for (int i = 0; i < N / 2; ++i) spread[i] = __byte_perm(pairs[i] ^ signs, 0, 0x4140);
        return bits_as<Array<T, N>>(spread);
      },
      [&]<int N>(const Array<T, N>& pooled, int channel) {
        const auto spread = bits_as<Array<u32, N / 2>>(pooled);
        Array<u16, N / 2> pairs;
        UNROLL for (int i = 0; i < N / 2; ++i) pairs[i] = __byte_perm(spread[i], 0, 0x20) ^ signs;
        return after_pool(bits_as<Array<Code, N>>(pairs), channel);
      });
}

struct StemForm {
  int image_channels;
  int filter_height, filter_width;
  int pool_height, pool_width;  ///< 0 for no pool.
  Access image_access, result_access;
};

template <class T, class Sample, class Bias, class Result, StemForm Form>
struct Stem : StemParams<Sample, Bias, Result> {
  using Element = T;
  using Raw = RawPixel<Sample, Form.image_channels, Form.image_access>;
  static constexpr StemForm form = Form;

  template <int VectorWidth>
  RABBET_INLINE Array<f32, VectorWidth> load_bias(int channel) const {
    Array<f32, VectorWidth> values{};
    if constexpr (!is_same<Bias, void>) {
      UNROLL for (int i = 0; i < VectorWidth; ++i) values[i] = to_compute(this->bias[channel + i]);
    }
    return values;
  }

  /// The row of the epilogue for a convolved pixel, or for the nearest one that exists.
  RABBET_INLINE int row_of(int index, int at_y, int at_x) const {
    const StemAxis &y = this->y, &x = this->x;
    return (index * y.convolved + clamped(at_y, y.convolved)) * x.convolved + clamped(at_x, x.convolved);
  }

  template <int VectorWidth>
  RABBET_INLINE void store(Result* to, const Array<Result, VectorWidth>& values) const {
    store_elements<Form.result_access>(to, this->result.stride(3), VectorWidth, values);
  }
};
