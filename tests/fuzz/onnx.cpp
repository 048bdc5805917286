// Loads a model, runs it on the CPU, and plans it for a GPU.
#include "rabbet/onnx.h"

#include <algorithm>
#include <numeric>

#include "fuzzer.h"
#include "rabbet/creation.h"
#include "rabbet/elementwise.h"

using namespace rabbet;

namespace {

/// Zeros, ones and twos, which also serve as indices and sizes.
Tensor argument_for(const Port& port) {
  Shape shape;
  for (const Dimension& dim : port.dims.value_or(std::vector<Dimension>(2))) shape.push_back(dim.size.value_or(2));
  const double count = std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies{});
  if (count < 0 || count * size_of(port.dtype) > fuzz::limits.max_tensor_bytes) throw Error("too large to try");
  std::vector<std::uint8_t> values(static_cast<std::size_t>(count));
  std::ranges::generate(values, [next = 0]() mutable { return ++next % 3; });
  return cast(from_host(values, shape), port.dtype);
}

void run(const std::string& path) {
  const Model model = load_onnx(path, fuzz::limits);
  const Function function = compile(model, {.tune = Tune::off});
  std::vector<Tensor> arguments;
  std::vector<TensorSpec> specs;
  for (const Port& port : model.inputs()) specs.push_back(arguments.emplace_back(argument_for(port)).spec());
  for (const Tensor& result : function.run(arguments)) fuzz::touch(result);
  compile(model, {.precision = Precision::f16}).predict(specs, "sm_90");
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) { return fuzz::prepare_to_run_models(); }

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return fuzz::read_as_file(data, size, run);
}
// NOLINTEND(readability-identifier-naming)
