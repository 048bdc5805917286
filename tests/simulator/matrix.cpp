// The tensor cores: ldmatrix and its kin, mma and wgmma.
#include "machine.h"

namespace simulator {
namespace {

/// 8 x 8 halves. In registers, a lane holds columns 2 * (lane % 4) and the next, of row lane / 4.
using Tile = std::array<std::array<u16, 8>, 8>;

Tile tile_in(const Lanes& lanes) {
  std::array<u32, 32> pairs;
  for (int lane = 0; lane < 32; ++lane) pairs[lane] = lanes[lane];
  return std::bit_cast<Tile>(pairs);
}

void put_tile(Lanes& lanes, const Tile& tile) {
  const auto pairs = std::bit_cast<std::array<u32, 32>>(tile);
  for (int lane = 0; lane < 32; ++lane) lanes[lane] = pairs[lane];
}

Tile transposed_if(bool transposes, const Tile& tile) {
  Tile result = tile;
  for (int i = 0; transposes && i < 64; ++i) result[i / 8][i % 8] = tile[i % 8][i / 8];
  return result;
}

void require_whole_warp(Mask lanes) {
  if (lanes != ~0U) fault("only ", std::popcount(lanes), " lanes of the warp take part");
}

Handler move_tiles(Statement& s) {
  s.ignore({"m8n8", "x1", "x2", "x4"});
  const bool transposes = s.take("trans"), loads = s.name == "ldmatrix";
  if (s.name == "movmatrix")
    return [to = s.reg(0), from = s.reg(1)](Warp& w, Mask) {
      put_tile(w.registers[to], transposed_if(true, tile_in(w.registers[from])));
    };
  return [=, space = take_space(s), regs = s.operands[loads ? 0 : 1].regs, at = s.operands[loads ? 1 : 0]](Warp& w,
                                                                                                           Mask lanes) {
    require_whole_warp(lanes);
    std::array<u8*, 32> rows{};
    for (w.lane = 0; w.lane < 8 * regs.size(); ++w.lane)
      rows[w.lane] = w.at(space, w.address(at), 16, loads ? Access::read : Access::write);
    w.lane = 0;
    for (size_t i = 0; i < regs.size(); ++i) {
      Tile tile = loads ? Tile{} : transposed_if(transposes, tile_in(w.registers[regs[i]]));
      for (int row = 0; row < 8; ++row)
        loads ? std::memcpy(&tile[row], rows[8 * i + row], 16) : std::memcpy(rows[8 * i + row], &tile[row], 16);
      if (loads) put_tile(w.registers[regs[i]], transposed_if(transposes, tile));
    }
  };
}

/// One warp's share of a product: 16 rows, 32 bytes deep, and up to 256 columns. The sums of integers are below 2^24,
/// and so exact.
struct Product {
  Product(Type left, Type right) : a_type(left), b_type(right) {}

  Type a_type, b_type;
  int tile_depth = 128 / a_type.bits;
  std::array<std::array<float, 32>, 16> a;
  std::array<std::array<float, 256>, 32> b;

  /// A TF32's low bits are ignored.
  static float value_in(const Tile& tile, int row, int k, Type type) {
    if (type.bits == 16) return widen(tile[row][k], type.kind == 'B');
    if (type.bits == 32) return as_f32((u32{tile[row][2 * k + 1]} << 16 | tile[row][2 * k]) & tf32_bits);
    const u8 byte = tile[row][k / 2] >> k % 2 * 8;
    return type.is_float() ? to_double(type, byte) : i64(type.extend(byte));
  }
  /// Tiles go down the rows first, as A's registers do.
  void set_a(int i, const Tile& tile) {
    for (int row = 0; row < 8; ++row) {
      for (int k = 0; k < tile_depth; ++k) a[i % 2 * 8 + row][i / 2 * tile_depth + k] = value_in(tile, row, k, a_type);
    }
  }
  /// The tile's rows are B's columns.
  void set_b(int column, int i, const Tile& tile) {
    for (int row = 0; row < 8; ++row) {
      for (int k = 0; k < tile_depth; ++k) b[i * tile_depth + k][column + row] = value_in(tile, row, k, b_type);
    }
  }
  /// The sums for 8 columns, in the order of the accumulators: four registers of 32 lanes.
  std::array<std::array<float, 32>, 4> sums(int column, int tiles) const {
    using Row = float __attribute__((vector_size(32)));
    std::array<std::array<float, 32>, 4> result;
    for (int half = 0; half < 2; ++half) {
      Row rows[8] = {};
      for (int k = 0; k < tiles * tile_depth; ++k) {
        Row right;
        std::memcpy(&right, &b[k][column], sizeof right);
        for (int row = 0; row < 8; ++row) rows[row] += a[8 * half + row][k] * right;
      }
      for (int at = 0; at < 64; ++at) result[2 * half + at % 2][at / 2] = rows[at / 8][at % 8];
    }
    return result;
  }
  /// FP8's accumulators keep only 14 bits.
  u64 added(u32 accumulator, float sum) const {
    if (a_type.kind == 's' || a_type.kind == 'u') return accumulator + u32(i64(sum));
    return bits_of(as_f32(accumulator) + sum) & (a_type.kind == 'E' ? ~0U << 10 : ~0U);
  }
};

bool has_32bit_sums(const Statement& s) { return s.types.size() >= 3 && s.types[0].bits == 32; }

Handler mma(Statement& s) {
  s.ignore({"row", "col"});
  if (!has_32bit_sums(s) || !s.take("m16n8k" + to_text(128 / s.types[1].bits * s.operands[2].regs.size()))) return {};
  return [types = s.types, d = s.operands[0].regs, a = s.operands[1].regs, b = s.operands[2].regs,
          c = s.operands[3].regs](Warp& w, Mask lanes) {
    require_whole_warp(lanes);
    Product product(types[1], types[2]);
    for (int i = 0; i < a.size(); ++i) product.set_a(i, tile_in(w.registers[a[i]]));
    for (int i = 0; i < b.size(); ++i) product.set_b(0, i, tile_in(w.registers[b[i]]));
    const auto sums = product.sums(0, b.size());
    std::array<u32, 128> totals;
    for (int i = 0; i < 128; ++i) totals[i] = product.added(w.registers[c[i / 32]][i % 32], sums[i / 32][i % 32]);
    for (int i = 0; i < 128; ++i) w.registers[d[i / 32]][i % 32] = totals[i];
  };
}

/// The 8 x 8 tile at (`mn`, `k`) of the operand that a descriptor describes, by the PTX manual's canonical layouts.
Tile shared_tile(Block& block, u64 descriptor, bool mn_major, u32 mn, u32 k, std::vector<u32>& held) {
  const auto field = [&](int at) { return u32(descriptor >> at & 0x3fff) * 16; };
  const u32 leading = field(16), stride = field(32), span = std::array{16, 128, 64, 32}[descriptor >> 62];
  u32 start = field(0);
  if (span == 16) {
    start += mn / 8 * stride + k / 8 * leading;
  } else if (mn_major) {
    start += 2 * mn % span + 2 * mn / span * leading + k / 8 * stride;
  } else {
    start += mn / 8 * stride + 2 * k;
  }
  Tile tile;
  for (u32 row = 0; row < 8; ++row)
    std::memcpy(&tile[row], block.hold(held.emplace_back(swizzle(start + row * span, span, descriptor >> 49 & 7))), 16);
  return transposed_if(mn_major, tile);
}

// Until its group is waited for, an accumulator reads as a NaN that names the group, and keeps its value in the
// register's upper half. That survives the copies that the compiler makes of it, which ptxas would remove.
constexpr u32 in_flight = 0x7fd50000;
bool is_in_flight(u64 accumulator) { return u32(accumulator) >> 16 == in_flight >> 16; }

u64 uniform(Warp& w, Reg reg, u64 mask) {
  for (const u64 value : w.registers[reg]) {
    if (((value ^ w.registers[reg][0]) & mask) != 0) fault("an operand differs between the lanes");
  }
  return w.registers[reg][0] & mask;
}

Handler wgmma(Statement& s) {
  const std::vector<Reg> d = s.operands.at(0).regs, a = s.operands.at(1).regs;
  if (!has_32bit_sums(s) || !s.take("m64n" + to_text(2 * d.size()) + "k" + to_text(256 / s.types[1].bits))) return {};
  const bool can_transpose = s.types[1].bits == 16;
  return
      [=, types = s.types, b = s.reg(2), adds = s.reg(3), a_sign = s.reg(4), b_sign = s.reg(5),
       a_transposed = s.reg(can_transpose ? 6 : 5), b_transposed = s.reg(s.operands.size() - 1)](Warp& w, Mask lanes) {
        require_whole_warp(lanes);
        if (!w.fenced_products) fault("no wgmma.fence came before it");
        Product product(types[1], types[2]);
        std::vector<u32> held;
        held.reserve(32 + 4 * d.size());
        const u64 a_descriptor = a.size() == 1 ? uniform(w, a[0], ~0ULL) : 0, b_descriptor = uniform(w, b, ~0ULL);
        for (u32 i = 0; i < 4; ++i) {
          const u32 row = w.index % 4 * 16 + i % 2 * 8;
          product.set_a(i, a.size() == 4 ? tile_in(w.registers[a[i]])
                                         : shared_tile(*w.block, a_descriptor, can_transpose && w[a_transposed] != 0,
                                                       row, i / 2 * 8, held));
        }
        const bool accumulates = uniform(w, adds, 1) != 0;
        const float sign = w[a_sign] == w[b_sign] ? 1 : -1;
        const u32 tag = in_flight | u16(w.products.committed);
        for (u32 column = 0; column < 2 * d.size(); column += 8) {
          for (const u32 k : {0, 8})
            product.set_b(column, k / 8,
                          shared_tile(*w.block, b_descriptor, can_transpose && w[b_transposed] != 0, column, k, held));
          const auto sums = product.sums(column, 2);
          for (int i = 0; i < 4; ++i) {
            Lanes& accumulator = w.registers[d[column / 2 + i]];
            const int shift = is_in_flight(accumulator[0]) ? 32 : 0;
            for (int lane = 0; lane < 32; ++lane) {
              const u32 before = accumulates ? accumulator[lane] >> shift : 0;
              accumulator[lane] = product.added(before, sign * sums[i][lane]) << 32 | tag;
            }
          }
        }
        w.products.add([block = w.block, held = std::move(held)] { block->release(held); });
      };
}

/// A group is the whole warpgroup's: it is complete only when all four warps have issued it.
void wait_for_products(Warp& w, Mask lanes, i64 most_pending) {
  if (w.index / 4 * 4 + 4 > w.block->cluster->warps.size() / w.block->cluster->blocks.size())
    fault("a partial warpgroup");
  const i64 end = w.products.committed - most_pending;
  Warp* group = &w - w.index % 4;
  for (int i = 0; i < 4; ++i) {
    if (group[i].products.committed < end) return void(w.stalled = lanes);
  }
  // If this warp handed the operands back too soon, the producer now gets its chance to overwrite them.
  w.yielded = !w.yielded;
  if (w.yielded) return void(w.stalled = lanes);
  for (int i = 0; i < 4; ++i) group[i].products.finish_before(end);
  for (const Reg reg : w.block->cluster->launch->kernel->module->accumulators) {
    if (!is_in_flight(w.registers[reg][0]) || int16_t(w.registers[reg][0] - end) >= 0) continue;
    for (u64& value : w.registers[reg]) value >>= 32;
  }
}

}  // namespace

Handler decode_matrix(Statement& s) {
  if (!s.name.ends_with("matrix") && !s.name.ends_with("mma")) return {};
  s.ignore({"sync", "aligned"});
  s.members = all_lanes;
  if (s.name.ends_with("matrix")) return move_tiles(s);
  if (s.name != "wgmma") return mma(s);
  if (s.take("fence")) return [](Warp& w, Mask) { w.fenced_products = true; };
  if (s.take("commit_group")) return [](Warp& w, Mask) { ++w.products.committed; };
  if (s.take("wait_group")) return [count = s.reg(0)](Warp& w, Mask lanes) { wait_for_products(w, lanes, w[count]); };
  return s.take("mma_async") ? wgmma(s) : Handler();
}

}  // namespace simulator
