// The tensor memory accelerator: cp.async.bulk, with and without a tensor map.
#include <algorithm>
#include <span>

#include "machine.h"
#include "tensor_map.h"

namespace simulator {
namespace {

using Coordinates = std::array<i64, 5>;

/// A copy, cut into the 16-byte chunks of its shared side.
struct Transfer {
  struct Chunk {
    u8* global;  ///< null outside the tensor
    u32 bytes;   ///< fewer than 16 at the tensor's edge
  };
  std::vector<Chunk> chunks;
  u32 swizzle_span = 16;
  u8 fill = 0;
  bool rounds_to_tf32 = false;

  u32 offset_of(u32 start, u32 chunk) const { return swizzle(start + 16 * chunk, swizzle_span); }
};

void add_row(Transfer& transfer, const Block& block, const TensorMap& map, const Coordinates& at, Access access) {
  bool inside = true;
  u64 row = map.address;
  for (int axis = 1; axis < map.rank; ++axis) {
    inside &= at[axis] >= 0 && at[axis] < map.sizes[axis];
    row += at[axis] * map.strides[axis - 1];
  }
  const i64 first = at[0] * map.element_bytes, end = map.sizes[0] * map.element_bytes;
  for (i64 byte = first; byte < first + map.box[0] * map.element_bytes; byte += 16) {
    const u32 bytes = inside && byte >= 0 ? std::clamp<i64>(end - byte, 0, 16) : 0;
    transfer.chunks.push_back({bytes != 0 ? block.global_at(row + byte, bytes, access) : nullptr, bytes});
  }
}

void add_box(Transfer& transfer, const Block& block, const TensorMap& map, const Coordinates& corner, Access access) {
  if (access == Access::write && std::ranges::min(corner) < 0) fault("a store's coordinates may not be negative");
  Coordinates at = corner;
  for (int axis = 0; axis < map.rank;) {
    add_row(transfer, block, map, at, access);
    for (axis = 1; axis < map.rank && (at[axis] += map.steps[axis]) >= corner[axis] + map.box[axis]; ++axis)
      at[axis] = corner[axis];
  }
}

/// The filter's origin walks through the bounding box, image after image, and each pixel is read at `tap` from it.
void add_pixels(Transfer& transfer, const Block& block, const TensorMap& map, Coordinates origin,
                const Coordinates& tap) {
  const int batch_axis = map.rank - 1;
  const auto end = [&](int axis) { return i64(map.sizes[axis]) + map.upper[axis - 1]; };
  for (int axis = 1; axis < batch_axis; ++axis) {
    if (origin[axis] < map.lower[axis - 1] || origin[axis] >= end(axis))
      fault("im2col starts outside its bounding box: at ", origin[axis], " on axis ", axis);
    if (tap[axis] >> 16 / (map.rank - 2) != 0) fault("an im2col offset of ", tap[axis]);
  }
  for (int pixel = 0; pixel < map.box[1]; ++pixel) {
    Coordinates at = origin;
    for (int axis = 1; axis < batch_axis; ++axis) at[axis] += tap[axis];
    add_row(transfer, block, map, at, Access::read);
    int axis = 1;
    for (; (origin[axis] += map.steps[axis]) >= (axis < batch_axis ? end(axis) : INT64_MAX); ++axis)
      origin[axis] = map.lower[axis - 1];
  }
}

TensorMap read_map(Warp& w, u64 address, int rank, bool im2col) {
  if (address >> 56 == local_window >> 56 || address >> 56 == shared_window >> 56)
    fault("a tensor map must be in global memory or in a __grid_constant__ parameter");
  TensorMap map;
  std::memcpy(reinterpret_cast<u8*>(&map), w.at(Space::generic, address, 64, Access::read), 64);
  std::memcpy(reinterpret_cast<u8*>(&map) + 64, w.at(Space::generic, address + 64, 64, Access::read), sizeof map - 64);
  if (map.tag != TensorMap::valid) fault("this is not a tensor map");
  if (map.rank != rank || map.im2col != im2col) fault("the tensor map has another rank or mode than the instruction");
  return map;
}

Transfer tensor_transfer(Warp& w, const Operand& tensor, const Operand& taps, bool im2col, Access access) {
  const TensorMap map = read_map(w, w.address(tensor), tensor.regs.size() - 1, im2col);
  Coordinates at{}, tap{};
  for (int axis = 0; axis < map.rank; ++axis) at[axis] = int32_t(w[tensor.regs[axis + 1]]);
  for (size_t i = 0; i < taps.regs.size(); ++i) tap.at(i + 1) = u16(w[taps.regs[i]]);
  if (at[0] * map.element_bytes % 16 != 0)
    fault("the innermost coordinate, ", at[0], ", is not at a multiple of 16 bytes");
  if (map.swizzle_span != 16 && map.box[0] * map.element_bytes != map.swizzle_span)
    fault("the layout of rows that are narrower than their swizzle is not documented, and not simulated");
  Transfer transfer{.swizzle_span = map.swizzle_span,
                    .fill = map.fills_with_nan ? poison : u8{0},
                    .rounds_to_tf32 = map.rounds_to_tf32};
  im2col ? add_pixels(transfer, *w.block, map, at, tap) : add_box(transfer, *w.block, map, at, access);
  return transfer;
}

Transfer linear_transfer(Warp& w, u64 address, u32 bytes, Access access) {
  if (address % 16 != 0 || bytes % 16 != 0) fault("a bulk copy's address and size must be multiples of 16");
  Transfer transfer;
  for (u32 done = 0; done < bytes; done += 16)
    transfer.chunks.push_back({w.block->global_at(address + done, 16, access), 16});
  return transfer;
}

/// The destination holds poison from now until somebody waits on the barrier.
void start_load(const Transfer& transfer, SharedAddress to, SharedAddress barrier) {
  if (to.block != barrier.block) fault("the data and the mbarrier are in different blocks");
  for (u32 i = 0; i < transfer.chunks.size(); ++i)
    std::memset(to.block->shared_at(transfer.offset_of(to.offset, i), 16, Access::write), poison, 16);
  land_later(barrier, 16 * transfer.chunks.size(), [=] {
    for (u32 i = 0; i < transfer.chunks.size(); ++i) {
      u8* place = to.block->shared_at(transfer.offset_of(to.offset, i), 16, Access::write);
      std::memset(place, transfer.fill, 16);
      std::copy_n(transfer.chunks[i].global, transfer.chunks[i].bytes, place);
      for (u32& word : std::span(reinterpret_cast<u32*>(place), transfer.rounds_to_tf32 ? 4 : 0))
        word = rounded_to_tf32(word);
    }
  });
}

void start_store(Warp& w, const Transfer& transfer, SharedAddress from) {
  std::vector<u32> held;
  for (u32 i = 0; i < transfer.chunks.size(); ++i)
    from.block->hold(held.emplace_back(transfer.offset_of(from.offset, i)));
  w.bulk_stores[w.lane].add([=] {
    for (u32 i = 0; i < held.size(); ++i)
      std::copy_n(&from.block->shared[held[i]], transfer.chunks[i].bytes, transfer.chunks[i].global);
    from.block->release(held);
  });
}

/// From this block's shared memory to another's.
Handler copy_between_blocks(const Statement& s) {
  return per_lane([operands = s.operands](Warp& w) {
    const SharedAddress from = w.shared_address(Space::shared, w.address(operands[1]), 16);
    const auto held = std::make_shared<std::vector<u32>>();
    Transfer transfer;
    if (u32(w.address(operands[2])) % 16 != 0) fault("a bulk copy's size must be a multiple of 16");
    for (u32 done = 0; done < u32(w.address(operands[2])); done += 16)
      transfer.chunks.push_back({const_cast<u8*>(from.block->hold(held->emplace_back(from.offset + done))), 16});
    const SharedAddress barrier = w.shared_address(Space::cluster, w.address(operands[3]), 8);
    start_load(transfer, w.shared_address(Space::cluster, w.address(operands[0]), 16), barrier);
    std::function<void()>& finish = barrier.block->incoming.back().finish;
    finish = [=, land = finish] {
      if (from.block->live_warps == 0)
        fault("the block of rank ", from.block->rank, " exited while a copy read from it");
      land();
      from.block->release(*held);
    };
  });
}

}  // namespace

Handler decode_bulk_copy(Statement& s) {
  if (s.name != "cp" || !s.take("bulk")) return {};
  s.ignore({"async", "tile", "1d", "2d", "3d", "4d", "5d", "read", "L2"});
  s.ignore_memory_hints();
  if (s.take("commit_group")) return per_lane([](Warp& w) { ++w.bulk_stores[w.lane].committed; });
  if (s.take("wait_group")) {
    return per_lane([count = s.reg(0)](Warp& w) {
      w.bulk_stores[w.lane].finish_before(w.bulk_stores[w.lane].committed - w[count]);
    });
  }
  const bool tensor = s.take("tensor"), im2col = s.take("im2col"), global = s.take("global");
  if (s.take("prefetch")) {
    if (!tensor) return do_nothing;
    return per_lane([=, map = s.operands[0]](Warp& w) { read_map(w, w.address(map), map.regs.size() - 1, im2col); });
  }
  const Space space = take_space(s);
  const bool stores = s.take("bulk_group"), multicasts = s.take("multicast::cluster");
  if (!stores && !s.take("mbarrier::complete_tx::bytes")) return {};
  if (!global) return s.take("shared::cta") ? copy_between_blocks(s) : Handler();

  return per_lane([=, operands = s.operands](Warp& w) {
    const Access access = stores ? Access::write : Access::read;
    const Operand& far = operands[stores ? 0 : 1];
    const Transfer transfer = tensor ? tensor_transfer(w, far, im2col ? operands.at(3) : Operand{}, im2col, access)
                                     : linear_transfer(w, w.address(far), w.address(operands[2]), access);
    const SharedAddress near = w.shared_address(space, w.address(operands[stores ? 1 : 0]), tensor ? 128 : 16);
    if (stores) return start_store(w, transfer, near);
    const SharedAddress barrier = w.shared_address(space, w.address(operands[tensor ? 2 : 3]), 8);
    if (!multicasts) return start_load(transfer, near, barrier);
    for (u32 ranks = u16(w.address(operands.back())); ranks != 0; ranks &= ranks - 1) {
      Block* block = w.shared_address(Space::cluster, std::countr_zero(ranks) << rank_shift, 1).block;
      start_load(transfer, {block, near.offset}, {block, barrier.offset});
    }
  });
}

}  // namespace simulator
