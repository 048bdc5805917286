// The smallest convolution: 1 to 9 as both the image and the filter.
#include <rabbet/rabbet.h>

#include <iostream>

namespace rb = rabbet;

int main() {
  const rb::Tensor x = rb::from_host<float>({1, 2, 3, 4, 5, 6, 7, 8, 9}, {1, 1, 3, 3}, rb::Device::best());
  const rb::Tensor y = rb::conv(x, x, {.padding = 1});
  std::cout << y << '\n';

  // In the middle, the filter meets itself: 1*1 + 2*2 + ... + 9*9 = 285.
  const rb::Tensor expected = rb::from_host<float>({94, 154, 106, 186, 285, 186, 106, 154, 94}, {1, 1, 3, 3});
  return rb::all(rb::abs(y.to(rb::Device::cpu()) - expected) < 1e-3).item<bool>() ? 0 : 1;
}
