#include "ops/check.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>

#include "api/backends.h"
#include "api/tensor_impl.h"
#include "core/text.h"
#include "graph/evaluator.h"
#include "support/tune.h"

namespace rabbet::test {

using namespace detail;

namespace {

struct Tolerance {
  double rounded;
  double summed;
  double underflow;  ///< Results below this may be flushed to zero, or are subnormal.
};

Tolerance tolerance_of(DType dtype) {
  switch (dtype) {
    case DType::f16: return {0x1p-10, 4e-3, 0x1p-24};
    case DType::bf16: return {0x1p-7, 3e-2, 0x1p-126};
    case DType::f32: return {1e-6, 3e-5, 0x1p-126};
    default: return {2e-15, 1e-12, 0x1p-1022};
  }
}

/// The median size of the results that are neither zero nor special.
double typical_size(const Array& array) {
  const size_t element = size_of(array.spec.dtype);
  const size_t step = element * (array.bytes.size() / element / 1000 | 1);
  std::vector<double> sizes;
  for (size_t at = 0; at < array.bytes.size(); at += step) {
    const double size = std::abs(load_value(array.spec.dtype, &array.bytes[at]).real);
    if (std::isnormal(size)) sizes.push_back(size);
  }
  std::ranges::sort(sizes);
  return sizes.empty() ? 0 : sizes[sizes.size() / 2];
}

std::string text_of(const Array& array, size_t position) {
  const DType dtype = array.spec.dtype;
  const std::byte* bytes = &array.bytes[position * size_of(dtype)];
  if (std::all_of(bytes, bytes + size_of(dtype), [](std::byte byte) { return byte == std::byte{0xff}; }) &&
      !is_integer(dtype)) {
    return "poison";
  }
  const Value value = load_value(dtype, bytes);
  if (!is_floating(dtype)) return dtype == DType::u64 ? cat(static_cast<uint64_t>(value.whole)) : cat(value.whole);
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.*g", dtype == DType::f64 ? 17 : 9, value.real);
  return text.data();
}

std::vector<size_t> wrong_positions(const Array& got, const Array& want, Accuracy accuracy, Precision precision) {
  const DType dtype = want.spec.dtype;
  const size_t element = size_of(dtype);
  if (want.bytes.empty() || std::memcmp(got.bytes.data(), want.bytes.data(), want.bytes.size()) == 0) return {};

  // TF32 has the mantissa of f16. A lowered plan rounds after every layer.
  const Tolerance tolerance = tolerance_of(precision == Precision::f32    ? dtype
                                           : precision == Precision::bf16 ? DType::bf16
                                                                          : DType::f16);
  const double summed = tolerance.summed * (precision == Precision::f32 ? 1 : 3);
  const bool may_round = is_floating(dtype) && accuracy != Accuracy::exact;
  const double relative = !may_round ? 0 : accuracy == Accuracy::rounded ? tolerance.rounded : summed;
  const double absolute =
      !may_round ? 0 : tolerance.underflow + (accuracy == Accuracy::summed ? summed * typical_size(want) : 0);

  std::vector<size_t> wrong;
  for (size_t at = 0; at < want.bytes.size(); at += element) {
    if (std::memcmp(&got.bytes[at], &want.bytes[at], element) == 0) continue;
    if (is_floating(dtype)) {
      const double a = load_value(dtype, &got.bytes[at]).real;
      const double b = load_value(dtype, &want.bytes[at]).real;
      if (std::isfinite(b) ? std::abs(a - b) <= absolute + relative * std::abs(b) : std::isnan(a) && std::isnan(b))
        continue;
    }
    wrong.push_back(at / element);
  }
  return wrong;
}

/// One case on one device.
class Trial {
 public:
  Trial(const Case& item, Device device) : case_(item), device_(device) {}

  Outcome run() {
    attempt("reference", [&](std::string& /*who*/) {
      for (const Argument& argument : case_.arguments) values_.push_back(values_of(argument, values_.size()));
      expected_ = expected_results(case_);
    });
    if (!outcome_.faults.empty()) return outcome_;
    attempt("eager", [&](std::string& /*who*/) { run_eagerly(); });
    if (case_.writes == Writes::view) return outcome_;
    for (const Provider* provider : providers_for(device_.kind())) {
      const std::string name(provider->name());
      attempt("compiled for " + name, [&](std::string& who) { run_compiled(name, who); });
    }
    if (plans_.empty() && outcome_.faults.empty()) {
      attempt("compiled", [&](std::string& who) { run_compiled({}, who); });
    }
    return outcome_;
  }

 private:
  template <class F>
  void attempt(std::string who, const F& work) {
    try {
      work(who);
    } catch (const std::exception& error) {
      outcome_.faults.push_back(cat(who, ": ", error.what()));
    }
  }

  void run_eagerly() {
    const std::vector<Guarded> arguments = place_arguments();
    Tensors tensors;
    for (const Guarded& argument : arguments) tensors.push_back(argument.tensor());
    std::vector<Array> results;
    for (const Tensor& result : case_.call(tensors, device_)) {
      if (result.device() != device_) fail("a result is on ", result.device().name());
      results.push_back(download(result));
    }
    compare(results, arguments, Precision::f32);
  }

  /// Does nothing if the provider takes no step, or if the same plan has run.
  void run_compiled(const std::string& provider, std::string& who) {
    const auto preferred = provider.empty() ? std::vector<std::string>{} : std::vector{provider};
    const auto is_its = [&](const Step& step) { return step.winner.provider == provider; };
    const Explanation predicted =
        predict(case_, Access::impl(device_).target(), providers_for(device_.kind()), preferred);
    if (!provider.empty() && std::ranges::none_of(predicted.steps, is_its)) return;

    const std::vector<Guarded> arguments = place_arguments();
    Tensors inputs;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!case_.arguments[i].captured) inputs.push_back(arguments[i].tensor());
    }
    const auto body = [&](const Tensors& traced) {
      Tensors all;
      auto next = traced.begin();
      for (size_t i = 0; i < arguments.size(); ++i) {
        all.push_back(case_.arguments[i].captured ? arguments[i].tensor() : *next++);
      }
      return case_.call(all, device_);
    };
    const Function function(
        body,
        {.precision = case_.precision, .tune = tune_from_environment(), .device = device_, .providers = preferred});

    const std::string steps = describe(function.explain(inputs), provider);
    if (!plans_.insert(steps).second) return;
    who = "compiled as " + steps;
    compare(case_.writes == Writes::nothing ? run_bound(function, inputs) : run_unbound(function, inputs), arguments,
            case_.precision);
  }

  std::vector<Array> run_bound(const Function& function, const Tensors& inputs) const {
    std::vector<Guarded> outputs;
    Tensors tensors;
    for (const Array& result : expected_) {
      tensors.push_back(outputs.emplace_back(Array{result.spec}, case_.output, device_).tensor());
    }
    const Binding binding = function.bind(inputs, tensors);
    // The second run finds what the first left in its outputs and its workspace.
    binding();
    const std::vector<Array> first = read(outputs);
    binding();
    for (size_t i = 0; i < outputs.size(); ++i) {
      const std::string change = difference(outputs[i].read(), first[i], Accuracy::exact);
      if (!change.empty()) fail("a second run differs from the first ", change);
    }
    return first;
  }

  static std::vector<Array> run_unbound(const Function& function, const Tensors& inputs) {
    std::vector<Array> results;
    for (const Tensor& result : function.run(inputs)) results.push_back(download(result));
    return results;
  }

  static std::vector<Array> read(const std::vector<Guarded>& tensors) {
    std::vector<Array> arrays;
    for (const Guarded& tensor : tensors) arrays.push_back(tensor.read());
    return arrays;
  }

  std::vector<Guarded> place_arguments() const {
    std::vector<Guarded> arguments;
    for (size_t i = 0; i < values_.size(); ++i) arguments.emplace_back(values_[i], case_.arguments[i].layout, device_);
    return arguments;
  }

  /// Also notes who ran the steps, and why `wanted` did not.
  std::string describe(const Explanation& explanation, const std::string& wanted) {
    std::vector<std::string> steps;
    for (const Step& step : explanation.steps) {
      steps.push_back(cat(join(step.operations, "+"), " [", step.winner.provider, ' ', step.winner.name, ']'));
      outcome_.providers.insert(step.winner.provider);
    }
    const auto is_its = [&](const Step& step) { return step.winner.provider == wanted; };
    if (!wanted.empty() && std::ranges::none_of(explanation.steps, is_its)) {
      std::string reason;
      for (const Step& step : explanation.steps) {
        for (const auto* losers : {&step.declined, &step.others}) {
          const auto found = std::ranges::find(*losers, wanted, &Candidate::provider);
          if (found != losers->end() && reason.empty()) reason = found->rejection;
        }
      }
      outcome_.refusals.push_back(cat(wanted, ": ", reason));
    }
    return join(steps, ", ");
  }

  void compare(const std::vector<Array>& results, const std::vector<Guarded>& arguments, Precision precision) const {
    if (results.size() != expected_.size()) fail("it has ", results.size(), " results, not ", expected_.size());
    for (size_t i = 0; i < results.size(); ++i) {
      const std::string fault = difference(results[i], expected_[i], case_.accuracy, precision);
      if (!fault.empty()) fail("result ", i, " differs ", fault, operands_at_fault(results[i], i, precision));
    }
    const std::vector<Array> after = read(arguments);
    for (size_t i = case_.writes == Writes::nothing ? 0 : 1; i < after.size(); ++i) {
      const std::string change = difference(after[i], values_[i], Accuracy::exact);
      if (!change.empty()) fail("it changed argument ", i, ' ', change);
    }
  }

  /// The arguments at the first wrong position, where they all have the result's shape.
  std::string operands_at_fault(const Array& result, size_t i, Precision precision) const {
    const auto is_alike = [&](const Array& values) { return values.spec.shape == result.spec.shape; };
    if (values_.empty() || result.spec != expected_[i].spec || !std::ranges::all_of(values_, is_alike)) return {};
    const size_t position = wrong_positions(result, expected_[i], case_.accuracy, precision).front();
    std::vector<std::string> operands;
    for (const Array& values : values_) operands.push_back(text_of(values, position));
    return cat("; the arguments there are ", join(operands, ", "));
  }

  const Case& case_;
  Device device_;
  std::vector<Array> values_;
  std::vector<Array> expected_;
  std::set<std::string> plans_;
  Outcome outcome_;
};

}  // namespace

std::string difference(const Array& got, const Array& want, Accuracy accuracy, Precision precision) {
  if (got.spec != want.spec) return cat("in type: got ", got.spec, ", want ", want.spec);
  const std::vector<size_t> wrong = wrong_positions(got, want, accuracy, precision);
  if (wrong.empty()) return {};
  const Shape& shape = want.spec.shape;
  const Evaluator::Index index = Evaluator::index_at(static_cast<int64_t>(wrong[0]), shape);
  return cat("at ", Shape(index.begin(), index.begin() + std::ssize(shape)), ": got ", text_of(got, wrong[0]),
             ", want ", text_of(want, wrong[0]), " (", wrong.size(), " of ", want.spec, " differ)");
}

Outcome check(const Case& item, Device device) { return Trial(item, device).run(); }

}  // namespace rabbet::test
