// It includes nothing, so that the ONNX importer may use it too.
#pragma once

namespace rabbet::detail {

/// The value of `a` in PyTorch, and by default in ONNX.
constexpr double usual_cubic_a = -0.75;

/// Keys' cubic kernel for distances up to 1, of numbers or of tensors.
template <class T>
T cubic_near(const T& distance, double a = usual_cubic_a) {
  return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
}

/// The same from 1 to 2.
template <class T>
T cubic_far(const T& distance, double a = usual_cubic_a) {
  return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a;
}

}  // namespace rabbet::detail
