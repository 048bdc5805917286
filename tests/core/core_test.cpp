// The arena, the ordering of streams by buffers, and the narrow floats.
#include <bit>
#include <cmath>
#include <limits>
#include <map>
#include <random>

#include "core/fake_device.h"
#include "support/support.h"

namespace rabbet::test {
namespace {

using detail::Arena;
using detail::StreamImpl;
using testing::HasSubstr;

constexpr size_t kib = size_t{1} << 10;
constexpr size_t mib = size_t{1} << 20;

std::uintptr_t address_of(const Arena::Chunk* chunk) { return std::bit_cast<std::uintptr_t>(chunk->data); }

/// What an arena must never do, checked on addresses alone.
struct Ledger {
  struct Freed {
    std::uintptr_t end;
    Clock last_use;
  };
  std::map<std::uintptr_t, std::uintptr_t> regions;  ///< From the start to the end.
  std::map<std::uintptr_t, std::uintptr_t> live;
  std::map<std::uintptr_t, Freed> freed;
  size_t reserved = 0;

  bool is_in_one_region(std::uintptr_t begin, std::uintptr_t end) const {
    const auto after = regions.upper_bound(begin);
    return after != regions.begin() && end <= std::prev(after)->second;
  }
  bool overlaps_live(std::uintptr_t begin, std::uintptr_t end) const {
    const auto after = live.lower_bound(end);
    return after != live.begin() && std::prev(after)->second > begin;
  }
  /// Takes a range out of the freed ones, and returns when the last work on any of it ends.
  Clock reclaim(std::uintptr_t begin, std::uintptr_t end) {
    Clock last_use;
    for (auto at = freed.lower_bound(end); at != freed.begin() && std::prev(at)->second.end > begin;
         at = freed.lower_bound(end)) {
      const auto [start, range] = *--at;
      last_use.join(range.last_use);
      if (start < begin) {
        at->second.end = begin;
      } else {
        freed.erase(at);
      }
      if (range.end > end) freed[end] = range;
    }
    return last_use;
  }
};

/// Its regions have no memory behind them. They touch, so that a merge across two would show.
class Addresses final : public detail::MemorySource {
 public:
  explicit Addresses(Ledger& ledger) : ledger_(ledger) {}

  std::byte* acquire(size_t bytes) override {
    if (ledger_.reserved + bytes > 1024 * mib) return nullptr;
    ledger_.reserved += bytes;
    ledger_.regions[next_] = next_ + bytes;
    return std::bit_cast<std::byte*>(std::exchange(next_, next_ + bytes));
  }

  void release(std::byte* region) noexcept override {
    const auto begin = std::bit_cast<std::uintptr_t>(region);
    const std::uintptr_t end = ledger_.regions.extract(begin).mapped();
    ledger_.reserved -= end - begin;
    EXPECT_FALSE(ledger_.overlaps_live(begin, end));
    EXPECT_TRUE(FakeDevice::instance().finished.covers(ledger_.reclaim(begin, end))) << "released with work pending";
  }

 private:
  Ledger& ledger_;
  std::uintptr_t next_ = mib;
};

class ArenaTest : public testing::Test {
 protected:
  /// Frees a chunk that `user` has just queued work on.
  void use_and_free(Arena::Chunk* chunk, FakeStream& user) {
    user.work();
    arena.free(chunk, std::array<StreamImpl*, 1>{&user});
  }

  FakeDevice& device = FakeDevice::instance();
  FakeStream& first = device.streams[0];
  FakeStream& second = device.streams[1];
  Ledger ledger;
  Arena arena{"fake", std::make_unique<Addresses>(ledger)};
};

TEST_F(ArenaTest, RisingSizesLeaveNoRegionsBehindAndARepeatedPatternSettles) {
  std::vector<Arena::Chunk*> kept;
  for (size_t size = 20 * mib; size <= 300 * mib; size += 3 * mib) {
    use_and_free(arena.allocate(size, first), first);
    kept.push_back(arena.allocate(600 * kib, first));  // which must pin none of those regions
    ASSERT_LE(ledger.reserved, size + 100 * mib);
  }
  const auto regions = ledger.regions;
  for (const size_t size : {40 * mib, 299 * mib, 100 * mib}) use_and_free(arena.allocate(size, first), first);
  EXPECT_EQ(ledger.regions, regions);
  for (Arena::Chunk* chunk : kept) use_and_free(chunk, first);
}

TEST_F(ArenaTest, AMillionRandomStepsNeitherOverlapNorRaceAndAllMergesBack) {
  struct Held {
    Arena::Chunk* chunk;
    std::vector<StreamImpl*> users;
    Clock last_use;
  };
  constexpr size_t limit = 96 * mib;  // tight enough to reach every remedy, and to run out
  arena.set_limit(limit);
  std::mt19937_64 random(2024);
  std::vector<Held> held;
  size_t held_bytes = 0;
  size_t refusals = 0;
  size_t borrowed = 0;
  const auto free_one = [&] {
    std::swap(held[random() % held.size()], held.back());
    const Held& last = held.back();
    ledger.freed[address_of(last.chunk)] = {ledger.live.extract(address_of(last.chunk)).mapped(), last.last_use};
    held_bytes -= last.chunk->size;
    arena.free(last.chunk, last.users);
    held.pop_back();
  };

  for (int step = 0; step < 1'000'000; ++step) {
    FakeStream& stream = device.streams[random() % Clock::streams];
    const auto action = random() % 10'000;
    if (action < 4000 && held.size() < 200) {
      const size_t bytes = random() % (size_t{64} << (random() % 18));
      Arena::Chunk* chunk = nullptr;
      try {
        chunk = arena.allocate(bytes, stream);
      } catch (const OutOfMemory&) {
        ++refusals;
        continue;
      }
      const std::uintptr_t begin = address_of(chunk);
      const std::uintptr_t end = begin + chunk->size;
      ASSERT_TRUE(chunk->size >= bytes && chunk->size <= bytes + Arena::alignment && begin % Arena::alignment == 0);
      ASSERT_TRUE(ledger.is_in_one_region(begin, end) && ledger.reserved <= limit) << "step " << step;
      ASSERT_FALSE(ledger.overlaps_live(begin, end)) << "step " << step;
      ASSERT_TRUE(stream.is_after(ledger.reclaim(begin, end))) << "reused too early, at step " << step;
      ledger.live[begin] = end;
      held_bytes += chunk->size;
      borrowed += chunk->bin->stream != &stream ? 1 : 0;
      held.push_back({chunk, {&stream}, stream.work()});
    } else if (action < 7950 && !held.empty()) {
      free_one();
    } else if (action < 9500 && !held.empty()) {
      Held& shared = held[random() % held.size()];
      stream.follow(*shared.users[0]);
      shared.users.push_back(&stream);
      shared.last_use.join(stream.work());
    } else if (action < 9995) {
      stream.synchronize();
    } else {
      arena.trim();
      ASSERT_EQ(arena.stats().in_use, held_bytes);
      ASSERT_EQ(arena.stats().reserved, ledger.reserved);
    }
  }
  EXPECT_GT(refusals, 0);
  EXPECT_GT(borrowed, 0);

  while (!held.empty()) free_one();
  arena.trim();  // releases only regions that are one free chunk again
  EXPECT_EQ(arena.stats().in_use, 0);
  EXPECT_EQ(arena.stats().reserved, 0);
  EXPECT_TRUE(ledger.regions.empty());
}

TEST_F(ArenaTest, TakesTheBestFitAndMergesNeighbours) {
  std::vector<Arena::Chunk*> chunks;
  for (const size_t size : {8, 1, 2, 1, 4, 1}) chunks.push_back(arena.allocate(size * kib, first));
  const std::uintptr_t start = address_of(chunks[0]);
  for (const size_t i : {0, 2, 4}) use_and_free(chunks[i], first);

  Arena::Chunk* fitted = arena.allocate(3 * kib, first);
  EXPECT_EQ(address_of(fitted), start + 12 * kib);
  use_and_free(chunks[1], first);
  Arena::Chunk* merged = arena.allocate(11 * kib, first);
  EXPECT_EQ(address_of(merged), start);
  for (Arena::Chunk* chunk : {fitted, merged, chunks[3], chunks[5]}) use_and_free(chunk, first);
  EXPECT_EQ(arena.stats().largest_free_block, arena.stats().reserved);
}

TEST_F(ArenaTest, AChunkThatAnotherStreamUsedWaitsForItsEvent) {
  Arena::Chunk* shared = arena.allocate(kib, first);
  const std::uintptr_t address = address_of(shared);
  use_and_free(shared, second);
  EXPECT_EQ(arena.stats().in_use, kib);
  Arena::Chunk* early = arena.allocate(kib, first);
  EXPECT_NE(address_of(early), address);

  second.synchronize();
  Arena::Chunk* late = arena.allocate(kib, first);
  EXPECT_EQ(address_of(late), address);
  for (Arena::Chunk* chunk : {early, late}) use_and_free(chunk, first);
}

TEST_F(ArenaTest, KeepsStatisticsAndTrimsOnlyFreeRegions) {
  Arena::Chunk* small = arena.allocate(1000, first);
  use_and_free(arena.allocate(40 * mib, first), first);
  MemoryStats stats = arena.stats();
  EXPECT_EQ(stats.in_use, 1024);
  EXPECT_EQ(stats.peak, 40 * mib + 1024);
  EXPECT_EQ(stats.reserved, ledger.reserved);
  EXPECT_EQ(stats.largest_free_block, 40 * mib);

  const size_t reserved = stats.reserved;
  arena.trim();
  arena.reset_peak();
  stats = arena.stats();
  EXPECT_EQ(stats.reserved, reserved - 40 * mib);
  EXPECT_EQ(stats.peak, 1024);
  use_and_free(small, first);
}

TEST_F(ArenaTest, RunningOutGivesTheSizesAndLosesNothing) {
  EXPECT_THAT(error_of([&] { arena.allocate(SIZE_MAX, first); }), HasSubstr("no limit set"));
  arena.set_limit(10 * mib);
  Arena::Chunk* held = arena.allocate(6 * mib, first);
  EXPECT_EQ(error_of([&] { arena.allocate(5 * mib, first); }),
            "out of memory on fake: asked for 5.0 MiB with 6.0 MiB in use, 6.0 MiB reserved, a largest free block of "
            "0 B and a limit of 10.0 MiB");
  use_and_free(arena.allocate(4 * mib, first), first);
  use_and_free(held, second);
  use_and_free(arena.allocate(10 * mib, second), second);  // needs both regions back
  arena.set_limit(mib);
  EXPECT_EQ(ledger.reserved, 0);
}

TEST(BufferTest, OrdersTheStreamsThatUseIt) {
  FakeDevice& device = FakeDevice::instance();
  auto& [writer, reader, other] = device.streams;
  detail::Buffer buffer(device.arena(), kib, writer);
  const Clock written = writer.work();
  buffer.read_on(reader);
  EXPECT_TRUE(reader.is_after(written));
  const Clock read = reader.work();
  buffer.read_on(other);
  EXPECT_FALSE(other.is_after(read)) << "readers need not wait for each other";
  buffer.write_on(writer);
  EXPECT_TRUE(writer.is_after(read));
  const Clock rewritten = writer.work();
  buffer.read_on(reader);
  EXPECT_TRUE(reader.is_after(rewritten));
}

TEST(BufferTest, KeepsTheCallersMemoryUntilItsWorkIsDone) {
  FakeDevice& device = FakeDevice::instance();
  const auto memory = std::make_shared<int>();
  {
    detail::Buffer buffer(device, memory.get(), memory, false);
    buffer.read_on(device.streams[1]);
    device.streams[1].work();
  }
  EXPECT_EQ(memory.use_count(), 2);
  device.streams[1].synchronize();
  device.release_finished_owners();
  EXPECT_EQ(memory.use_count(), 1);
}

/// Every finite value against IEEE 754's formula, and both sides of every tie between two neighbours.
template <class Narrow>
void check_rounding(int mantissa_bits) {
  const int bias = (1 << (14 - mantissa_bits)) - 1;
  const int infinity = (2 * bias + 1) << mantissa_bits;
  const auto value_of = [&](int bits) {
    const int exponent = bits >> mantissa_bits;
    const int mantissa = bits % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  };
  for (int bits = 0; bits < infinity; ++bits) {
    const double value = value_of(bits);
    const double tie = (value + value_of(bits + 1)) / 2;
    ASSERT_EQ(Narrow(value).bits, bits);
    ASSERT_EQ(Narrow(-value).bits, bits | 0x8000);
    ASSERT_EQ(static_cast<float>(Narrow(-value)), -value);
    ASSERT_EQ(Narrow(tie).bits, bits + bits % 2);
    ASSERT_EQ(Narrow(std::nextafter(tie, 0)).bits, bits);  // rounding through f32 would take these two for the tie
    ASSERT_EQ(Narrow(std::nextafter(tie, 1e300)).bits, bits + 1);
  }
  EXPECT_EQ(Narrow(1e300).bits, infinity);
  EXPECT_EQ(Narrow(1e-300).bits, 0);
  constexpr float infinite = std::numeric_limits<float>::infinity();
  EXPECT_EQ(static_cast<float>(Narrow(-infinite)), -infinite);
  EXPECT_TRUE(std::isnan(static_cast<float>(Narrow(std::nan("")))));
}

TEST(NarrowFloats, HalfRoundsToNearestEven) { check_rounding<Half>(10); }

TEST(NarrowFloats, BFloat16RoundsToNearestEven) { check_rounding<BFloat16>(7); }

}  // namespace
}  // namespace rabbet::test
