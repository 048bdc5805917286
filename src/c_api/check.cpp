// Whether a model would run, ahead of its first call. Operators refuse attributes and types only when they are traced.
#include <algorithm>
#include <set>

#include "api/segmented.h"
#include "c_api/options.h"
#include "rabbet/creation.h"
#include "rabbet/onnx.h"

using namespace rabbet;

namespace {

/// Where values decide the work it is run on ones, unless an input has more elements than this.
constexpr double largest_trial_run = 1 << 16;

/// Inputs that the model may take: every free size is one number, and every unknown rank is another.
std::vector<std::vector<TensorSpec>> guesses_at(const std::vector<Port>& inputs) {
  std::set<std::int64_t> sizes{1, 2, 16};
  std::set<std::size_t> ranks{0, 1, 2, 3, 4};
  for (const Port& input : inputs) {
    if (!input.dims) continue;
    ranks.insert(input.dims->size());
    for (const Dimension& dim : *input.dims) sizes.insert(dim.size.value_or(1));
  }
  std::vector<std::vector<TensorSpec>> guesses;
  for (const std::int64_t size : sizes) {
    for (const std::size_t rank : ranks) {
      std::vector<TensorSpec> guess;
      for (const Port& input : inputs) {
        Shape shape;
        for (const Dimension& dim : input.dims.value_or(std::vector<Dimension>(rank)))
          shape.push_back(dim.size.value_or(size));
        guess.push_back({shape, input.dtype});
      }
      if (std::ranges::find(guesses, guess) == guesses.end()) guesses.push_back(std::move(guess));
    }
  }
  return guesses;
}

void trace_only(const Function& function, const std::vector<TensorSpec>& inputs) {
  struct Traced : std::exception {};
  try {
    Function([&](const std::vector<Tensor>& arguments) -> std::vector<Tensor> {
      function.run(arguments);
      throw Traced();
    }).predict(inputs, "cpu");
  } catch (const Traced&) {  // planning takes far longer, and refuses nothing
  }
}

bool run_if_small(const Function& function, const std::vector<TensorSpec>& inputs) {
  std::vector<Tensor> arguments;
  for (const TensorSpec& input : inputs) {
    double elements = 1;
    for (const std::int64_t size : input.shape) elements *= static_cast<double>(size);
    if (elements > largest_trial_run) return false;
    arguments.push_back(ones(input.shape, input.dtype));
  }
  function.run(arguments);
  return true;
}

/// An error may be the fault of the guess. It is the model's if it refuses a form or a type, or if every guess gets it.
void try_out(const Function& function, const std::vector<Port>& inputs) {
  std::set<std::string> errors;
  bool guessed_values = false;
  for (const std::vector<TensorSpec>& guess : guesses_at(inputs)) {
    try {
      try {
        return trace_only(function, guess);
      } catch (const detail::NeedsValues&) {
        guessed_values = true;
        if (run_if_small(function, guess)) return;
      }
    } catch (const Error& error) {
      errors.insert(error.what());
    }
  }
  for (const std::string& error : errors) {
    const auto says = [&](const char* words) { return error.find(words) != std::string::npos; };
    if (says(" not supported") || says(" floats") || (errors.size() == 1 && !guessed_values)) throw Error(error);
  }
}

}  // namespace

RabbetStatus* rabbet_model_check(const void* bytes, size_t size, const RabbetOptions* options) {
  return detail::c_api::guarded(__func__, [&] {
    CompileOptions unused;
    ReadLimits limits;
    if (options != nullptr) options->apply(unused, limits);
    const Model model = load_onnx(std::span(static_cast<const std::byte*>(RABBET_REQUIRED(bytes)), size), limits);
    try_out(compile(model, {.tune = Tune::off, .device = Device::cpu(), .libraries = false}), model.inputs());
  });
}
