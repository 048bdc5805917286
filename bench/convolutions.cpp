// Kernel times, inside a CUDA graph, of convolutions that do not suit the tensor cores: Rabbet's own against cuDNN's
// best engine. With --all, it lists each of Rabbet's candidates.
#include <cstdio>
#include <string>
#include <string_view>
#include <vector>

#include "rabbet/rabbet.h"

namespace rb = rabbet;

namespace {

struct Layer {
  rb::Shape input;
  rb::Shape weight;
  bool channels_last;
  bool rectifies;
  rb::DType dtype = rb::DType::f32;
  std::int64_t stride = 1;
};

/// The plan of one provider alone, with the bias and the activation or without.
rb::Explanation tuned(const Layer& layer, const std::string& provider, bool is_bare) {
  const rb::Device gpu = rb::Device::cuda();
  const auto made_up = [&](const rb::Shape& shape) {
    const rb::Tensor values = rb::normal(shape, 1, layer.dtype, gpu);
    return layer.channels_last ? rb::channels_last(values) : values;
  };
  const rb::Tensor weight = made_up(layer.weight);
  const rb::Tensor bias = made_up({1, layer.weight[0], 1, 1});
  const rb::ConvOptions options{
      .stride = layer.stride, .padding = layer.weight[2] / 2, .groups = layer.input[1] / layer.weight[1]};
  const auto body = [&](const rb::Tensor& x, const rb::Tensor& w, const rb::Tensor& b) {
    const rb::Tensor y = rb::conv(x, w, options);
    return is_bare ? y : layer.rectifies ? rb::relu(y + b) : y + b;
  };
  const rb::CompileOptions how{.tune = rb::Tune::full, .providers = {provider}};
  // The f32 layers stand alone, and take their weights as arguments. The others come from models.
  if (layer.dtype == rb::DType::f32) return rb::compile(body, how).explain(made_up(layer.input), weight, bias);
  return rb::compile([&](const rb::Tensor& x) { return body(x, weight, bias); }, how).explain(made_up(layer.input));
}

double microseconds_of(const rb::Explanation& plan) {
  double sum = 0;
  for (const rb::Step& step : plan.steps) sum += step.winner.microseconds.value_or(0);
  return sum;
}

void report(const Layer& layer, bool lists_all) {
  const rb::Explanation own = tuned(layer, layer.weight[1] == layer.input[1] ? "direct" : "depthwise", false);
  const rb::Step& step = own.steps.at(0);
  std::printf("%s by %s / %d, channels %s: %.2f us (%s %s)",
              rb::to_string(rb::TensorSpec{layer.input, layer.dtype}).c_str(), rb::to_string(layer.weight).c_str(),
              static_cast<int>(layer.stride), layer.channels_last ? "last" : "first", microseconds_of(own),
              step.winner.provider.c_str(), step.winner.name.c_str());
  for (const bool is_bare : {false, true}) {
    const rb::Explanation plan = tuned(layer, "cudnn", is_bare);
    std::printf(", %s%s %.2f us", plan.steps.at(0).winner.provider.c_str(), is_bare ? " with no epilogue" : "",
                microseconds_of(plan));
  }
  std::puts("");
  for (const rb::Candidate& other : step.others) {
    if (lists_all)
      std::printf("  %8.2f %s %s\n", other.microseconds.value_or(0), other.name.c_str(), other.rejection.c_str());
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const bool lists_all = argc == 2 && std::string_view(argv[1]) == "--all";
  if (argc > 1 && !lists_all) throw rb::Error("usage: rabbet_bench_convolutions [--all]");
  const std::vector<Layer> layers{{{8, 4, 64, 64}, {16, 4, 1, 1}, true, true},
                                  {{12, 3, 32, 32}, {256, 3, 5, 5}, false, false},
                                  {{12, 3, 32, 32}, {256, 3, 5, 5}, true, false},
                                  {{32, 144, 56, 56}, {144, 1, 3, 3}, true, true, rb::DType::f16},
                                  {{32, 96, 112, 112}, {96, 1, 3, 3}, true, true, rb::DType::f16, 2},
                                  {{32, 96, 56, 56}, {96, 1, 7, 7}, true, false, rb::DType::f16},
                                  {{32, 384, 14, 14}, {384, 1, 7, 7}, true, false, rb::DType::f16}};
  for (const Layer& layer : layers) report(layer, lists_all);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
