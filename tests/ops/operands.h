// The values and layouts of the cases' tensors. No kernel runs here: bytes are placed and picked by plain loops.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "rabbet/rabbet.h"

namespace rabbet::test {

enum class Layout : std::uint8_t {
  row_major,
  nhwc,        ///< Channels last.
  transposed,  ///< The last two axes are swapped in memory.
  stepped,     ///< Every second element of the last axis.
  pitched,     ///< Rows are dense, with a gap of 8 elements between them.
  flipped,     ///< The first and the last axis run backwards.
  broadcast,   ///< The first axis has stride 0.
  misaligned,  ///< Row-major, from one element past an aligned address.
};

std::string to_string(Layout layout);

struct Values {
  enum class Kind : std::uint8_t {
    real,     ///< Uniform between the bounds. Integers are whole numbers between four times the bounds.
    whole,    ///< Whole numbers between the bounds, both included: sums are exact, and ties are many.
    special,  ///< NaN, infinities, zeros, halves and extremes, so that two arguments meet in every pair. Then `real`.
    spiked,   ///< `real`, with NaN and the infinities, or the integer extremes, here and there.
    one_nan,  ///< `real`, with NaN as the last value.
  };
  Kind kind = Kind::real;
  double low = -2;
  double high = 2;
};

struct Argument {
  TensorSpec spec;
  Layout layout = Layout::row_major;
  Values values;
  bool captured = false;  ///< A constant of the compiled function, which may fold or pack it.
};

/// Row-major values on the host.
struct Array {
  TensorSpec spec;
  std::vector<std::byte> bytes;
};

/// The values of a case's argument number `position`, the same on every run.
Array values_of(const Argument& argument, std::size_t position);
Array download(const Tensor& tensor);

/// A tensor within a larger buffer. All other bytes are 0xff, which is NaN in every float type.
class Guarded {
 public:
  /// With no bytes in `values`, the elements are poisoned too.
  Guarded(const Array& values, Layout layout, Device device);

  const Tensor& tensor() const { return view_; }
  /// Its elements as they are now. Throws if any other byte has changed.
  Array read() const;

 private:
  std::size_t first_byte_ = 0;
  Tensor buffer_;
  Tensor view_;
};

}  // namespace rabbet::test
