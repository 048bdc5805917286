// The state of one cluster of blocks as it runs, and the memory that it can reach.
#pragma once

#include <bit>
#include <cstring>
#include <optional>

#include "ptx.h"

namespace simulator {

/// For a block, on the architecture that is simulated.
u32 most_shared_bytes();

constexpr u32 tf32_bits = 0xffffe000;
inline u32 rounded_to_tf32(u32 bits) { return bits << 1 > 0xff000000 ? 0x7fffe000 : (bits + 0x1000) & tf32_bits; }

constexpr u32 first_shared_address = 1024;  // as on Hopper, where the system owns what lies below
constexpr int rank_shift = 24;              // a shared address has its block's rank in the cluster above this bit
constexpr u8 poison = 0xff;                 // NaN in every floating-point type

struct Allocation {
  u64 begin = 0, end = 0;
  bool on_host = false;
  u32* writers = nullptr;  ///< for each 32 bytes, the number of the launch that last wrote there
};

/// Poisoned memory that kernels may touch for as long as it lives. Null if there is not enough.
std::shared_ptr<u8> allocate(size_t bytes, bool on_host = false);
const Allocation* find_allocation(u64 address);

inline u32 volume(const Dim3& size) { return size[0] * size[1] * size[2]; }

struct Launch {
  const Kernel* kernel = nullptr;
  Dim3 grid{}, block{}, cluster{1, 1, 1};
  u32 dynamic_shared_bytes = 0;
  bool dependent = false;
  std::vector<u8> parameters;
};

/// Returns how many instructions its warps ran. Throws a Fault that says where it went wrong.
u64 run(const Launch& launch);
u32 processor_count();

/// Launches run one at a time here. These numbers say which could overlap on a GPU.
struct LaunchNumbers {
  u32 current = 0, oldest_running = 1;
  void drain() { oldest_running = current + 1; }
};
inline LaunchNumbers launches;

/// Asynchronous work, put off until something waits for its key: a barrier's address or the number of a group.
struct Deferred {
  u32 key;
  std::function<void()> finish;
};

/// The commit groups of cp.async, of bulk stores or of wgmma.
struct Groups {
  std::vector<Deferred> pending;
  u32 committed = 0;

  void add(std::function<void()> finish) { pending.push_back({committed, std::move(finish)}); }
  void finish_before(i64 group) {
    auto work = pending.begin();
    for (; work != pending.end() && work->key < group; ++work) work->finish();
    pending.erase(pending.begin(), work);
  }
};

enum class Space { generic, shared, cluster };
enum class Access { read, write };

struct Cluster;

struct Block {
  /// 16 bytes of shared memory, as the asynchronous proxy sees them.
  struct Chunk {
    u32 readers = 0;     ///< wgmma and bulk stores in flight
    u32 written_at = 0;  ///< `proxy_fences` at the last ordinary store
  };
  struct NamedBarrier {
    u32 arrived = 0, generation = 0, votes = 0, result = 0;
  };

  Cluster* cluster = nullptr;
  u32 rank = 0;
  Dim3 index{};
  std::vector<u8> shared;
  std::vector<Chunk> chunks;
  u32 proxy_fences = 1;
  std::array<NamedBarrier, 16> barriers{};
  std::vector<Deferred> incoming;  ///< copies that will signal one of its mbarriers
  u32 live_warps = 0;
  bool may_be_early = false;  ///< a dependent launch, and no thread has passed griddepcontrol.wait

  u8* shared_at(u32 offset, u32 bytes, Access access);
  /// For the asynchronous proxy: 16 bytes that nothing may write until `release`.
  const u8* hold(u32 offset);
  void release(const std::vector<u32>& offsets);
  u8* global_at(u64 address, u64 bytes, Access access) const;
};

struct SharedAddress {
  Block* block;
  u32 offset;
};

/// An mbarrier's arrivals and transaction bytes.
void update_barrier(SharedAddress barrier, int arrivals, int bytes);
/// Runs `land` when a thread waits on the barrier, which then counts that many bytes.
void land_later(SharedAddress barrier, u32 bytes, std::function<void()> land);

struct alignas(64) Lanes : std::array<u64, 32> {};

struct Warp {
  /// Lanes that are at the same instruction.
  struct Path {
    u32 pc;
    Mask lanes;
    bool resting = false;
  };

  Block* block = nullptr;
  u32 index = 0;
  Lanes* registers = nullptr;
  std::vector<u8> local;
  std::vector<Path> paths;
  Mask live = 0;
  Mask stalled = 0;  ///< A handler sets the lanes that must try its instruction again.
  int lane = 0;      ///< the one that `operator[]` and `at` act for

  std::optional<u32> barrier_generation;
  u32 cluster_arrivals = 0;
  std::array<Groups, 32> copies, bulk_stores;
  Groups products;
  bool fenced_products = false;
  bool yielded = false;                  ///< It stalled only to give the other warps a turn.
  std::function<std::string()> awaited;  ///< describes the mbarrier that it last stalled on

  u64& operator[](Reg reg) { return registers[reg][lane]; }
  u64 address(const Operand& operand) { return (*this)[operand.regs[0]] + operand.offset; }
  SharedAddress shared_address(Space space, u64 address, u32 alignment) const;
  /// Checks the bounds, and that the address is a multiple of the size.
  u8* at(Space space, u64 address, u32 bytes, Access access);
};

struct Cluster {
  const Launch* launch = nullptr;
  std::vector<Block> blocks;
  std::vector<Warp> warps;
  int idle_rounds = 0;     ///< in which nothing could run, since a barrier last changed
  bool timed_out = false;  ///< Nothing else can run, so mbarrier.try_wait gives up.
  bool lets_next_start_early = false;
};

template <class Body>
void for_lanes(Warp& w, Mask lanes, const Body& body) {
  for (; lanes != 0; lanes &= lanes - 1) {
    w.lane = std::countr_zero(lanes);
    body();
  }
}

template <class Body>
Handler per_lane(Body body) {
  return [body = std::move(body)](Warp& w, Mask lanes) { for_lanes(w, lanes, [&] { body(w); }); };
}

inline void do_nothing(Warp& /*warp*/, Mask /*lanes*/) {}

inline Space take_space(Statement& s) {
  if (s.take("shared::cluster")) return Space::cluster;
  if (s.choose({"shared", "shared::cta"}) >= 0) return Space::shared;
  s.ignore({"global", "local", "const", "param", "param::entry", "param::func"});  // their addresses are generic here
  return Space::generic;
}

/// TMA and wgmma permute the 16-byte chunks of a `span` of 32, 64 or 128 bytes by the address bits from 7 up.
inline u32 swizzle(u32 address, u32 span, u32 base_offset = 0) {
  return address ^ ((((address >> 7) - base_offset) & (span / 16 - 1)) << 4);
}

inline float as_f32(u64 bits) { return std::bit_cast<float>(static_cast<u32>(bits)); }
inline u64 bits_of(float value) { return std::bit_cast<u32>(value); }
extern const std::array<float, 1 << 16> every_half;
inline float widen(u16 bits, bool bfloat) { return bfloat ? as_f32(u32{bits} << 16) : every_half[bits]; }
double to_double(Type type, u64 bits);
u64 from_double(Type type, double value);

}  // namespace simulator
