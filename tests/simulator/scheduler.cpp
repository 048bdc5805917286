// Runs a launch: one cluster after another, and the warps of a cluster in turns.
#include <algorithm>
#include <cstdlib>
#include <random>

#include "machine.h"
#include "support/environment.h"

namespace simulator {
namespace {

using Flow = Instruction::Flow;

constexpr u64 most_instructions_in_a_cluster = 1ULL << 30;
constexpr int most_idle_rounds = 8;

Dim3 unflatten(u64 i, const Dim3& size) {
  return {u32(i % size[0]), u32(i / size[0] % size[1]), u32(i / size[0] / size[1])};
}
std::string to_text(const Dim3& at) {
  return "(" + std::to_string(at[0]) + ", " + std::to_string(at[1]) + ", " + std::to_string(at[2]) + ")";
}

Mask true_lanes(const Lanes& predicate) {
  Mask lanes = 0;
  for (u32 lane = 0; lane < 32; ++lane) lanes |= static_cast<u32>(predicate[lane] & 1) << lane;
  return lanes;
}

class Scheduler {
 public:
  explicit Scheduler(const Launch& launch)
      : launch_(launch),
        module_(*launch.kernel->module),
        threads_(volume(launch.block)),
        block_warps_((threads_ + 31) / 32),
        seed_(rabbet::test::number_from_environment("RABBET_SIMULATOR_SEED", 0)),
        random_(seed_) {
    const u32 alignment = module_.dynamic_shared_alignment;
    const u32 static_end = first_shared_address + launch.kernel->static_shared_bytes;
    const u32 dynamic_begin = (static_end + alignment - 1) / alignment * alignment;
    shared_end_ = dynamic_begin + launch.dynamic_shared_bytes;
    cluster_.launch = &launch;
    cluster_.blocks.resize(volume(launch.cluster));

    // Fresh pages are slow, so these stay from launch to launch.
    static std::vector<Lanes> registers;
    const size_t warps = cluster_.blocks.size() * block_warps_;
    if (registers.size() < warps * module_.registers) registers = std::vector<Lanes>(warps * module_.registers);
    cluster_.warps.resize(warps);
    for (u32 i = 0; i < warps; ++i) {
      Warp& w = *order_.emplace_back(&cluster_.warps[i]);
      w.block = &cluster_.blocks[i / block_warps_];
      w.index = i % block_warps_;
      w.registers = &registers[size_t{i} * module_.registers];
      const u32 rank_bits = i / block_warps_ << rank_shift;
      const std::array<u64, 3> bases{0, rank_bits + first_shared_address, rank_bits + dynamic_begin};
      for (const Module::Constant& c : module_.constants) w.registers[c.reg].fill(bases[c.base] + c.value);
    }
  }

  u64 run() {
    const Dim3 clusters = cluster_counts();
    const u64 count = u64{clusters[0]} * clusters[1] * clusters[2];
    for (u64 i = 0; i < count; ++i) {
      start(unflatten(seed_ % 2 == 0 ? i : count - 1 - i, clusters));
      finish();
    }
    return instructions_;
  }

  bool lets_next_start_early() const { return cluster_.lets_next_start_early; }

 private:
  Dim3 cluster_counts() const {
    const auto& [grid, cluster] = std::tie(launch_.grid, launch_.cluster);
    return {grid[0] / cluster[0], grid[1] / cluster[1], grid[2] / cluster[2]};
  }

  void fill_special(Warp& w, std::string_view name, Lanes& lanes, const Dim3& cluster_index) const {
    const auto by_lane = [&](auto value) {
      for (u32 lane = 0; lane < 32; ++lane) lanes[lane] = value(lane);
    };
    const int axis = name[name.size() - 2] == '.' ? name.back() - 'x' : 0;
    name = name.substr(1, name.find('.') - 1);
    if (name == "tid") return by_lane([&](u32 lane) { return unflatten(w.index * 32 + lane, launch_.block)[axis]; });
    if (name == "ntid") return lanes.fill(launch_.block[axis]);
    if (name == "ctaid") return lanes.fill(w.block->index[axis]);
    if (name == "nctaid") return lanes.fill(launch_.grid[axis]);
    if (name == "clusterid") return lanes.fill(cluster_index[axis]);
    if (name == "nclusterid") return lanes.fill(cluster_counts()[axis]);
    if (name == "cluster_ctaid") return lanes.fill(unflatten(w.block->rank, launch_.cluster)[axis]);
    if (name == "cluster_nctaid") return lanes.fill(launch_.cluster[axis]);
    if (name == "cluster_ctarank") return lanes.fill(w.block->rank);
    if (name == "cluster_nctarank") return lanes.fill(cluster_.blocks.size());
    if (name == "laneid") return by_lane([](u32 lane) { return lane; });
    if (name == "lanemask_lt") return by_lane([](u32 lane) { return (1U << lane) - 1; });
    if (name == "warpid") return lanes.fill(w.index);
    if (name == "dynamic_smem_size") return lanes.fill(launch_.dynamic_shared_bytes);
    if (name == "clock" || name == "clock64" || name == "globaltimer") return lanes.fill(0);
    fault("kernel ", launch_.kernel->name, ": unknown register %", name);
  }

  void start(const Dim3& cluster_index) {
    cluster_.idle_rounds = 0;
    for (u32 rank = 0; rank < cluster_.blocks.size(); ++rank) {
      Block& block = cluster_.blocks[rank];
      block.cluster = &cluster_;
      block.rank = rank;
      block.index = unflatten(rank, launch_.cluster);
      for (int axis = 0; axis < 3; ++axis) block.index[axis] += cluster_index[axis] * launch_.cluster[axis];
      block.shared.assign(shared_end_, poison);
      block.chunks.assign(shared_end_ / 16 + 1, {});
      block.barriers = {};
      block.live_warps = block_warps_;
      block.may_be_early = launch_.dependent;
    }
    for (Warp& w : cluster_.warps) {
      w.live = ~0U >> (32 - std::min(32U, threads_ - 32 * w.index));
      w.paths = {{launch_.kernel->entry, w.live}};
      w.local.assign(32 * size_t{module_.local_bytes}, poison);
      w.cluster_arrivals = w.products.committed = 0;
      w.fenced_products = false;
      for (const auto& [name, reg] : module_.special_registers) fill_special(w, name, w.registers[reg], cluster_index);
    }
  }

  void finish() {
    const u64 limit = instructions_ + most_instructions_in_a_cluster;
    while (std::ranges::any_of(cluster_.blocks, &Block::live_warps)) {
      const u64 before = instructions_;
      if (seed_ != 0) std::ranges::shuffle(order_, random_);
      for (Warp* w : order_) take_turn(*w, seed_ != 0 ? 1 << random_() % 14 : 1 << 14);
      const bool yielded = std::ranges::any_of(cluster_.warps, &Warp::yielded);
      cluster_.timed_out = instructions_ == before && !yielded;
      if (cluster_.timed_out && ++cluster_.idle_rounds > most_idle_rounds) report_stuck("deadlock");
      if (instructions_ > limit) report_stuck("an endless loop, or a wait for another cluster");
    }
  }

  /// The lanes at the lowest address go first, which brings those that parted at a branch together again.
  void take_turn(Warp& w, u64 quantum) {
    for (Warp::Path& path : w.paths) path.resting = false;
    for (const u64 end = instructions_ + quantum; instructions_ < end;) {
      auto first = std::ranges::find(w.paths, false, &Warp::Path::resting);
      if (first == w.paths.end()) return;
      Warp::Path path = *first;
      first = w.paths.erase(first);
      const u32 meeting = first != w.paths.end() ? first->pc : ~0U;
      try {
        while (step(w, path) && path.pc != meeting && instructions_ < end) continue;
      } catch (const Fault& error) {
        const int lane = (path.lanes >> w.lane & 1) != 0 ? w.lane : std::countr_zero(path.lanes);
        fault("kernel ", launch_.kernel->name, ", block ", to_text(w.block->index), ", thread ", 32 * w.index + lane,
              ": ", error.what(), "\n    ", source_of(path.pc));
      }
      join(w, path);
    }
  }

  static void join(Warp& w, Warp::Path path) {
    if (path.lanes == 0) return;
    const auto place = std::ranges::lower_bound(w.paths, path.pc, {}, &Warp::Path::pc);
    if (place != w.paths.end() && place->pc == path.pc) {
      *place = {path.pc, place->lanes | path.lanes};
    } else {
      w.paths.insert(place, path);
    }
  }

  /// Returns whether the path simply goes on.
  bool step(Warp& w, Warp::Path& path) {
    const Instruction& in = module_.code[path.pc];
    Mask lanes = path.lanes;
    if (in.guard != all_lanes) lanes &= true_lanes(w.registers[in.guard]) ^ (in.negated ? ~0U : 0);
    if (in.members != zero) {
      Mask members = 0;
      for_lanes(w, lanes, [&] {
        if ((w[in.members] >> w.lane & 1) == 0) fault("the thread is not in its own member mask");
        members |= w[in.members];
      });
      path.resting = (members & w.live & ~path.lanes) != 0;
      if (path.resting) return false;
    }
    w.stalled = 0;
    if (lanes != 0 && in.run) in.run(w, lanes);
    if (w.stalled != path.lanes) ++instructions_;
    if (w.stalled == 0 && (in.flow == Flow::next || lanes == 0)) return ++path.pc, true;

    if (w.stalled != 0) {
      lanes = w.stalled;
      join(w, {path.pc, lanes, true});
    } else if (in.flow == Flow::branch) {
      join(w, {in.target, lanes});
    } else if (in.flow == Flow::indirect) {
      for_lanes(w, lanes, [&] { join(w, {u32(w[in.target]), 1U << w.lane}); });
    } else {
      exit(w, lanes);
    }
    path = {path.pc + 1, path.lanes & ~lanes};
    return false;
  }

  static void exit(Warp& w, Mask lanes) {
    for_lanes(w, lanes, [&] {
      w.copies[w.lane].finish_before(INT64_MAX);
      if (!w.bulk_stores[w.lane].pending.empty())
        fault("it exits while a bulk store of its own still reads shared memory");
    });
    w.live &= ~lanes;
    if (w.live != 0) return;
    if (!w.products.pending.empty()) fault("it exits with wgmma in flight");
    if (--w.block->live_warps != 0) return;
    if (!w.block->incoming.empty())
      fault("the block exits with copies in flight, to the mbarrier at ", w.block->incoming[0].key);
    if (w.block->may_be_early) fault("the block of a dependent launch ends, and never passed griddepcontrol.wait");
  }

  std::string source_of(u32 pc) const {
    const std::string& text = module_.lines[module_.code[pc].line];
    return "PTX line " + std::to_string(module_.code[pc].line + 1) + ":" + text.substr(0, 200);
  }

  [[noreturn]] void report_stuck(const char* what) {
    std::string places;
    for (Warp& w : cluster_.warps) {
      for (const Warp::Path& path : w.paths) {
        places += "\n  block " + to_text(w.block->index) + ", thread " +
                  std::to_string(32 * w.index + std::countr_zero(path.lanes)) + " and " +
                  std::to_string(std::popcount(path.lanes) - 1) + " more, at " + source_of(path.pc);
        if (w.awaited && source_of(path.pc).find("_wait") != std::string::npos) places += "\n    " + w.awaited();
      }
    }
    fault("kernel ", launch_.kernel->name, ": ", what, places);
  }

  const Launch& launch_;
  const Module& module_;
  u32 threads_, block_warps_, shared_end_ = 0, seed_;
  std::minstd_rand random_;
  Cluster cluster_;
  std::vector<Warp*> order_;
  u64 instructions_ = 0;
};

}  // namespace

u32 processor_count() { return std::max<u32>(1, rabbet::test::number_from_environment("RABBET_SIMULATOR_SMS", 132)); }

u64 run(const Launch& launch) {
  ++launches.current;
  Scheduler scheduler(launch);
  const u64 instructions = scheduler.run();
  if (!scheduler.lets_next_start_early()) launches.oldest_running = launches.current;
  return instructions;
}

}  // namespace simulator
