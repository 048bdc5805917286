// Writes the table of docs/operations.md, for tests/python/operation_table.py. Its rows come from the cases that
// are one call, each planned again in every dtype.
#include <algorithm>
#include <map>
#include <set>

#include "api/backends.h"
#include "core/text.h"
#include "ops/case_list.h"
#include "ops/export.h"
#include "support/tracing.h"

namespace rabbet::test {
namespace {

using detail::cat;
using detail::join;
using DTypes = std::set<DType>;

DTypes span_of(DType first, DType last) {
  DTypes dtypes;
  for (auto i = static_cast<int>(first); i <= static_cast<int>(last); ++i) dtypes.insert(static_cast<DType>(i));
  return dtypes;
}

std::string text_of(DTypes dtypes) {
  using enum DType;
  std::vector<std::string> parts;
  for (const auto& [name, kind] : {std::pair{"all", span_of(boolean, f64)},
                                   {"bool", DTypes{boolean}},
                                   {"integers", span_of(i8, u64)},
                                   {"floats", span_of(f16, f64)}}) {
    if (!std::ranges::includes(dtypes, kind)) continue;
    parts.emplace_back(name);
    for (const DType dtype : kind) dtypes.erase(dtype);
  }
  for (const DType dtype : dtypes) parts.push_back(to_string(dtype));
  return join(parts, ", ");
}

/// A function that returns nothing is written `(f(a), a)`.
std::string_view call_of(const Case& item) { return item.call.text.substr(item.call.text.starts_with('(') ? 1 : 0); }

std::string_view operation_of(const Case& item) { return call_of(item).substr(0, call_of(item).find('(')); }

bool is_one_call(const Case& item) {
  const std::string_view call = call_of(item);
  return std::ranges::count(call, '(') == 1 && call.find('(') < call.find(' ') &&
         (call.ends_with(')') || call.ends_with(").s"));
}

/// The creation functions' cases have no argument to take a dtype from.
std::vector<Case> cases_with_arguments() {
  using namespace cases;
  CaseList list;
  list.cases = all_cases();
  std::erase_if(list.cases, [](const Case& item) { return item.arguments.empty() || !is_one_call(item); });
  for (Call call :
       {CALL(zeros({8}, a.dtype())), CALL(ones({8}, a.dtype())), CALL(full({8}, 1, a.dtype())),
        CALL(arange(0, 8, 1, a.dtype())), CALL(uniform({8}, 0, a.dtype())), CALL(normal({8}, 0, a.dtype()))}) {
    list.add(call, {in({})});
  }
  return list.cases;
}

class Row {
 public:
  /// The first case decides the dtypes.
  void add(Case item) {
    const DType own = item.arguments[0].spec.dtype;
    const std::vector<Argument> arguments = item.arguments;
    const auto is_data = [&](const Argument& argument) { return argument.spec.dtype == own; };
    // Mixed types would credit a provider with a dtype that is converted before it sees it.
    const bool is_first = dtypes_.empty();
    if (!is_first && !std::ranges::all_of(arguments, is_data)) return;
    for (const DType dtype : is_first ? span_of(DType::boolean, DType::f64) : DTypes(dtypes_)) {
      for (size_t i = 0; i < arguments.size(); ++i) {
        if (is_data(arguments[i])) item.arguments[i].spec.dtype = dtype;
      }
      if (error_of([&] { graph_of(item); }) != "no error") continue;
      dtypes_.insert(dtype);
      for (const detail::Target& target : targets()) note_providers(item, target, dtype);
    }
  }

  std::string cells() const {
    std::string text = text_of(dtypes_);
    for (const detail::Target& target : targets()) {
      std::vector<std::string> parts;
      for (const detail::Provider* provider : detail::providers_for(target.kind)) {
        const auto found = takes_.find(std::string(provider->name()));
        if (found == takes_.end()) continue;
        parts.push_back(found->second == dtypes_ ? found->first : cat(found->first, " (", text_of(found->second), ')'));
      }
      text += cat('\t', parts.empty() ? "a view" : join(parts, ", "));
    }
    return text;
  }

 private:
  static std::vector<detail::Target> targets() { return {detail::cpu_device().target(), h100}; }

  void note_providers(const Case& item, const detail::Target& target, DType dtype) {
    const auto computes = [](const detail::Node& node) { return node.role() > detail::Role::view; };
    if (std::ranges::none_of(graph_of(item).nodes, computes)) return;
    // Beside a product, an SVD or an FFT, the other steps only arrange its operands.
    const auto is_main = [](const Step& step) {
      return std::set<std::string>{"conv", "matmul", "svd", "fft"}.contains(step.operations[0]);
    };
    const std::string_view name = operation_of(item);
    const bool has_main =
        name.starts_with("conv") || name.starts_with("mat") || name == "dot" || name == "svd" || name.ends_with("fft");
    for (const Step& step : predict(item, target, detail::providers_for(target.kind)).steps) {
      if (has_main && !is_main(step)) continue;
      takes_[step.winner.provider].insert(dtype);
      for (const Candidate& other : step.others) takes_[other.provider].insert(dtype);
    }
  }

  DTypes dtypes_;
  std::map<std::string, DTypes> takes_;
};

TEST(DISABLED_Export, OperationTable) {
  const std::string missing = error_of([] { compile([] {}, {.providers = {"onednn", "generated"}}); });
  if (missing != "no error") GTEST_SKIP() << missing;

  std::vector<std::string> names;
  std::map<std::string, Row> rows;
  for (const Case& item : cases_with_arguments()) {
    const std::string name(operation_of(item));
    if (!rows.contains(name)) names.push_back(name);
    rows[name].add(item);
  }
  std::ofstream table = export_file("operations.tsv");
  for (const std::string& name : names) table << name << '\t' << rows[name].cells() << '\n';
  EXPECT_TRUE(table.flush());
}

}  // namespace
}  // namespace rabbet::test
