// Fourier transforms through Eigen, whose time grows with the length's prime factors, and Bluestein's way around those.
#include <bit>
#include <complex>
#include <list>
#include <mutex>
#include <numbers>
#include <unsupported/Eigen/FFT>

#include "backends/cpu/eigen/kernels.h"
#include "core/parallel.h"
#include "core/text.h"

namespace rabbet::detail::cpu {
namespace {

/// Eigen takes a step for each unit of a prime factor above 5, and Bluestein's way is worth about 40 of those.
bool has_large_factors(int64_t length) {
  int64_t steps = 0;
  for (int64_t factor = 2; factor <= 40; ++factor) {
    for (; length % factor == 0; length /= factor) steps += factor > 5 ? factor : 0;
  }
  return length > 1 || steps > 40;
}

/// The tables and the room for one thread's transforms of one length.
template <class T>
class Transformer {
 public:
  using Complex = std::complex<T>;

  Transformer(int64_t length, bool inverse) : length_(length), inverse_(inverse) {
    fft_.SetFlag(Eigen::FFT<T>::Unscaled);
    fft_.SetFlag(Eigen::FFT<T>::HalfSpectrum);
    if (!has_large_factors(length)) return;
    // Since 2jk = j^2 + k^2 - (k - j)^2, the transform is a convolution with a chirp, which may be padded.
    const size_t padded = std::bit_ceil(static_cast<size_t>(2 * length - 1));
    const double step = (inverse ? 1 : -1) * std::numbers::pi / static_cast<double>(length);
    signal_.resize(padded);
    for (int64_t i = 0; i < length; ++i) {
      chirp_.emplace_back(std::polar(1.0, step * static_cast<double>(i * i % (2 * length))));
      signal_[i] = signal_[(padded - i) % padded] = std::conj(chirp_[i]) / static_cast<T>(padded);
    }
    filter_.resize(padded);
    spectrum_.resize(padded);
    fft_.fwd(filter_.data(), signal_.data(), std::ssize(signal_));
  }

  /// `Number` is T or Complex.
  template <class Number>
  void operator()(const Number* from, Complex* to, int64_t bins) {
    if (chirp_.empty()) {
      if constexpr (std::is_same_v<Number, Complex>) {
        if (inverse_) return fft_.inv(to, from, length_);
      }
      fft_.fwd(to, from, length_);
    } else {
      for (int64_t i = 0; i < length_; ++i) signal_[i] = chirp_[i] * from[i];
      std::fill(signal_.begin() + length_, signal_.end(), Complex());
      fft_.fwd(spectrum_.data(), signal_.data(), std::ssize(signal_));
      for (size_t i = 0; i < spectrum_.size(); ++i) spectrum_[i] *= filter_[i];
      fft_.inv(signal_.data(), spectrum_.data(), std::ssize(signal_));
      for (int64_t i = 0; i < bins; ++i) to[i] = signal_[i] * chirp_[i];
    }
    if constexpr (std::is_same_v<Number, T>) {  // rounding would give these two a phase of either sign
      to[0].imag(0);
      if (length_ % 2 == 0) to[length_ / 2].imag(0);
    }
  }

 private:
  int64_t length_;
  bool inverse_;
  Eigen::FFT<T> fft_;
  std::vector<Complex> chirp_;
  std::vector<Complex> filter_;
  std::vector<Complex> signal_;
  std::vector<Complex> spectrum_;
};

template <class T>
class FftKernel final : public Kernel {
 public:
  explicit FftKernel(const Group& group)
      : length_(group.input(0).shape.end()[-2]),
        bins_(group.output(0).shape.end()[-2]),
        rows_(group.output(0).size() / (2 * bins_)),
        is_real_(group.input(0).shape.back() == 1),
        inverse_(group.anchor()->as<Fft>().inverse) {
    if (length_ > 1 << 29) fail("fft: the length ", length_, " is past the limit of ", 1 << 29);
    host_bytes =
        (has_large_factors(length_) ? 24 : 2) * length_ * sizeof(Complex) * std::min<int64_t>(rows_, thread_count());
  }

  void launch(const Launch& launch) const override {
    parallel_ranges(rows_, ceil_div<int64_t>(8192, length_), [&](int64_t begin, int64_t end) {
      std::list<Transformer<T>> own = lease();
      for (int64_t row = begin; row < end; ++row) {
        Complex* const to = static_cast<Complex*>(launch.outputs[0]) + row * bins_;
        if (is_real_) {
          own.front()(static_cast<const T*>(launch.inputs[0]) + row * length_, to, bins_);
        } else {
          own.front()(static_cast<const Complex*>(launch.inputs[0]) + row * length_, to, bins_);
        }
      }
      const std::scoped_lock lock(mutex_);
      idle_.splice(idle_.begin(), own);
    });
  }

 private:
  using Complex = std::complex<T>;

  /// A list of one.
  std::list<Transformer<T>> lease() const {
    std::list<Transformer<T>> own;
    if (const std::scoped_lock lock(mutex_); !idle_.empty()) own.splice(own.begin(), idle_, idle_.begin());
    if (own.empty()) own.emplace_back(length_, inverse_);
    return own;
  }

  int64_t length_;
  int64_t bins_;
  int64_t rows_;
  bool is_real_;
  bool inverse_;
  mutable std::mutex mutex_;
  mutable std::list<Transformer<T>> idle_;
};

}  // namespace

std::unique_ptr<Kernel> make_fft(const Group& group) {
  if (group.input(0).dtype == DType::f32) return std::make_unique<FftKernel<float>>(group);
  return std::make_unique<FftKernel<double>>(group);
}

}  // namespace rabbet::detail::cpu
