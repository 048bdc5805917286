#include "ops/cases.h"

#include "api/backends.h"
#include "api/composites.h"
#include "api/trace.h"
#include "core/text.h"
#include "ops/case_list.h"
#include "plan/builder.h"

namespace rabbet::test {

using detail::cat;

Tensors Call::operator()(Tensors arguments, Device device) const {
  arguments.resize(5);
  return evaluate(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], device);
}

void cases::CaseList::begin(std::string_view family, Accuracy accuracy) {
  family_ = family;
  accuracy_ = accuracy;
}

void cases::CaseList::add(const Call& call, std::initializer_list<Pattern> arguments,
                          std::initializer_list<Variant> variants, const Extras& extras) {
  for (const Variant& variant : variants) {
    Case item{.family = family_,
              .call = call,
              .meaning = extras.meaning.text.empty() ? call : extras.meaning,
              .output = variant.output,
              .accuracy = extras.accuracy.value_or(accuracy_),
              .writes = extras.writes,
              .precision = extras.precision};
    for (const Pattern& pattern : arguments) {
      item.arguments.push_back({{pattern.shape, pattern.dtype.value_or(variant.dtype)},
                                pattern.layout.value_or(variant.layout),
                                pattern.values,
                                pattern.is_captured});
    }
    cases.push_back(std::move(item));
  }
}

const std::vector<Case>& all_cases() {
  static const std::vector<Case> all = [] {
    using namespace cases;
    CaseList list;
    for (const auto add : {add_elementwise, add_movement, add_reductions, add_linalg, add_layers}) add(list);
    return std::move(list.cases);
  }();
  return all;
}

std::vector<std::string> case_families() {
  std::vector<std::string> families;
  for (const Case& item : all_cases()) {
    if (families.empty() || families.back() != item.family) families.emplace_back(item.family);
  }
  return families;
}

std::string to_string(const Case& item) {
  std::string text(item.call.text);
  for (const Argument& argument : item.arguments) {
    text +=
        cat(&argument == item.arguments.data() ? " of " : ", ", argument.captured ? "captured " : "", argument.spec);
    if (argument.layout != Layout::row_major) text += cat(' ', argument.layout);
  }
  if (item.output != Layout::row_major) text += cat(" into ", item.output);
  if (item.precision != Precision::f32) {
    text += item.precision == Precision::tf32 ? " in tf32" : item.precision == Precision::f16 ? " in f16" : " in bf16";
  }
  return text;
}

std::vector<Array> expected_results(const Case& item) {
  Tensors arguments;
  for (const Argument& argument : item.arguments) {
    const Array values = values_of(argument, arguments.size());
    arguments.push_back(from_bytes(values.bytes, values.spec.shape, values.spec.dtype));
  }
  const Function reference([&](const Tensors& traced) { return item.meaning(traced, Device::cpu()); },
                           {.tune = Tune::off, .device = Device::cpu(), .providers = {"reference"}});
  for (const Step& step : reference.explain(arguments).steps) {
    // The evaluator has no SVD, so there the CPU's own provider stands in.
    if (step.winner.provider != "reference" && step.operations.front() != "svd") {
      detail::fail("the expected values came from ", step.winner.provider);
    }
  }
  std::vector<Array> results;
  for (const Tensor& result : reference.run(arguments)) results.push_back(download(result));
  return results;
}

detail::Graph graph_of(const Case& item) {
  Tensors arguments;
  for (const Argument& argument : item.arguments) {
    arguments.push_back(Guarded({argument.spec}, argument.layout, Device::cpu()).tensor());
  }
  detail::Trace trace(detail::cpu_device());
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!item.arguments[i].captured) arguments[i] = trace.input(detail::impl_of(arguments[i]));
  }
  return trace.finish((item.writes == Writes::view ? item.meaning : item.call)(arguments, Device::cpu())).graph;
}

Explanation predict(const Case& item, const detail::Target& target, const detail::Providers& providers,
                    const std::vector<std::string>& preferred) {
  const CompileOptions options{.precision = item.precision, .tune = Tune::off, .providers = preferred};
  return detail::predict_plan(graph_of(item), {.target = target,
                                               .providers = providers,
                                               .decompose = detail::decompose,
                                               .options = options,
                                               .persistent = true});
}

}  // namespace rabbet::test
