// Pitfalls of memory, streams, threads and the disk cache.
#include <filesystem>
#include <fstream>
#include <future>
#include <thread>

#include "pitfalls/pitfall.h"
#include "support/process.h"

namespace rabbet::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

Tensor doubled(const Tensor& x) { return x + x; }
Tensor taken(const Tensor& x, const Tensor& at) { return take(x, at); }

TEST_P(Pitfall, OutOfMemory) {
  const Tensor x = floats({1, 2}, {2});
  device.trim_memory();
  const MemoryStats before = device.memory();
  const auto limit = static_cast<int64_t>(before.reserved + (8 << 20));
  // Twice the limit, in a value between two steps.
  const auto last_sums =
      prepare([](const Tensor& a, const Tensor& rows) { return select(cumsum(rows * a, 0), 0, -1) + 0.5; });
  const auto rows = [&](int64_t count) { return broadcast_to(x, {count, 2}); };
  device.set_memory_limit(limit);
  EXPECT_THAT(error_of([&] { last_sums({x, rows(limit / 4)}); }),
              testing::AllOf(HasSubstr("out of memory on " + device.name() + ": asked for"), HasSubstr("a limit of")));
  EXPECT_THAT(values(last_sums({x, rows(3)})[0]), are({3.5, 12.5}));
  device.set_memory_limit(before.limit);
}

TEST_P(Pitfall, ReuseAcrossStreams) {
  const auto twice = prepare(doubled);
  const auto delay = prepare([](const Tensor& x) { return argsort(x); });
  const Tensor many = zeros({1 << 18}, DType::f32, device);
  const Stream other(device);
  for (int round = 0; round < 2; ++round) {  // the first compiles, which outlasts the delay
    Tensor block = ones({1024}, DType::f32, device);
    Tensor result;
    {
      const StreamScope scope(other);
      delay({many});
      result = twice({block})[0];
    }
    block = {};
    Tensors litter(8);
    for (Tensor& next : litter) next = full({1024}, 5, DType::f32, device);
    EXPECT_THAT(range_of(result), are({2, 2}));
  }
}

TEST_P(Pitfall, SharedPlans) {
  const auto shared = prepare([](const Tensor& x) { return cumsum(cumsum(cumsum(cumsum(cumsum(x))))); });
  std::vector<std::jthread> threads(8);
  for (int id = 0; id < 8; ++id) {
    threads[id] = std::jthread([&, id] {
      for (int call = 0; call < 25; ++call) {
        const auto value = static_cast<float>(100 * id + call);
        EXPECT_THAT(values(shared({floats({value, value}, {2})})[0]), are({value, 6 * value}));
      }
    });
  }
}

TEST_P(Pitfall, DamagedCache) {
  if (std::getenv("RABBET_PITFALL_CHILD") != nullptr) {
    const auto body = prepare([](const Tensor& x) { return x * x; }, {.tune = Tune::full});
    EXPECT_THAT(values(body({from_host(Floats{2, 3}, {2}, device)})[0]), are({4, 9}));
    return;
  }
  std::string cache = fs::temp_directory_path() / "rabbet-cache-XXXXXX";
  ASSERT_NE(mkdtemp(cache.data()), nullptr);
  const auto passes = [&] {
    return passes_in_a_new_process("RABBET_PITFALL_CHILD=1 RABBET_CACHE_DIR='" + cache + "'");
  };
  const auto for_each_entry = [&](void (*damage)(const fs::path&)) {
    for (const auto& entry : fs::recursive_directory_iterator(cache)) {
      if (entry.is_regular_file()) damage(entry.path());
    }
  };
  EXPECT_TRUE(passes());
  EXPECT_EQ(fs::is_empty(cache), !is_compiled() && device.kind() == DeviceKind::cpu);

  for_each_entry([](const fs::path& entry) { fs::resize_file(entry, fs::file_size(entry) / 2); });
  std::future<bool> rival = std::async(std::launch::async, passes);
  EXPECT_TRUE(passes());
  EXPECT_TRUE(rival.get());

  for_each_entry([](const fs::path& entry) { std::fstream(entry) << "rabbet 7"; });
  const auto allow_writes = [&](fs::perm_options change) {
    for (const auto& entry : fs::directory_iterator(cache)) fs::permissions(entry, fs::perms::owner_write, change);
  };
  allow_writes(fs::perm_options::remove);
  EXPECT_TRUE(passes());
  allow_writes(fs::perm_options::add);
  fs::remove_all(cache);
}

/// The CPU throws in the call itself, so only a GPU has results that carry an error.
class BadIndex : public Pitfall {
 protected:
  void SetUp() override {
    Pitfall::SetUp();
    if (IsSkipped()) return;
    x = floats({1, 2, 3}, {3});
    device.synchronize();
  }
  void TearDown() override {
    if (!IsSkipped()) error_of([&] { device.synchronize(); });
  }

  Tensor pick(int index) const { return run(taken, {x, from_host({index}, {1}, device)}); }
  template <class F>
  static Tensor on(const Stream& stream, const F& work) {
    const StreamScope scope(stream);
    return work();
  }
  static std::string error_in(const Tensor& result) {
    return error_of([&] { result.to_vector<float>(); });
  }

  Tensor x;
};

INSTANTIATE_TEST_SUITE_P(On, BadIndex, testing::Combine(testing::Values("cuda"), testing::Values("eager", "compiled")),
                         [](const auto& on) { return std::get<0>(on.param) + '_' + std::get<1>(on.param); });

TEST_P(BadIndex, FollowsWhatOtherStreamsDeriveAndSparesTheirNextResults) {
  const Stream first(device);
  const Stream second(device);
  const Stream third(device);
  const auto through_all = [&](int index) {
    const Tensor picked = on(first, [&] { return pick(index); });
    const Tensor twice = on(second, [&] { return run(doubled, {picked}); });
    return on(third, [&] { return run(doubled, {twice}); });
  };
  EXPECT_THAT(error_in(through_all(3)), HasSubstr("out of range"));
  EXPECT_THAT(values(through_all(2)), are({12}));
}

TEST_P(BadIndex, IsReportedWhereItHappenedAndToEachReaderWhoeverIsFirst) {
  for (const bool reader_is_first : {true, false}) {
    const Stream reader(device);
    const Tensor bad = pick(3);
    on(reader, [&] { return run(doubled, {bad}); });
    if (reader_is_first) {
      EXPECT_THROW(reader.synchronize(), Error);
    }
    EXPECT_THAT(error_in(bad), HasSubstr("out of range"));
    if (!reader_is_first) {
      EXPECT_THROW(reader.synchronize(), Error);
    }
    EXPECT_NO_THROW(reader.synchronize());
  }
}

TEST_P(BadIndex, SparesReadersOfWhatItsStreamFinishedBefore) {
  const Tensor bad = pick(3);
  std::jthread([&] { EXPECT_THAT(values(x), are({1, 2, 3})); }).join();
  std::jthread([&] { EXPECT_THAT(values(pick(1)), are({2})); }).join();
  EXPECT_THAT(error_in(bad), HasSubstr("out of range"));
}

TEST_P(BadIndex, FollowsAWriteIntoAnOlderTensorAndAPinnedCopy) {
  const Tensor older = floats({0}, {1});
  device.synchronize();
  older.copy_from(pick(3));
  std::jthread([&] { EXPECT_THAT(error_in(run(doubled, {older})), HasSubstr("out of range")); }).join();
  EXPECT_THROW(device.synchronize(), Error);

  const Tensor pinned = empty_pinned({1}, DType::f32);
  pinned.copy_from(pick(3));
  EXPECT_THAT(error_of([&] { doubled(pinned); }), HasSubstr("out of range"));
}

}  // namespace
}  // namespace rabbet::test
