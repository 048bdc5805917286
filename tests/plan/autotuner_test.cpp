// The tuner and its cache, against a provider that misbehaves on cue.
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "api/backends.h"
#include "core/disk_cache.h"
#include "core/fake_device.h"
#include "plan/choices.h"
#include "plan/harness.h"

namespace rabbet::test {
namespace {

namespace fs = std::filesystem;
using namespace detail;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;
using testing::UnorderedElementsAre;

/// A candidate is named after what it does. The honest ones, "slow" and "fast", take longer than all the others.
class Actor final : public Provider {
 public:
  std::vector<std::string> roles{"slow", "fast"};
  std::string title = "actor";
  std::string release = "1.0";
  bool library = false;
  size_t most_operations = SIZE_MAX;
  int64_t fusion_penalty = 0;                ///< Microseconds more for a matmul with an epilogue.
  int64_t forgetful_size = 0;                ///< For a result of this size, every candidate loses NaN.
  std::vector<int64_t> merged_microseconds;  ///< By the count of matmuls in a merged group. It takes no other.
  mutable std::atomic<int> launches = 0;
  mutable std::atomic<const Kernel*> last_launched = nullptr;

  std::string_view name() const override { return title; }
  std::string version() const override { return release.empty() ? throw Error("libactor is missing") : release; }
  bool is_library() const override { return library; }
  Fit accepts(const Group& group, const Target& /*target*/) const override {
    return operations_in(group) <= most_operations ? Fit{} : Fit::declined("too long");
  }
  Fit accepts_merged(const Group& group, const Target& /*target*/) const override {
    return products_in(group) < merged_microseconds.size() ? Fit{} : Fit::declined();
  }
  std::vector<std::string> candidates(const Group& /*group*/, DeviceImpl& /*device*/, Tune /*effort*/) const override {
    return roles;
  }
  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& role) const override {
    if (role == "unbuildable") fail("no such engine");
    auto kernel = std::make_unique<Act>(*this, role, group.output(0).size());
    kernel->honest = cpu::reference_provider().build(group, device, "default");
    kernel->microseconds = role == "slow" ? 30 : role == "fast" ? 20 : 10;
    if (group.anchored_by<MatMul>() && operations_in(group) > 1) kernel->microseconds += fusion_penalty;
    if (group.merged) kernel->microseconds = merged_microseconds[products_in(group)];
    if (role == "greedy") kernel->workspace_bytes = 2048;
    return kernel;
  }

 private:
  static size_t products_in(const Group& group) { return std::ranges::count_if(group.graph.nodes, &Node::is<MatMul>); }
  static size_t operations_in(const Group& group) {
    return std::ranges::count_if(group.graph.nodes, [](const Node& node) { return node.role() != Role::source; });
  }

  struct Act final : Kernel {
    Act(const Actor& by, std::string as, int64_t count) : actor(by), role(std::move(as)), size(count) {}

    void launch(const Launch& launch) const override {
      ++actor.launches;
      if (role == "crashing") fail("the launch failed");
      if (role == "fatal") {
        static_cast<FakeStream&>(launch.stream).is_lost = true;
        fail("an illegal address");
      }
      const std::span out(static_cast<float*>(launch.outputs[0]), size);
      const float old_tail = out.back();
      honest->launch(launch);
      const bool follows_itself = actor.last_launched.exchange(this) == this;
      static_cast<FakeStream&>(launch.stream).work(microseconds);
      if (role == "loner") static_cast<FakeStream&>(launch.stream).work(follows_itself ? 9 : 15);
      if (role == "short") out.back() = old_tail;
      for (float& value : out) {
        if (role == "lying") value *= 1.01F;
        if ((role == "forgetful" || size == actor.forgetful_size) && std::isnan(value)) value = 0;
      }
    }

    const Actor& actor;
    std::string role;
    size_t size;
    std::unique_ptr<Kernel> honest;
    int64_t microseconds = 0;
  };
};

Tensors rectify(const Tensors& in) { return {relu(in[0] + 1)}; }

Tensors layer(const Tensors& in) { return {relu(matmul(in[0], transpose(in[0])))}; }

/// Each test has an empty cache of its own.
class TunerTest : public testing::Test {
 protected:
  TunerTest() {
    setenv("RABBET_CACHE_DIR", cache.c_str(), 1);
    forget_rankings();
  }
  ~TunerTest() override {
    setenv("RABBET_CACHE_DIR", shared_cache.c_str(), 1);
    fs::remove_all(cache);
  }

  /// Builds a plan, and checks its result against the eager one.
  Explanation explain(const Function::Body& body = rectify, int64_t rows = 12) {
    const Tensors arguments{normal({rows, 8}, 1)};
    const auto plan = plan_of(body, arguments, settings);
    tuning_launches = actor.launches;
    EXPECT_THAT(call(*plan, arguments)[0].to_vector<float>(),
                testing::Pointwise(testing::FloatNear(1e-4F), body(arguments)[0].to_vector<float>()));
    actor.launches = 0;
    return plan->explanation();
  }

  /// The first step's winner and decision.
  std::string verdict(int64_t rows = 12) {
    const Step step = explain(rectify, rows).steps.at(0);
    return cat(step.winner.name, ' ', step.decision);
  }
  std::string verdict_in_a_new_process() {
    forget_rankings();
    return verdict();
  }

  fs::path only_entry() const { return fs::directory_iterator(cache / "tuning")->path(); }

  std::string shared_cache = std::getenv("RABBET_CACHE_DIR");
  fs::path cache = fs::temp_directory_path() / cat("rabbet-tuner-", getpid());
  Actor actor;
  PlanSettings settings{.device = &FakeDevice::instance(),
                        .providers = {&actor, &cpu::reference_provider()},
                        .may_tune = true,
                        .persistent = true};
  int tuning_launches = 0;
};

TEST_F(TunerTest, TheFastestThatIsRightWinsAndTheOthersSayWhy) {
  actor.roles = {"slow", "unbuildable", "crashing", "lying", "forgetful", "short", "greedy", "fast"};
  settings.options.workspace_limit = 1024;
  std::vector<std::pair<size_t, size_t>> progress;
  settings.options.on_progress = [&](size_t done, size_t total) { progress.emplace_back(done, total); };
  const Explanation explanation = explain();
  const Step& step = explanation.steps.at(0);
  EXPECT_EQ(step.decision, Decision::tuned);
  EXPECT_EQ(step.winner.name, "fast");
  EXPECT_NEAR(step.winner.microseconds.value_or(0), 20, 1e-9);
  EXPECT_EQ(step.others.at(0).name, "slow");

  std::map<std::string, std::string> reasons;
  for (const Candidate& other : step.others) reasons[other.name] = other.rejection;
  EXPECT_THAT(reasons, UnorderedElementsAre(Pair("slow", ""), Pair("unbuildable", "no such engine"),
                                            Pair("crashing", "the launch failed"), Pair("forgetful", "it loses a NaN"),
                                            Pair("lying", HasSubstr("where the reference gives")),
                                            Pair("short", HasSubstr("where the reference gives")),
                                            Pair("greedy", "it needs 2.0 KiB of workspace, and the limit is 1.0 KiB")));
  EXPECT_THAT(to_string(explanation), HasSubstr("actor fast, 20 us [tuned]\n    rival     actor slow, 30 us (1.5x)"));
  EXPECT_THAT(progress, ElementsAre(Pair(0, 1), Pair(1, 1)));
}

TEST_F(TunerTest, TheWorkspaceLimitIsPartOfTheCacheKey) {
  actor.roles = {"fast", "greedy"};
  EXPECT_EQ(explain().workspace_bytes, 2048);
  settings.options.workspace_limit = 2047;
  EXPECT_EQ(explain().workspace_bytes, 0);
}

TEST_F(TunerTest, FallsBackWhenEveryCandidateIsWrongAndSaysSoWhenItCannot) {
  actor.roles = {"lying", "short"};
  for (int round = 0; round < 2; ++round) {  // the second comes from the cache
    for (const Step& step : explain().steps) EXPECT_EQ(step.winner.provider, "reference");
  }
  actor.release = "";
  EXPECT_EQ(explain().steps.at(0).declined.at(0).rejection, "libactor is missing");
  settings.providers = {&actor};
  EXPECT_EQ(error_of([&] { explain(); }), "add: nothing on cpu can run it (actor: libactor is missing)");
}

TEST_F(TunerTest, AWrongKernelIsCaughtWhereTheNaNReachesEveryResult) {
  actor.roles = {"lying", "fast"};
  const Tensor weight = normal({8, 5}, 2);
  EXPECT_EQ(explain([&](const Tensors& in) { return Tensors{matmul(in[0], weight)}; }, 1).steps.at(0).winner.name,
            "fast");
}

TEST_F(TunerTest, AKernelThatWasRejectedNeverRuns) {
  actor.roles = {"lying"};
  settings.providers = {&actor};
  settings.options.tune = Tune::full;
  EXPECT_THAT(error_of([&] { explain(); }), HasSubstr("nothing on cpu can run it (actor: it gives"));
}

TEST_F(TunerTest, ALostDeviceIsAnErrorAndLeavesNothingInTheCache) {
  actor.roles = {"slow", "fatal", "fast"};
  EXPECT_THAT(error_of([&] { explain(); }), HasSubstr("was lost before or while actor fatal was tried"));
  FakeDevice::instance().streams[0].is_lost = false;
  actor.roles = {"slow", "fast"};
  EXPECT_EQ(verdict_in_a_new_process(), "fast tuned");
}

TEST_F(TunerTest, AWinOverAMissingLibraryEndsWithItsInstallation) {
  Actor library;
  library.title = "library";
  library.library = true;
  library.release = "";
  library.roles = {"fastest"};
  settings.providers = {&actor, &library};
  EXPECT_EQ(verdict(), "fast tuned");
  EXPECT_EQ(verdict_in_a_new_process(), "fast cached");
  library.release = "1.0";
  EXPECT_EQ(verdict_in_a_new_process(), "fastest tuned");
}

TEST_F(TunerTest, TheCacheDropsWhatWasUsedLeastRecently) {
  constexpr auto section = disk_cache::Section::kernels;
  const std::string value(100'000, 'v');
  setenv("RABBET_CACHE_LIMIT_MB", "1", 1);
  disk_cache::store(section, "favourite", value);
  std::ofstream(cache / "kernels" / "notes.txt") << "the user's";
  for (int i = 0; i < 40; ++i) {
    disk_cache::store(section, cat(i), value);
    EXPECT_TRUE(disk_cache::load(section, "favourite")) << i;
  }
  unsetenv("RABBET_CACHE_LIMIT_MB");
  std::uintmax_t bytes = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(cache / "kernels")) bytes += entry.file_size();
  EXPECT_LE(bytes, 1 << 20);
  EXPECT_TRUE(disk_cache::load(section, "39") && !disk_cache::load(section, "0"));
  EXPECT_TRUE(fs::exists(cache / "kernels" / "notes.txt"));
}

TEST_F(TunerTest, ALoneCandidateIsNeitherTimedNorChecked) {
  actor.roles = {"slow"};
  EXPECT_EQ(verdict(), "slow heuristic");
  EXPECT_EQ(tuning_launches, 0);
}

TEST_F(TunerTest, OffTakesTheFirstGuessUnlessALibraryLosesNaN) {
  settings.options.tune = Tune::off;
  EXPECT_EQ(verdict(), "slow heuristic");
  EXPECT_EQ(tuning_launches, 0);
  actor.library = true;
  actor.roles = {"unbuildable", "forgetful", "fast"};
  EXPECT_EQ(verdict(), "fast heuristic");
}

TEST_F(TunerTest, ABorrowedLibraryKernelIsCheckedForLostNaN) {
  actor.library = true;
  EXPECT_EQ(verdict(), "fast tuned");
  settings.may_tune = false;
  EXPECT_EQ(verdict(13), "fast borrowed");
  actor.forgetful_size = 14 * 8;
  EXPECT_EQ(explain(rectify, 14).steps.back().winner.provider, "reference");
}

TEST_F(TunerTest, APlanIsBuiltWhenThereIsNoMemoryToCheckALibrary) {
  actor.library = true;
  const Tensors arguments{normal({1 << 8, 8}, 1)};
  Arena& arena = settings.device->arena();
  arena.trim();
  arena.set_limit(0);
  Step last;
  EXPECT_NO_THROW(last = plan_of(rectify, arguments, settings)->explanation().steps.back());
  arena.set_limit(SIZE_MAX);
  EXPECT_EQ(last.winner.provider, "reference");
  EXPECT_EQ(verdict(1 << 8), "fast tuned");  // the shortage left nothing in the cache
}

TEST_F(TunerTest, ACachedKernelOfOurOwnLoadsNoLibrary) {
  struct Library final : Provider {
    std::string_view name() const override { return "library"; }
    std::string version() const override { return cat(++loads); }
    bool is_library() const override { return true; }
    Fit accepts(const Group& /*group*/, const Target& /*target*/) const override { return {}; }
    std::unique_ptr<Kernel> build(const Group& /*group*/, DeviceImpl& /*device*/,
                                  const std::string& /*name*/) const override {
      fail("no such engine");
    }
    mutable int loads = 0;
  } library;
  settings.providers = {&actor, &library};
  EXPECT_EQ(verdict(), "fast tuned");
  EXPECT_GT(std::exchange(library.loads, 0), 0);
  EXPECT_EQ(verdict_in_a_new_process(), "fast cached");
  EXPECT_EQ(library.loads, 0);
}

/// Three products of different sizes in a row.
Tensors three_layers(const Tensors& in) {
  Tensor x = in[0];
  for (const int64_t width : {2, 3, 4})
    x = matmul(x, from_host(std::vector<float>(x.shape()[1] * width, 0.5F), {x.shape()[1], width}));
  return {x};
}

TEST_F(TunerTest, NeighboursMergeWhereThatSavesMost) {
  settings.target.kind = DeviceKind::cuda;
  const auto steps_when = [&](int64_t pair, int64_t triple) {
    fs::remove_all(cache);
    forget_rankings();
    actor.merged_microseconds = {0, 0, pair, triple};
    return steps_of(explain(three_layers));
  };
  EXPECT_EQ(steps_when(45, 70), "matmul, matmul, matmul");
  EXPECT_THAT(steps_when(30, 55), testing::AnyOf("matmul+matmul, matmul", "matmul, matmul+matmul"));
  EXPECT_EQ(steps_when(30, 45), "matmul+matmul+matmul");

  forget_rankings();
  EXPECT_EQ(explain(three_layers).steps.at(0).decision, Decision::cached);
  EXPECT_EQ(tuning_launches, 0);
}

TEST_F(TunerTest, TheBestKernelAloneCanLoseInAChain) {
  actor.roles = {"loner", "fast"};
  EXPECT_EQ(verdict(), "loner tuned");
  settings.target.kind = DeviceKind::cuda;
  for (const Decision decision : {Decision::tuned, Decision::cached}) {
    const Step step = explain(three_layers).steps.at(1);
    EXPECT_EQ(cat(step.winner.name, ' ', step.decision), cat("fast ", decision));
    EXPECT_EQ(step.others.at(0).microseconds, 19);
    forget_rankings();
  }
}

TEST_F(TunerTest, ALibraryThatWinsInAChainAlsoWinsInTheCache) {
  actor.roles = {"loner"};
  Actor library;
  library.title = "library";
  library.roles = {"fast"};
  library.library = true;
  settings.providers.insert(settings.providers.begin(), &library);
  settings.target.kind = DeviceKind::cuda;
  for (const Decision decision : {Decision::tuned, Decision::cached}) {
    const Step step = explain(three_layers).steps.at(1);
    EXPECT_EQ(cat(step.winner.provider, ' ', step.decision), cat("library ", decision));
    forget_rankings();
  }
}

TEST_F(TunerTest, AChainIsTunedBesideConstantsThatALibraryDerives) {
  actor.roles = {"loner", "fast"};
  actor.library = true;
  settings.target.kind = DeviceKind::cuda;
  const Tensor table = normal({12, 4}, 2);
  const auto body = [&](const Tensors& in) { return Tensors{three_layers(in)[0] * relu(table)}; };
  EXPECT_EQ(explain(body).steps.at(1).winner.name, "fast");
}

TEST_F(TunerTest, APinnedMergerBeatsThoseThatOverlapIt) {
  settings.target.kind = DeviceKind::cuda;
  actor.merged_microseconds = {0, 0, 30, 45};
  const Step merged = explain(three_layers).steps.at(0);
  settings.pins[merged.id] = *std::ranges::find(merged.others, "actor", &Candidate::provider);
  const Explanation pinned = explain(three_layers);
  EXPECT_EQ(steps_of(pinned), "matmul+matmul+matmul");
  EXPECT_EQ(pinned.steps.at(0).decision, Decision::pinned);
}

TEST_F(TunerTest, ALaterShapeDoesNotBorrowACandidateThatWasWrong) {
  actor.roles = {"lying", "short"};
  explain();
  settings.may_tune = false;
  for (const Step& step : explain(rectify, 13).steps) EXPECT_EQ(step.winner.provider, "reference");
}

TEST_F(TunerTest, AnErrorSaysThatLibrariesAreOff) {
  settings.providers = {};
  settings.options.libraries = false;
  EXPECT_EQ(error_of([&] { explain(); }), "add: nothing on cpu can run it (libraries are turned off)");
  if (providers_for(DeviceKind::cuda).empty()) return;
  EXPECT_EQ(error_of([] { Function(rectify, {.providers = {"cusolver"}, .libraries = false}); }),
            "compile: the provider 'cusolver' is a library, but libraries are turned off");
}

TEST_F(TunerTest, FusedIsTimedAgainstSplit) {
  actor.library = true;
  actor.fusion_penalty = 10;
  const Explanation fused = explain(layer);
  EXPECT_EQ(steps_of(fused), "matmul+relu");
  EXPECT_THAT(to_string(fused), HasSubstr("split after operation 1, 40 us"));

  actor.release = "2.0";
  actor.fusion_penalty = 100;
  const Explanation split = explain(layer);
  EXPECT_EQ(steps_of(split), "matmul, relu");
  EXPECT_THAT(to_string(split), HasSubstr("actor fast (fused with the next step), 120 us"));
  forget_rankings();
  EXPECT_EQ(steps_of(explain(layer)), "matmul, relu");
  EXPECT_EQ(tuning_launches, 0);

  const Candidate& rival = split.steps.at(0).others.back();
  settings.pins[rival.step] = rival;
  EXPECT_EQ(steps_of(explain(layer)), "matmul+relu");
}

TEST_F(TunerTest, AGroupThatNobodyTakesIsSplit) {
  actor.most_operations = 2;
  const auto chain = [](const Tensors& in) { return Tensors{tanh(exp(-abs(layer(in)[0])))}; };
  EXPECT_EQ(steps_of(explain(chain)), "matmul+relu, abs+negative, exp+tanh");
}

TEST_F(TunerTest, EqualGroupsAreTimedOnce) {
  actor.library = true;
  const auto scans = [](int count) {
    return [=](Tensors in) {
      for (int i = 0; i < count; ++i) in[0] = cumsum(in[0]);
      return in;
    };
  };
  explain(scans(1));
  const int for_one = tuning_launches;
  actor.release = "2.0";
  const Explanation three = explain(scans(3));
  EXPECT_EQ(three.steps.at(0).id, three.steps.at(2).id);
  EXPECT_GT(for_one, 0);
  EXPECT_EQ(tuning_launches, for_one);
}

TEST_F(TunerTest, LaterShapesBorrowFromTheNearest) {
  EXPECT_EQ(verdict(4), "fast tuned");
  actor.roles = {"slow", "greedy"};
  EXPECT_EQ(verdict(400), "greedy tuned");
  settings.may_tune = false;
  EXPECT_EQ(verdict(9), "fast borrowed");
  EXPECT_EQ(verdict(200), "greedy borrowed");
  EXPECT_EQ(tuning_launches, 0);
  forget_rankings();
  EXPECT_EQ(verdict(9), "slow heuristic");
}

TEST_F(TunerTest, APinOverridesTheWinner) {
  Candidate loser = explain().steps.at(0).others.at(0);
  settings.pins[loser.step] = loser;
  EXPECT_EQ(verdict(), "slow pinned");
  settings.pins[loser.step].name = "unbuildable";
  EXPECT_EQ(error_of([&] { explain(); }),
            cat("pin: actor unbuildable cannot run step ", loser.step, ": no such engine"));
}

TEST_F(TunerTest, ANewProcessReadsTheCacheUnlessItIsStale) {
  actor.library = true;
  EXPECT_EQ(verdict(), "fast tuned");
  EXPECT_EQ(verdict_in_a_new_process(), "fast cached");
  EXPECT_EQ(tuning_launches, 0);
  settings.options.tune = Tune::full;
  EXPECT_EQ(verdict(), "fast tuned") << "a quick result does not answer for a full search";
  actor.release = "2.0";
  EXPECT_EQ(verdict(), "fast tuned");
  settings.options.tune = Tune::quick;
  EXPECT_EQ(verdict(), "fast cached");
}

TEST_F(TunerTest, ADamagedCacheIsOnlyAMiss) {
  explain();
  const fs::path entry = only_entry();
  const auto overwrite = [&](std::streamoff position) { std::fstream(entry).seekp(position) << '7'; };
  const std::vector<std::function<void()>> damages{
      [&] { fs::resize_file(entry, fs::file_size(entry) / 2); },
      [&] { fs::resize_file(entry, fs::file_size(entry) - 2); }, [&] { fs::resize_file(entry, 0); },
      [&] { overwrite(std::ssize(std::string_view("rabbet "))); },  // the version
      [&] { overwrite(static_cast<std::streamoff>(fs::file_size(entry)) - 3); }};
  for (const auto& damage : damages) {
    damage();
    EXPECT_EQ(verdict_in_a_new_process(), "fast tuned");
    EXPECT_EQ(verdict_in_a_new_process(), "fast cached");
  }
}

TEST_F(TunerTest, ACacheThatCannotBeWrittenIsOnlyAMiss) {
  fs::create_directories(cache / "tuning");
  fs::permissions(cache / "tuning", fs::perms::owner_read | fs::perms::owner_exec);
  EXPECT_EQ(verdict(), "fast tuned");
  // Permissions do not stop root, but a file in the folder's place does.
  fs::remove_all(cache / "tuning");
  std::ofstream(cache / "tuning") << "not a folder";
  for (int round = 0; round < 2; ++round) EXPECT_EQ(verdict_in_a_new_process(), "fast tuned");
}

// The cache takes no locks and keeps nothing in memory, so threads race on its files just as processes do.
TEST_F(TunerTest, RacingWritersLeaveWholeEntries) {
  const std::array values{std::string(50'000, 'a'), std::string(70'000, 'b')};
  const auto race = [&](const std::string& own) {
    for (int round = 0; round < 50; ++round) {
      disk_cache::store(disk_cache::Section::tuning, "key", own);
      const std::optional<std::string> seen = disk_cache::load(disk_cache::Section::tuning, "key");
      EXPECT_TRUE(!seen || seen == values[0] || seen == values[1]);
    }
  };
  {
    const std::jthread rival(race, values[0]);
    race(values[1]);
  }
  EXPECT_TRUE(disk_cache::load(disk_cache::Section::tuning, "key"));
  EXPECT_EQ(std::distance(fs::directory_iterator(cache / "tuning"), {}), 1);
}

}  // namespace
}  // namespace rabbet::test
