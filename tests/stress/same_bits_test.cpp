// A tuned plan gives the same bits on every run, and in a new process that reads its choices from the cache.
#include <sys/stat.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>

#include "core/key.h"
#include "core/text.h"
#include "plan/choices.h"
#include "stress/networks.h"
#include "support/process.h"

namespace rabbet::test {
namespace {

namespace fs = std::filesystem;
using detail::cat;

std::string digest_of(const std::vector<Tensor>& results) {
  detail::Key bits;
  for (const Tensor& result : results) bits.add(result.to_vector<float>());
  return detail::digest(bits.bytes());
}

/// Each step's id tells a merged group from its parts, and each winner a promoted kernel from the fastest alone.
std::string choices_of(const Explanation& plan) {
  std::string text;
  for (const Step& step : plan.steps) {
    text +=
        cat(step.id, ' ', detail::join(step.operations, "+"), ' ', step.winner.provider, ' ', step.winner.name, '\n');
  }
  return text;
}

/// Whether it is a merged group, or beat one.
bool met_a_merger(const Step& step) {
  return std::ranges::count(step.operations, "conv") > 1 ||
         std::ranges::any_of(step.others, [&](const Candidate& other) { return other.step != step.id; });
}

bool won_in_the_chain(const Step& step) {
  return std::ranges::any_of(step.others, [&](const Candidate& other) {
    return other.step == step.id && other.provider != detail::split_provider && other.rejection.empty() &&
           other.microseconds && other.microseconds < step.winner.microseconds;
  });
}

/// An entry that is stored again is a new file. Its time says nothing, since reading it sets that too.
std::map<fs::path, ino_t> files_in(const fs::path& folder) {
  std::map<fs::path, ino_t> files;
  for (const auto& entry : fs::directory_iterator(folder)) {
    struct stat status{};
    EXPECT_EQ(stat(entry.path().c_str(), &status), 0);
    files[entry.path()] = status.st_ino;
  }
  return files;
}

TEST_P(Stress, ATunedPlanGivesTheSameBitsHereAndInANewProcess) {
  const Tensor filters = normal({64, 64, 3, 3}, 11) / 24;
  const auto both = [&, image = image_network(), text = text_network()](const Tensor& pixels, const Tensor& ids) {
    // The image network's mean would hide a change in a convolution's last bits.
    return std::vector{image(pixels), text(ids), conv(pixels, filters, {.padding = 1})};
  };
  const Tensor pixels = images(2, 0);
  const Tensor ids = token_ids(40, 0);
  const std::vector arguments{pixels.to(device), ids.to(device)};
  detail::forget_rankings();  // an earlier test may have stored its own in another folder
  const Function function = compile(both, {.precision = Precision::f16, .tune = Tune::quick});
  const std::vector<Tensor> first = function.run(arguments);
  const std::string bits = digest_of(first);
  const Explanation plan = function.explain(arguments);
  const std::string outcome = choices_of(plan) + bits;

  if (const char* report = std::getenv("RABBET_STRESS_REPORT")) {
    EXPECT_EQ(std::ranges::count(plan.steps, Decision::tuned, &Step::decision), 0) << plan;
    std::ofstream(report) << outcome;
    return;
  }

  const std::vector<Tensor> want = both(pixels, ids);
  for (size_t i = 0; i < want.size(); ++i) EXPECT_LT(relative_error(first[i], want[i]), 1e-2);
  if (device.properties().compute_capability == 90) {
    EXPECT_TRUE(std::ranges::any_of(plan.steps, met_a_merger)) << plan;
  }
  const int runs = is_full_stress() ? 1000 : 20;
  for (int run = 0; run < runs; ++run) ASSERT_EQ(digest_of(function.run(arguments)), bits) << "run " << run;
  std::cout << outcome << " in all " << runs << " runs. Built in " << plan.build_seconds << " s, with "
            << std::ranges::count_if(plan.steps, won_in_the_chain) << " steps won in the chain\n";

  // Whatever is timed is stored, so a cache that stays as it is shows that nothing was, not even a merger that lost.
  const fs::path cache = std::getenv("RABBET_CACHE_DIR");
  const auto stored = files_in(cache / "tuning");
  const fs::path report = cache / "report";
  fs::remove(report);
  EXPECT_TRUE(passes_in_a_new_process("RABBET_STRESS_REPORT='" + report.string() + "'"));
  std::ifstream file(report);
  EXPECT_EQ(std::string(std::istreambuf_iterator<char>(file), {}), outcome);
  EXPECT_EQ(files_in(cache / "tuning"), stored);
}

// A ring of stages is refilled while other warps still load from it, and only a full GPU shows a missing fence.
TEST_P(Stress, WeightsThatStreamThroughSharedMemoryGiveTheSameBits) {
  const bool is_wide = device.kind() == DeviceKind::cuda && device.properties().processors >= 64;
  const std::int64_t width = is_wide ? 2048 : 64;
  const auto weights = [&](std::int64_t rows, std::int64_t columns, std::uint64_t seed) {
    return cast(normal({rows, columns}, seed) / std::sqrt(static_cast<double>(rows)), DType::f16);
  };
  const auto layers = [gate = weights(width, 4 * width, 1), up = weights(width, 4 * width, 2),
                       down = weights(4 * width, width, 3), head = weights(width, 32 * width, 5)](Tensor x) {
    for (int layer = 0; layer < 16; ++layer) {
      const Tensor row = rms_norm(x);
      x = x + matmul(silu(matmul(row, gate)) * matmul(row, up), down);
    }
    return matmul(rms_norm(x), head);
  };
  const Function step = compile(layers, {.tune = Tune::off});
  const std::vector arguments{cast(normal({1, width}, 4), DType::f16).to(device)};
  const std::string bits = digest_of(step.run(arguments));
  for (int run = 0; run < (is_wide ? 3000 : 2); ++run) ASSERT_EQ(digest_of(step.run(arguments)), bits) << "run " << run;
}

}  // namespace
}  // namespace rabbet::test
