// Runs the list of cases, a family to a test. The environment narrows it:
//   RABBET_CASE_STEP=n      every n-th case, as a sample for compute-sanitizer
//   RABBET_CASE_FILTER=text the cases whose description holds the text
//   RABBET_CASE_THREADS=n   so many at once; 1 finds the case that breaks a GPU
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>

#include "core/text.h"
#include "ops/check.h"
#include "support/environment.h"
#include "support/support.h"

namespace rabbet::test {
namespace {

using detail::cat;

std::vector<const Case*> chosen_cases(std::string_view family) {
  const size_t step = std::max<size_t>(number_from_environment("RABBET_CASE_STEP", 1), 1);
  const char* filter = std::getenv("RABBET_CASE_FILTER");
  std::vector<const Case*> chosen;
  for (size_t i = 0; i < all_cases().size(); i += step) {
    const Case& item = all_cases()[i];
    if (item.family == family && (filter == nullptr || to_string(item).find(filter) != std::string::npos)) {
      chosen.push_back(&item);
    }
  }
  return chosen;
}

/// After an illegal access a GPU fails every call, and more cases would only repeat that.
std::string breakage_of(Device device) {
  const std::string error = error_of([&] { device.synchronize(); });
  return error == "no error" ? "" : error;
}

/// Gathers outcomes from several threads, in the order that they end.
class Report {
 public:
  void add(const Case& item, const Outcome& outcome) {
    const std::scoped_lock lock(mutex_);
    ++cases_;
    for (const std::string& provider : outcome.providers) ++runs_[provider];
    for (const std::string& refusal : outcome.refusals) refusals_[shortened(refusal)].push_back(&item);
    if (outcome.faults.empty()) return;
    // One cause, such as a kernel that does not compile, may fail hundreds of cases: its text is given once.
    failures_ += to_string(item) + '\n';
    for (const std::string& fault : outcome.faults) {
      failures_ += cat("    ", seen_.insert(fault).second ? shortened(fault) : shortened(fault, 100), '\n');
    }
    ++failed_;
  }

  void conclude() const {
    std::string text = cat(cases_, " cases");
    for (const auto& [provider, count] : runs_) text += cat(", ", count, " on ", provider);
    for (const auto& [refusal, cases] : refusals_) {
      text += cat("\n    ", cases.size(), " refused by ", refusal, "; the first is ", *cases.front());
    }
    std::puts(text.c_str());
    if (failed_ > 0) ADD_FAILURE() << failed_ << " of " << cases_ << " cases failed:\n" << failures_;
  }

 private:
  static std::string shortened(const std::string& text, size_t most = 500) {
    return text.size() > most ? text.substr(0, most) + "..." : text;
  }

  std::mutex mutex_;
  size_t cases_ = 0;
  size_t failed_ = 0;
  std::map<std::string, size_t> runs_;
  std::map<std::string, std::vector<const Case*>> refusals_;
  std::set<std::string> seen_;
  std::string failures_;
};

class Operations : public testing::TestWithParam<std::tuple<std::string, std::string>> {};

TEST_P(Operations, MatchTheReference) {
  const auto& [family, device_name] = GetParam();
  if (device_name == "cuda" && !has_gpu()) GTEST_SKIP() << "no GPU";
  const Device device = Device::parse(device_name);
  const std::vector<const Case*> cases = chosen_cases(family);
  if (cases.empty()) GTEST_SKIP() << "no case was chosen";
  ASSERT_EQ(breakage_of(device), "") << "an earlier test broke the device";

  Report report;
  std::atomic<size_t> next = 0;
  const auto drain = [&] {
    for (size_t i = next++; i < cases.size(); i = next++) {
      const Outcome outcome = check(*cases[i], device);
      report.add(*cases[i], outcome);
      if (!outcome.faults.empty() && !breakage_of(device).empty()) next = cases.size();
    }
  };
  // A GPU's time goes into compiling kernels. The CPU's kernels bring their own threads.
  const size_t usual = device.kind() == DeviceKind::cpu ? 1 : std::min(std::thread::hardware_concurrency(), 16U);
  if (const size_t count = number_from_environment("RABBET_CASE_THREADS", usual); count <= 1) {
    drain();
  } else {
    std::vector<std::jthread> threads(count);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        omp_set_num_threads(1);
        drain();
      });
    }
  }
  report.conclude();
  EXPECT_EQ(breakage_of(device), "") << "one of the cases above broke the device, and the rest did not run";
}

INSTANTIATE_TEST_SUITE_P(Of, Operations,
                         testing::Combine(testing::ValuesIn(case_families()), testing::Values("cpu", "cuda")),
                         [](const auto& of) { return cat(std::get<0>(of.param), '_', std::get<1>(of.param)); });

TEST(CaseList, HasEveryRowOfTheElementwiseTable) {
  std::set<std::string_view> missing{
#define RABBET_OP(name, ...) #name,
#include "graph/elementwise.def"
#undef RABBET_OP
  };
  for (const Case& item : all_cases()) {
    for (const detail::Node& node : graph_of(item).nodes) missing.erase(detail::name_of(node.op));
  }
  EXPECT_THAT(missing, testing::IsEmpty()) << "add a line to tests/ops/elementwise_cases.cpp";
}

TEST(CaseList, NoticesAWrongValue) {
  const auto floats = [](float second) { return download(from_host({1.0F, second, 3.0F}, {1, 3})); };
  EXPECT_EQ(difference(floats(2.001F), floats(2), Accuracy::summed),
            "at [0,1]: got 2.00099993, want 2 (1 of f32[1,3] differ)");
  EXPECT_EQ(difference(floats(2.000001F), floats(2), Accuracy::rounded), "");
  EXPECT_NE(difference(floats(2.000001F), floats(2), Accuracy::exact), "");
  for (const float special : {NAN, INFINITY}) {
    EXPECT_NE(difference(floats(special), floats(2), Accuracy::summed), "");
    EXPECT_NE(difference(floats(2), floats(special), Accuracy::summed), "");
  }
}

TEST(CaseList, NoticesAStrayWrite) {
  for (const int64_t place : {-1, 1, 8}) {
    const Guarded guarded({{{4}, DType::f32}}, Layout::stepped, Device::cpu());
    static_cast<float*>(guarded.tensor().mutable_data())[place] = 0;
    EXPECT_EQ(error_of([&] { guarded.read(); }), cat("it wrote outside f32[4] with strides [2], at byte ", 4 * place));
  }
}

}  // namespace
}  // namespace rabbet::test
