// What lanes, warps and blocks do together: shuffles, votes, barriers and mbarriers.
#include <algorithm>

#include "machine.h"

namespace simulator {
namespace {

/// It lives in shared memory, so poison or a stray store leaves it invalid.
struct Mbarrier {
  static constexpr u64 valid = 2;
  i64 bytes : 21;
  u64 expected : 20, pending : 20, phase : 1, tag : 2;
};

Mbarrier read_barrier(SharedAddress at) {
  Mbarrier barrier{};
  std::memcpy(&barrier, at.block->shared_at(at.offset, 8, Access::read), 8);
  if (barrier.tag != Mbarrier::valid)
    fault("no mbarrier is initialised at ", at.offset - first_shared_address, " in the block of rank ", at.block->rank);
  return barrier;
}

void write_barrier(SharedAddress at, Mbarrier barrier) {
  std::memcpy(at.block->shared_at(at.offset, 8, Access::write), &barrier, 8);
  at.block->cluster->idle_rounds = 0;
}

/// Lets copies land, oldest first, and no more of them than it takes.
bool phase_is_over(SharedAddress at, u32 parity) {
  std::vector<Deferred>& incoming = at.block->incoming;
  while (read_barrier(at).phase == parity) {
    const auto copy = std::ranges::find(incoming, at.offset, &Deferred::key);
    if (copy == incoming.end()) return false;
    const std::function<void()> finish = std::move(copy->finish);
    incoming.erase(copy);
    finish();
  }
  return true;
}

std::string describe(SharedAddress at) {
  const Mbarrier barrier = read_barrier(at);
  return "the mbarrier at " + to_text(at.offset - first_shared_address) + ", in a phase of parity " +
         to_text(barrier.phase) + ", lacks " + to_text(barrier.pending) + " of " + to_text(barrier.expected) +
         " arrivals and " + to_text(barrier.bytes) + " bytes";
}

Handler mbarrier(Statement& s) {
  s.ignore_memory_hints();
  const Space space = take_space(s);
  const bool arrives = s.take("arrive"), waits = s.choose({"try_wait", "test_wait"}) >= 0;
  const size_t first = arrives || waits ? 1 : 0;
  const auto locate = [space, at = s.operands.at(first)](Warp& w) { return w.shared_address(space, w.address(at), 8); };
  const Reg result = s.reg(0), value = s.reg(first + 1);
  if (waits) {
    s.take("parity");  // the state that an arrival returns is its phase's parity too
    return per_lane([=](Warp& w) {
      const SharedAddress at = locate(w);
      if (u32(w[value]) > 1) fault("a parity of ", u32(w[value]));
      const bool over = phase_is_over(at, w[value]);
      if (over || w.block->cluster->timed_out) return void(w[result] = over);
      w.stalled |= 1U << w.lane;
      w.awaited = [at] { return describe(at); };
    });
  }
  if (arrives) {
    return per_lane([=, expects = s.take("expect_tx"), counted = s.operands.size() > 2](Warp& w) {
      const u32 phase = read_barrier(locate(w)).phase;
      update_barrier(locate(w), counted && !expects ? w[value] : 1, expects ? w[value] : 0);
      w[result] = phase;
    });
  }
  if (s.take("expect_tx")) return per_lane([=](Warp& w) { update_barrier(locate(w), 0, w[value]); });
  if (s.take("inval")) return per_lane([=](Warp& w) { write_barrier(locate(w), {}); });
  if (!s.take("init")) return {};
  return per_lane([=](Warp& w) {
    const u32 count = w[value];
    if (count == 0 || count >= 1 << 20) fault("an mbarrier for ", count, " arrivals");
    write_barrier(locate(w), {0, count, count, 0, Mbarrier::valid});
  });
}

Mask ballot(Warp& w, Mask lanes, const Operand& predicate) {
  Mask votes = 0;
  for_lanes(w, lanes, [&] { votes |= ((w[predicate.regs[0]] & 1) ^ predicate.negated) << w.lane; });
  return votes;
}

Handler named_barrier(Statement& s) {
  s.ignore({"cta", "sync", "aligned"});
  const bool waits = !s.take("arrive");
  const int reduction = s.take("red") ? s.choose({"popc", "or", "and"}) : -1;
  const size_t first = reduction >= 0 ? 1 : 0;
  const Reg result = s.reg(0), name = s.reg(first), count = s.operands.size() > 1 + 2 * first ? s.reg(first + 1) : zero;
  return [=, predicate = s.operands.back()](Warp& w, Mask lanes) {
    w.lane = std::countr_zero(lanes);
    const u32 expected = count == zero ? 32 * w.block->live_warps : w[count];
    if (u32(w[name]) >= 16 || expected % 32 != 0) fault("barrier ", u32(w[name]), " for ", expected, " threads");
    Block::NamedBarrier& barrier = w.block->barriers[u32(w[name])];
    if (!w.barrier_generation) {
      w.barrier_generation = barrier.generation;
      barrier.arrived += 32;
      if (reduction >= 0) barrier.votes += std::popcount(ballot(w, lanes, predicate) ^ (reduction == 2 ? lanes : 0));
    }
    if (w.barrier_generation == barrier.generation && barrier.arrived >= expected) {
      barrier = {.generation = barrier.generation + 1, .result = barrier.votes};
      w.block->cluster->idle_rounds = 0;
    }
    if (waits && w.barrier_generation == barrier.generation) return void(w.stalled = lanes);
    w.barrier_generation.reset();
    const std::array<u64, 3> results{barrier.result, barrier.result != 0, barrier.result == 0};
    if (reduction >= 0) for_lanes(w, lanes, [&] { w[result] = results[reduction]; });
  };
}

Handler cluster_barrier(Statement& s) {
  s.ignore({"aligned", "relaxed", "release", "acquire"});
  if (s.take("arrive")) return [](Warp& w, Mask) { ++w.cluster_arrivals; };
  s.take("wait");
  return [](Warp& w, Mask lanes) {
    for (const Warp& other : w.block->cluster->warps) {
      if (other.live != 0 && other.cluster_arrivals < w.cluster_arrivals) w.stalled = lanes;
    }
  };
}

Handler shuffle(Statement& s) {
  const int mode = s.choose({"up", "down", "bfly", "idx"});
  const Reg to = s.reg(0), in_range = s.operands[0].regs.size() > 1 ? s.operands[0].regs[1] : sink;
  return [=, a = s.reg(1), b = s.reg(2), c = s.reg(3)](Warp& w, Mask lanes) {
    const Lanes values = w.registers[a];
    for_lanes(w, lanes, [&] {
      const int step = w[b] & 31, segment = w[c] >> 8 & 31, first = w.lane & segment;
      const int limit = first | (w[c] & 31 & ~segment);
      const int wanted = std::array{w.lane - step, w.lane + step, w.lane ^ step, first | (step & ~segment)}.at(mode);
      const bool inside = mode == 0 ? wanted >= limit : wanted <= limit;
      const int from = inside ? wanted : w.lane;
      w[to] = (lanes >> from & 1) != 0 ? values[from] : ~0ULL;
      w[in_range] = inside;
    });
  };
}

Handler vote(Statement& s) {
  const int mode = s.choose({"ballot", "any", "all", "uni"});
  return [mode, to = s.reg(0), predicate = s.operands[1], members = s.members](Warp& w, Mask lanes) {
    const Mask votes = ballot(w, lanes, predicate);
    for_lanes(w, lanes, [&] {
      const Mask voters = w[members] & lanes, yes = votes & voters;
      w[to] = std::array<u64, 4>{yes, yes != 0, yes == voters, yes == 0 || yes == voters}.at(mode);
    });
  };
}

}  // namespace

void update_barrier(SharedAddress at, int arrivals, int bytes) {
  Mbarrier barrier = read_barrier(at);
  if (arrivals > int(barrier.pending)) fault("too many arrivals: ", describe(at));
  if (std::abs(i64{barrier.bytes} + bytes) >= 1 << 20) fault("too many bytes: ", describe(at));
  barrier.pending -= arrivals;
  barrier.bytes += bytes;
  if (barrier.pending == 0 && barrier.bytes == 0) {
    barrier.pending = barrier.expected;
    barrier.phase ^= 1;
  }
  write_barrier(at, barrier);
}

void land_later(SharedAddress barrier, u32 bytes, std::function<void()> land) {
  read_barrier(barrier);
  barrier.block->incoming.push_back({barrier.offset, [=, land = std::move(land)] {
                                       land();
                                       update_barrier(barrier, 0, -bytes);
                                     }});
}

Handler decode_synchronization(Statement& s) {
  if (s.name == "mbarrier") return mbarrier(s);
  if (s.name == "bar" || s.name == "barrier") {
    s.members = all_lanes;
    if (s.take("cluster")) return cluster_barrier(s);
    if (!s.take("warp")) return named_barrier(s);
  }
  if ((s.name == "bar" || s.name == "shfl" || s.name == "vote" || s.name == "elect") && s.take("sync")) {
    s.members = s.operands.back().regs[0];
    if (s.name != "elect") return s.name == "shfl" ? shuffle(s) : s.name == "vote" ? vote(s) : do_nothing;
    return [to = s.operands[0].regs](Warp& w, Mask lanes) {
      for_lanes(w, lanes, [&] {
        w[to[0]] = std::countr_zero(lanes);
        w[to[1]] = w.lane == std::countr_zero(lanes);
      });
    };
  }
  if (s.name == "activemask")
    return [to = s.reg(0)](Warp& w, Mask lanes) { for_lanes(w, lanes, [&] { w[to] = lanes; }); };
  if (s.name == "griddepcontrol") {
    if (s.take("wait")) return [](Warp& w, Mask) { w.block->may_be_early = false; };
    s.take("launch_dependents");
    return [](Warp& w, Mask) { w.block->cluster->lets_next_start_early |= w.block->may_be_early; };
  }
  if (s.name == "trap") return [](Warp&, Mask) { fault("trap"); };
  if (s.name != "fence" && s.name != "membar" && s.name != "setmaxnreg" && s.name != "nanosleep") return {};
  const bool orders_proxies = s.take("proxy") && s.take("async") && !s.take("global");
  if (s.name == "setmaxnreg") s.members = all_lanes;
  s.modifiers.clear();
  return [=](Warp& w, Mask) { w.block->proxy_fences += orders_proxies; };
}

}  // namespace simulator
