// Fourier transforms, and the windows and filters that go with them.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "formats/onnx/operators/common.h"
#include "rabbet/fft.h"

namespace rabbet::detail::onnx {
namespace {

constexpr double turn = 2 * std::numbers::pi;

struct Transform {
  std::int64_t length;
  bool inverse = false;
  bool onesided = false;  ///< The signal is real, so half of the spectrum stands for all of it.
};

/// Along the last axis but one. The last holds the real part, and the imaginary one if there is any.
Tensor fourier(Call& call, const Tensor& x, const Transform& transform) {
  const auto [length, inverse, onesided] = transform;
  const std::int64_t parts = x.dim(-1);
  if (parts != 1 && parts != 2) fail("the last axis of its input has size {}, not 1 or 2", parts);
  Shape sizes = example_spec(x).shape;
  sizes.end()[-2] = positive(length, "length");
  expect_within_limit(call, sizes, x.dtype(), "signal");
  const auto complex = [&](const Tensor& numbers) { return pad_axis(numbers, x.rank() - 1, 0, 2 - parts); };
  if (inverse && onesided) return unsqueeze(irfft(complex(x), length), -1);

  const std::int64_t given = std::min(x.dim(-2), length);
  const Tensor signal = pad_axis(slice(x, -2, 0, given), x.rank() - 2, 0, length - given);
  if (onesided && parts == 1) return rfft(squeeze(signal, -1));
  const Tensor spectrum = inverse ? ifft(complex(signal)) : fft(complex(signal));
  return onesided ? slice(spectrum, -2, 0, length / 2 + 1) : spectrum;
}

Outputs trace_dft(Call& call) {
  const Tensor& x = call.input(0);
  const std::int64_t stated = call.opset() < 20   ? call.integer("axis", 1)
                              : call.has_input(2) ? input_integer(call, 2)
                                                  : -2;
  const std::int64_t axis = normal_axis(stated, x.rank());
  if (axis == x.rank() - 1) fail("its axis is the last, which holds the parts of a number");
  Transform transform{x.dim(axis), call.flag("inverse"), call.flag("onesided")};
  if (transform.inverse && transform.onesided) transform.length = 2 * (x.dim(axis) - 1);
  if (call.has_input(1)) transform.length = input_integer(call, 1);
  return cast(transpose(fourier(call, transpose(x, axis, -2), transform), axis, -2), x.dtype());
}

Outputs trace_stft(Call& call) {
  // PyTorch leaves out the last axis of a real signal.
  const Tensor x = call.input(0).rank() == 2 ? unsqueeze(call.input(0), 2) : with_rank(call.input(0), 3, "signal");
  const std::int64_t step = positive(input_integer(call, 1), "frame_step");
  const Tensor window = call.optional_input(2);
  const std::int64_t length = call.has_input(3) ? input_integer(call, 3) : window.defined() ? window.size() : x.dim(1);
  const Size samples = followed_dim(x, 1);
  if (length < 1 || length > samples) fail("a frame of {} does not fit the signal {}", length, to_string(x.shape()));
  Tensor frames = take(x, positions((samples - length) / step + 1, 0, 2) * step + arange(0, length), 1);
  if (window.defined()) frames = to_compute(frames) * along(with_shape(window, {length}, "window"), 0, 2);
  return cast(fourier(call, frames, {.length = length, .onesided = call.flag("onesided", true)}), x.dtype());
}

Tensor cosine_window(Call& call, double constant, double first, double second = 0) {
  const std::int64_t size = positive(input_integer(call, 0), "size");
  const Tensor angle = arange(0, size) * turn / (call.flag("periodic", true) ? size : size - 1);
  return cast(constant - first * cos(angle) + second * cos(2 * angle),
              type_attribute(call, "output_datatype", DType::f32));
}

Outputs trace_hann(Call& call) { return cosine_window(call, 0.5, 0.5); }
Outputs trace_blackman(Call& call) { return cosine_window(call, 0.42, 0.5, 0.08); }
Outputs trace_exact_hamming(Call& call) { return cosine_window(call, 25.0 / 46, 21.0 / 46); }
Outputs trace_hamming(Call& call) { return cosine_window(call, call.real("alpha", 0.54F), call.real("beta", 0.46F)); }

/// Triangles whose corners are evenly spaced in mels, and rounded down to bins.
Outputs trace_mel_weights(Call& call) {
  const std::int64_t bands = positive(input_integer(call, 0), "num_mel_bins");
  const std::int64_t length = positive(input_integer(call, 1), "dft_length");
  const std::int64_t sample_rate = positive(input_integer(call, 2), "sample_rate");
  const double low = std::log1p(call.input_scalar(3).as<double>() / 700);
  const double high = std::log1p(call.input_scalar(4).as<double>() / 700);
  const Tensor hertz = expm1(arange(0, bands + 2) * (high - low) / (bands + 2) + low) * 700;
  const Tensor corners = floor(hertz * (length + 1) / sample_rate);
  const Tensor left = slice(corners, 0, 0, -2);
  const Tensor peak = slice(corners, 0, 1, -1);
  const Tensor right = slice(corners, 0, 2, {});
  const Tensor bin = positions(length / 2 + 1, 0, 2);
  const Tensor slope = where(bin < peak, (bin - left) / (peak - left), (right - bin) / (right - peak));
  return cast(where(bin == peak, 1, maximum(slope, 0)), type_attribute(call, "output_datatype", DType::f32));
}

constexpr Operator signal_table[] = {
    {"BlackmanWindow", 17, trace_blackman},
    {"DFT", 17, trace_dft},
    {"HammingWindow", 17, trace_exact_hamming},
    {"HammingWindow", 29, trace_hamming},
    {"HannWindow", 17, trace_hann},
    {"MelWeightMatrix", 17, trace_mel_weights},
    {"STFT", 17, trace_stft},
};

}  // namespace

Operators signal_operators() { return signal_table; }

}  // namespace rabbet::detail::onnx
