// A network's first layer, run eagerly: 256 filters of 5x5, with a bias, over 12 RGB images.
#include <rabbet/rabbet.h>

#include <cmath>
#include <iostream>
#include <vector>

namespace rb = rabbet;

constexpr int images = 12, channels = 3, side = 32, filters = 256, window = 5, padding = 2;

/// One value of the convolution, by its definition.
double by_loops(const float* image, const float* filter, int row, int column) {
  double sum = 0;
  for (int channel = 0; channel < channels; ++channel) {
    for (int y = row - padding; y <= row + padding; ++y) {
      for (int x = column - padding; x <= column + padding; ++x, ++filter) {
        if (y >= 0 && y < side && x >= 0 && x < side) sum += *filter * image[(channel * side + y) * side + x];
      }
    }
  }
  return sum;
}

int main() {
  const rb::Device device = rb::Device::best();
  const rb::Tensor x = rb::normal({images, channels, side, side}, /*seed=*/1, rb::DType::f32, device);
  const rb::Tensor weight = rb::normal({filters, channels, window, window}, /*seed=*/2, rb::DType::f32, device);
  const rb::Tensor bias = rb::normal({filters, 1, 1}, /*seed=*/3, rb::DType::f32, device);

  const rb::Tensor y = rb::conv(x, weight, {.padding = padding}) + bias;

  const std::vector<float> pixels = x.to_vector<float>(), weights = weight.to_vector<float>();
  const std::vector<float> biases = bias.to_vector<float>(), result = y.to_vector<float>();
  int wrong = 0;
  for (int at = 0; at < images * filters * side * side; ++at) {
    const int plane = at / (side * side), image = plane / filters, filter = plane % filters;
    const double sum = by_loops(&pixels[image * channels * side * side], &weights[filter * channels * window * window],
                                at / side % side, at % side);
    wrong += !(std::abs(result.at(at) - (sum + biases[filter])) < 1e-3);
  }
  std::cout << rb::to_string(y.spec()) << " on " << device.name() << ": " << wrong << " values are wrong\n";
  return wrong == 0 ? 0 : 1;
}
