#include "cuda/own_kernels.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "api/backends.h"
#include "api/tensor_impl.h"
#include "plan/harness.h"
#include "support/environment.h"

namespace rabbet::test {

using namespace detail;

namespace {

/// Offers one candidate of a provider, and nothing else.
class Picker final : public Provider {
 public:
  Picker(const Provider& inner, size_t place, std::string name)
      : inner_(inner), place_(place), name_(std::move(name)) {}

  std::string_view name() const override { return inner_.name(); }
  std::string version() const override { return inner_.version(); }
  bool keeps(const Op& op, std::span<const TensorSpec> operands, const Target& target) const override {
    return inner_.keeps(op, operands, target);
  }
  bool takes_strided(const Graph& graph, const Node& conv, const Target& target) const override {
    return inner_.takes_strided(graph, conv, target);
  }
  bool knows_quantized(const Op& op) const override { return inner_.knows_quantized(op); }
  Fit accepts(const Group& group, const Target& target) const override { return inner_.accepts(group, target); }
  Fit accepts_merged(const Group& group, const Target& target) const override {
    return inner_.accepts_merged(group, target);
  }
  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune /*effort*/) const override {
    // The steps that only move data have no such candidate.
    if (!name_.empty() && group.anchor() != nullptr && group.anchor()->role() > Role::fetch) return {name_};
    const std::vector<std::string> names = inner_.candidates(group, device, Tune::full);
    return {names.at(place_ % names.size())};
  }
  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& name) const override {
    try {
      return inner_.build(group, device, name);
    } catch (const Error& error) {
      ADD_FAILURE() << name << ": " << error.what();
      throw;
    }
  }

 private:
  const Provider& inner_;
  size_t place_;
  std::string name_;
};

Tensors run(const KernelCase& item, Device device, PlanSettings settings, Explanation& explanation) {
  const auto moved = [&](const Tensors& tensors) {
    Tensors result;
    for (const Tensor& tensor : tensors) result.push_back(tensor.to(device));
    return result;
  };
  const Tensors arguments = moved(item.arguments);
  const Tensors constants = moved(item.constants);
  const auto body = [&](Tensors all) {
    all.insert(all.end(), constants.begin(), constants.end());
    return item.body(all);
  };
  settings.device = &Access::impl(device);
  settings.target = settings.device->target();
  settings.options.precision = item.has_f32_reference && settings.device->is_cpu() ? Precision::f32 : item.precision;
  settings.options.tune = Tune::off;
  settings.persistent = true;
  const auto plan = plan_of(body, arguments, settings);
  explanation = plan->explanation();
  return call(*plan, arguments);
}

double tolerance_of(const KernelCase& item) {
  const auto uses = [&](DType dtype, Precision precision) {
    return item.precision == precision || item.arguments[0].dtype() == dtype;
  };
  return uses(DType::bf16, Precision::bf16)                                      ? 3e-2
         : uses(DType::f16, Precision::f16) || item.precision == Precision::tf32 ? 4e-3
                                                                                 : 3e-5;
}

/// Relative to the element and to a typical one.
std::string difference(const Tensor& got, const Tensor& want, double tolerance) {
  if (got.spec() != want.spec()) return cat("got ", got.spec(), ", want ", want.spec());
  const auto values = [](const Tensor& x) { return cast(x.to(Device()), DType::f64).to_vector<double>(); };
  const std::vector<double> a = values(got);
  const std::vector<double> b = values(want);
  double squares = 0;
  for (const double value : b) squares += std::isfinite(value) ? value * value : 0;
  const double typical = std::sqrt(squares / static_cast<double>(b.size()));
  std::vector<size_t> wrong;
  for (size_t i = 0; i < b.size(); ++i) {
    const bool right = std::isnan(b[i])
                           ? std::isnan(a[i])
                           : a[i] == b[i] || std::abs(a[i] - b[i]) <= tolerance * (std::abs(b[i]) + typical);
    if (!right) wrong.push_back(i);
  }
  if (wrong.empty()) return {};
  return cat(wrong.size(), " of ", want.spec(), " differ, from element ", wrong[0], " on: got ", a[wrong[0]], ", want ",
             b[wrong[0]]);
}

}  // namespace

int shape_count(int usual) { return static_cast<int>(number_from_environment("RABBET_TEST_SHAPES", usual)); }

TensorDice::TensorDice(unsigned seed) : Dice(seed + number_from_environment("RABBET_TEST_SEED", 0)) {}

Tensor TensorDice::normal(const Shape& shape, DType dtype, double deviation) {
  return cast(rabbet::normal(shape, between(0, std::numeric_limits<int>::max())) * deviation, dtype);
}

Tensor with_nan(const Tensor& x, Dice& dice) {
  std::vector<float> values = cast(x, DType::f32).to_vector<float>();
  values[dice.between(0, std::ssize(values) - 1)] = std::numeric_limits<float>::quiet_NaN();
  return cast(from_host(values, x.shape()), x.dtype());
}

std::string check_kernels(const KernelCase& item, Device device, Dice& dice) {
  Explanation explanation;
  const Tensors expected = run(item, Device(), {.providers = {&cpu::reference_provider()}}, explanation);
  const size_t first = dice.between(0, 1 << 20);
  for (size_t place = first; place < first + item.candidates; ++place) {
    PlanSettings settings{.providers = providers_for(device.kind())};
    std::erase_if(settings.providers, [&](const Provider* provider) {
      return provider->is_library() && provider->name() != item.provider;
    });
    const Provider*& chosen = *std::ranges::find(settings.providers, item.provider, &Provider::name);
    const Picker picker(*chosen, place, item.candidate);
    chosen = &picker;
    settings.options.providers = {item.provider};
    const Tensors results = run(item, device, settings, explanation);
    const auto is_its = [&](const Step& step) { return step.winner.provider == item.provider; };
    EXPECT_TRUE(std::ranges::any_of(explanation.steps, is_its)) << explanation;
    for (size_t i = 0; i < expected.size(); ++i)
      EXPECT_EQ(difference(results.at(i), expected[i], tolerance_of(item)), "") << "result " << i << '\n'
                                                                                << explanation;
  }
  return steps_of(explanation);
}

}  // namespace rabbet::test
