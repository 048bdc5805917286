// A network's first convolution, from the caller's image to the max pool after it: what its two kernels share.
//
// Both are called with three functions. `prepare` makes a narrow pixel of an image's samples, `finish` is the
// convolution's epilogue, and `conclude` is the work after the pool.
#pragma once

#include "backends/cuda/codegen/device/base.cuh"

/// Four narrow channels.
using Pixel = Pack<u32, 2>;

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

  /// Padding is zero after `prepare`, not before it.
  template <class Prepare>
  RABBET_INLINE Pixel prepared(Prepare prepare, bool is_inside) const {
    Pack<Sample, Channels> samples;
    if constexpr (How == Access::vector) {
      samples = bits_as<decltype(samples)>(words_);
    } else {
      UNROLL for (int i = 0; i < Channels; ++i) samples[i] = bits_as<Sample>(Bits(words_[i]));
    }
    const Pixel pixel = bits_as<Pixel>(prepare(samples, 0));
    return {is_inside ? pixel[0] : 0, is_inside ? pixel[1] : 0};
  }

 private:
  static_assert(sizeof(Sample) <= 4);
  using Bits = typename Word<sizeof(Sample)>::Type;
  static constexpr int word_count = How == Access::vector ? Channels * sizeof(Sample) / 4 : Channels;

  Pack<u32, word_count> words_{};
};

/// With no short circuit, which would become a branch.
RABBET_INLINE bool is_within(int y, int x, int height, int width) { return is_below(y, height) & is_below(x, width); }

RABBET_INLINE int clamped(int position, int size) { return min(max(position, 0), size - 1); }

/// It keeps NaN.
template <class T>
RABBET_INLINE u32 larger_pair(u32 a, u32 b) {
  if constexpr (is_same<T, f16>)
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

struct StemForm {
  int image_channels;
  int filter_height, filter_width;
  int pool_height, pool_width;  ///< 0 for no pool.
  Access image_access, result_access;
};

/// The geometry along y or x.
struct StemAxis {
  alignas(8) int image, convolved, result;
  alignas(8) int stride, dilation, padding, pool_stride, pool_padding;

  /// Where the window of a position in the result begins.
  RABBET_INLINE int in_convolved(int position) const { return position * pool_stride - pool_padding; }
  RABBET_INLINE int in_image(int position) const { return in_convolved(position) * stride - padding; }
};

template <class T, class Sample, class Bias, class Result, StemForm Form>
struct Stem {
  using Narrow = T;
  using Raw = RawPixel<Sample, Form.image_channels, Form.image_access>;
  static constexpr StemForm form = Form;

  Operand<const Sample, 4> image;  ///< By image, y, x and channel, as is the result.
  Operand<Result, 4> result;
  const uint2* filters;  ///< By channel and tap.
  const Bias* bias;
  StemAxis y, x;
  alignas(8) int channels;

  template <int Lanes>
  RABBET_INLINE Pack<f32, Lanes> load_bias(int channel) const {
    Pack<f32, Lanes> values{};
    if constexpr (!is_same<Bias, void>) {
      UNROLL for (int i = 0; i < Lanes; ++i) values[i] = widen(bias[channel + i]);
    }
    return values;
  }

  /// The row of the epilogue for a convolved pixel, or for the nearest one that exists.
  RABBET_INLINE int row_of(int index, int at_y, int at_x) const {
    return (index * y.convolved + clamped(at_y, y.convolved)) * x.convolved + clamped(at_x, x.convolved);
  }

  template <int Lanes>
  RABBET_INLINE void store(Result* to, const Pack<Result, Lanes>& values) const {
    store_lanes<Form.result_access>(to, result.stride(3), Lanes, values);
  }
};
