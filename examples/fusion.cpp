// Convolution, bias and ReLU compiled into one step, whose inner values never reach memory.
#include <rabbet/rabbet.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <vector>

namespace rb = rabbet;

constexpr int images = 8, side = 64, channels = 4, filters = 16;

std::vector<float> wave(int count, double (*at)(double)) {
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<float>(at(i));
  return values;
}

int main() {
  const std::vector<float> pixels = wave(images * side * side * channels, std::sin);
  const std::vector<float> weights = wave(filters * channels, std::cos);
  const std::vector<float> biases = wave(filters, std::tan);

  // Images are always indexed [batch, channels, rows, columns]. Channels-last data is a view with other strides.
  const rb::Device device = rb::Device::best();
  const rb::Tensor x = rb::permute(rb::from_host(pixels, {images, side, side, channels}, device), {0, 3, 1, 2});
  const rb::Tensor weight = rb::from_host(weights, {filters, channels, 1, 1}, device);
  const rb::Tensor bias = rb::from_host(biases, {filters, 1, 1}, device);

  // With tuning on, the step could be split where its parts run faster.
  const auto layer = [&](const rb::Tensor& in) { return rb::relu(rb::conv(in, weight) + bias); };
  const rb::Function block = rb::compile(layer, {.tune = rb::Tune::off});
  const rb::Tensor y = block(x);
  const rb::Explanation plan = block.explain(x);
  std::cout << plan;

  // A 1x1 filter is a dot product at each pixel.
  const std::vector<float> result = rb::permute(y, {0, 2, 3, 1}).to_vector<float>();
  int wrong = 0;
  for (int pixel = 0; pixel < images * side * side; ++pixel) {
    for (int filter = 0; filter < filters; ++filter) {
      double sum = biases[filter];
      for (int c = 0; c < channels; ++c) sum += pixels[pixel * channels + c] * weights[filter * channels + c];
      wrong += !(std::abs(result.at(pixel * filters + filter) - std::max(sum, 0.0)) < 1e-4);
    }
  }
  std::cout << wrong << " values are wrong\n";
  return wrong == 0 && plan.steps.size() == 1 && plan.activation_bytes == 0 ? 0 : 1;
}
