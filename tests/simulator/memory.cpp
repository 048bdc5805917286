// Checked addresses, and the instructions that load and store.
#include <sys/mman.h>

#include <algorithm>

#include "machine.h"

namespace simulator {
namespace {

/// By their ends. Never destroyed, since memory is still freed while the process exits.
auto& allocations = *new std::map<u64, Allocation>;
const Allocation* last_found = nullptr;

void check_alignment(u64 address, u32 alignment) {
  if ((address & (alignment - 1)) != 0)
    fault("a misaligned address: ", address % alignment, " past a multiple of ", alignment);
}

u64 load(const u8* from, u32 bytes) {
  const auto as = [&](auto value) -> u64 { return std::memcpy(&value, from, sizeof value), value; };
  return bytes == 4 ? as(u32{}) : bytes == 8 ? as(u64{}) : bytes == 2 ? as(u16{}) : *from;
}

void store(u8* to, u64 value, u32 bytes) {
  const auto as = [&](auto narrow) { std::memcpy(to, &narrow, sizeof narrow); };
  bytes == 4 ? as(u32(value)) : bytes == 8 ? as(value) : bytes == 2 ? as(u16(value)) : as(u8(value));
}

Handler load_or_store(Statement& s) {
  const bool is_async = s.take("async") && s.take("mbarrier::complete_tx::bytes");
  const Space space = take_space(s);
  const Type type = s.types.at(0);
  const u32 size = type.bytes(), bytes = size << (s.choose({"v2", "v4"}) + 1);
  if (s.name != "st") {
    return per_lane([=, to = s.operands[0].regs, from = s.operands[1]](Warp& w) {
      const u8* data = w.at(space, w.address(from), bytes, Access::read);
      for (size_t i = 0; i < to.size(); ++i) w[to[i]] = type.extend(load(data + i * size, size));
    });
  }
  const auto write = [size, from = s.operands[1].regs](Warp& w, u8* data) {
    for (size_t i = 0; i < from.size(); ++i) store(data + i * size, w[from[i]], size);
  };
  if (!is_async)
    return per_lane([=, to = s.operands[0]](Warp& w) { write(w, w.at(space, w.address(to), bytes, Access::write)); });
  return per_lane([=, operands = s.operands](Warp& w) {
    const SharedAddress to = w.shared_address(space, w.address(operands[0]), bytes);
    const SharedAddress barrier = w.shared_address(space, w.address(operands[2]), 8);
    if (to.block != barrier.block) fault("the data and the mbarrier are in different blocks");
    u8* place = to.block->shared_at(to.offset, bytes, Access::write);
    std::memset(place, poison, bytes);
    std::array<u8, 32> data{};
    write(w, data.data());
    land_later(barrier, bytes, [=] { std::memcpy(place, data.data(), bytes); });
  });
}

Handler atomic(Statement& s) {
  s.ignore({"noftz"});
  const Space space = take_space(s);
  const Type type = s.types.at(0);
  const int operation = s.choose({"add", "min", "max", "and", "or", "xor", "exch", "cas", "inc"});
  if (operation < 0 || (type.is_float() && operation != 0)) return {};
  if (s.name == "red") s.operands.insert(s.operands.begin(), {{sink}});
  return per_lane([=, result = s.reg(0), at = s.operands[1], x = s.reg(2), y = s.reg(3)](Warp& w) {
    u8* data = w.at(space, w.address(at), type.bytes(), Access::write);
    const u64 a = type.extend(load(data, type.bytes())), b = type.extend(w[x]);
    const bool less = type.kind == 's' ? i64(a) < i64(b) : a < b;
    u64 sum = type.is_float() ? 0 : a + b;
    for (int at_bit = 0; type.is_float() && at_bit < type.bits * type.count; at_bit += type.bits)
      sum |= from_double(type, to_double(type, a >> at_bit) + to_double(type, b >> at_bit)) << at_bit;
    const std::array results{sum, less ? a : b,      less ? b : a,    a & b, a | b, a ^ b,
                             b,   a == b ? w[y] : a, less ? a + 1 : 0};
    store(data, results[operation], type.bytes());
    w[result] = a;
  });
}

Handler async_copy(Statement& s) {
  const Reg count = s.reg(0);
  if (s.take("commit_group")) return per_lane([](Warp& w) { ++w.copies[w.lane].committed; });
  if (s.take("wait_all"))
    return per_lane([](Warp& w) { w.copies[w.lane].finish_before(++w.copies[w.lane].committed); });
  if (s.take("wait_group"))
    return per_lane([=](Warp& w) { w.copies[w.lane].finish_before(w.copies[w.lane].committed - w[count]); });
  s.take("global");
  const Space space = take_space(s);
  if (s.take("mbarrier") && s.take("arrive")) {
    return per_lane([=, counted = s.take("noinc"), at = s.operands[0]](Warp& w) {
      const SharedAddress barrier = w.shared_address(space, w.address(at), 8);
      if (!counted) update_barrier(barrier, -1, 0);
      Groups copies{std::move(w.copies[w.lane].pending)};
      land_later(barrier, 0, [=]() mutable {
        copies.finish_before(INT64_MAX);
        update_barrier(barrier, 1, 0);
      });
    });
  }
  const Reg size = s.reg(2), real_size = s.reg(s.operands.size() - 1);
  return per_lane([=, to = s.operands[0], from = s.operands[1], ignores = s.last_is_predicate](Warp& w) {
    const u32 bytes = w[size], real = !ignores ? w[real_size] : (w[real_size] & 1) != 0 ? 0 : bytes;
    if (real > bytes) fault("a source of ", real, " bytes for a copy of ", bytes);
    std::array<u8, 16> data{};
    if (real != 0) {
      check_alignment(w.address(from), bytes);
      std::memcpy(data.data(), w.block->global_at(w.address(from), real, Access::read), real);
    }
    const u32 offset = w.shared_address(space, w.address(to), bytes).offset;
    u8* place = w.block->shared_at(offset, bytes, Access::write);
    std::memset(place, poison, bytes);
    w.copies[w.lane].add([=] { std::memcpy(place, data.data(), bytes); });
  });
}

}  // namespace

std::shared_ptr<u8> allocate(size_t bytes, bool on_host) {
  const size_t padded = (bytes + 4096) / 4096 * 4096, mapped = padded + padded / 8;  // the writers come last
  void* pages = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return nullptr;
  std::memset(pages, poison, std::min<size_t>(bytes, 64 << 20));  // more would cost too much time
  const auto begin = reinterpret_cast<u64>(pages);
  allocations[begin + bytes] = {begin, begin + bytes, on_host, reinterpret_cast<u32*>(begin + padded)};
  return {static_cast<u8*>(pages), [=](u8* old) {
            allocations.erase(begin + bytes);
            last_found = nullptr;
            munmap(old, mapped);
          }};
}

const Allocation* find_allocation(u64 address) {
  if (last_found != nullptr && address >= last_found->begin && address < last_found->end) return last_found;
  const auto next = allocations.upper_bound(address);
  return last_found = next != allocations.end() && next->second.begin <= address ? &next->second : nullptr;
}

u8* Block::global_at(u64 address, u64 bytes, Access access) const {
  const Allocation* home = find_allocation(address);
  if (home == nullptr || address + bytes > home->end) fault("a global address is out of bounds: ", address);
  if (access == Access::read && !may_be_early) return reinterpret_cast<u8*>(address);
  if (access == Access::write && may_be_early) fault("a dependent launch stores before griddepcontrol.wait");
  for (u64 i = (address - home->begin) / 32; i <= (address + bytes - 1 - home->begin) / 32; ++i) {
    if (access == Access::write) {
      home->writers[i] = launches.current;
    } else if (home->writers[i] >= launches.oldest_running) {
      fault("before griddepcontrol.wait, a dependent launch reads what a kernel that may still be running writes");
    }
  }
  return reinterpret_cast<u8*>(address);
}

u8* Block::shared_at(u32 offset, u32 bytes, Access access) {
  if (offset < first_shared_address || u64{offset} + bytes > shared.size()) {
    fault("shared memory is out of bounds: ", bytes, " bytes at ", i64{offset} - first_shared_address, " of ",
          shared.size() - first_shared_address);
  }
  for (u32 i = offset / 16; access == Access::write && i <= (offset + bytes - 1) / 16; ++i) {
    if (chunks[i].readers != 0)
      fault("it overwrites shared memory at ", offset - first_shared_address,
            ", which wgmma or a bulk store still reads");
    chunks[i].written_at = 0;
  }
  return &shared[offset];
}

const u8* Block::hold(u32 offset) {
  const u8* data = shared_at(offset, 16, Access::read);
  if (chunks[offset / 16].written_at == proxy_fences)
    fault("no fence.proxy.async came after the store to shared memory at ", offset - first_shared_address);
  ++chunks[offset / 16].readers;
  return data;
}

void Block::release(const std::vector<u32>& offsets) {
  for (const u32 offset : offsets) --chunks[offset / 16].readers;
}

SharedAddress Warp::shared_address(Space space, u64 address, u32 alignment) const {
  if (space == Space::generic && address >> 32 != shared_window >> 32) fault("the address is not in shared memory");
  check_alignment(address, alignment);
  const u32 rank = u32(address) >> rank_shift;
  std::vector<Block>& blocks = block->cluster->blocks;
  if (rank >= blocks.size()) fault("shared memory is out of bounds: the address ", u32(address), " is in no block");
  if (space == Space::shared && rank != block->rank) fault("a shared::cta address belongs to the block of rank ", rank);
  if (blocks[rank].live_warps == 0) fault("the block of rank ", rank, " has exited");
  return {&blocks[rank], u32(address) % (1 << rank_shift)};
}

u8* Warp::at(Space space, u64 address, u32 bytes, Access access) {
  const u64 window = space == Space::generic ? address >> 56 << 56 : shared_window, offset = address - window;
  if (window == shared_window) {
    const SharedAddress place = shared_address(space, address, bytes);
    u8* data = place.block->shared_at(place.offset, bytes, access);
    if (access == Access::write) place.block->chunks[place.offset / 16].written_at = place.block->proxy_fences;
    return data;
  }
  check_alignment(address, bytes);
  if (window == local_window) {
    if (offset + bytes > local.size() / 32) fault("local memory is out of bounds: ", offset, " of ", local.size() / 32);
    return &local[local.size() / 32 * lane + offset];
  }
  if (window != param_window) return block->global_at(address, bytes, access);
  const std::vector<u8>& parameters = block->cluster->launch->parameters;
  if (access == Access::write || offset + bytes > parameters.size())
    fault("a bad access to the parameters at ", offset);
  return const_cast<u8*>(&parameters[offset]);
}

Handler decode_memory(Statement& s) {
  const Reg to = s.reg(0), from = s.reg(1), rank = s.reg(2);
  if (s.name == "cvta") {
    const bool from_generic = s.take("to");
    const u64 window = take_space(s) == Space::generic ? 0 : shared_window;
    return per_lane([=, offset = s.operands[1].offset](Warp& w) {
      w[to] = window == 0 ? w[from] + offset : u32(w[from] + offset) + (from_generic ? 0 : window);
    });
  }
  if (s.name == "mapa") {
    take_space(s);
    return per_lane([=, offset = s.operands[1].offset](Warp& w) {
      if (u32(w[rank]) >= w.block->cluster->blocks.size()) fault("the cluster has no block of rank ", u32(w[rank]));
      w[to] = ((w[from] + offset) & ~(0xffULL << rank_shift)) | u32(w[rank]) << rank_shift;
    });
  }
  if (s.name == "prefetch" || s.name == "prefetchu" || s.name == "createpolicy" || s.name == "discard") {
    s.modifiers.clear();
    return do_nothing;
  }
  const bool moves = s.name == "ld" || s.name == "ldu" || s.name == "st", updates = s.name == "atom" || s.name == "red";
  if (!moves && !updates && !(s.name == "cp" && s.take("async"))) return {};
  s.ignore_memory_hints();
  if (s.name == "cp") return async_copy(s);
  return s.types.empty() ? Handler() : moves ? load_or_store(s) : atomic(s);
}

}  // namespace simulator
