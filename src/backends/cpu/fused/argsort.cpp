// Sorts each lane by integer keys that order as its values do.
#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "backends/cpu/fused/kernels.h"
#include "backends/cpu/fused/space.h"
#include "core/parallel.h"

namespace rabbet::detail::cpu {
namespace {

struct Entry {
  std::uint64_t key;
  int64_t position;
};

DType widest_like(DType dtype) { return is_floating(dtype) ? DType::f64 : dtype == DType::u64 ? dtype : DType::i64; }

std::uint64_t key_of(std::uint64_t bits, DType type) {
  constexpr std::uint64_t sign = std::uint64_t{1} << 63;
  if (type != DType::f64) return type == DType::i64 ? bits ^ sign : bits;
  const auto value = std::bit_cast<double>(bits);
  if (std::isnan(value)) return ~std::uint64_t{0};
  return value < 0 ? sign - (bits ^ sign) : bits | sign;
}

/// Stable. Long lanes go a byte at a time, and skip the bytes that all keys share.
void sort(std::vector<Entry>& entries, std::vector<Entry>& spare) {
  if (entries.size() < 128) {
    std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair(entry.key, entry.position); });
    return;
  }
  std::uint64_t varying = 0;
  for (const Entry& entry : entries) varying |= entry.key ^ entries[0].key;
  spare.resize(entries.size());
  for (int shift = 0; shift < 64; shift += 8) {
    if ((varying >> shift & 255) == 0) continue;
    std::array<size_t, 256> starts{};
    for (const Entry& entry : entries) ++starts[entry.key >> shift & 255];
    size_t total = 0;
    for (size_t& start : starts) total += std::exchange(start, total);
    for (const Entry& entry : entries) spare[starts[entry.key >> shift & 255]++] = entry;
    entries.swap(spare);
  }
}

class ArgSortKernel final : public Kernel {
 public:
  explicit ArgSortKernel(const Group& group)
      : space_(group.output(0).shape),
        type_(widest_like(group.input(0).dtype)),
        read_(group.input(0).dtype, type_),
        write_(DType::i64, DType::i64),
        descending_(group.output(0).as<ArgSort>().descending) {
    const Node& output = group.output(0);
    const int64_t axis = output.as<ArgSort>().axis;
    from_ = space_.add(output.shape, group.input(0).strides);
    to_ = space_.add(output.shape, output.strides);
    lanes_ = space_.nest(axes_among(memory_order(output.shape, output.strides), {axis}, false));
    length_ = output.shape[axis];
    space_.cut(lanes_.last, space_.nest({axis}).last, 1, length_);
  }

  void launch(const Launch& launch) const override {
    parallel_ranges(space_.tile_count(lanes_), ceil_div<int64_t>(1024, length_), [&](int64_t begin, int64_t end) {
      std::vector<std::uint64_t> values(length_);
      std::vector<Entry> entries(length_);
      std::vector<Entry> spare;
      Tile tile;
      for (int64_t lane = begin; lane < end; ++lane) {
        space_.seek(tile, lanes_, lane);
        const Patch from = space_.patch(from_, tile);
        const Patch to = space_.patch(to_, tile);
        read_(values.data(), {0, 1}, advance(launch.inputs[0], from.start * read_.from_bytes()), from.steps, 1,
              length_);
        for (int64_t i = 0; i < length_; ++i) {
          const std::uint64_t key = key_of(values[i], type_);
          entries[i] = {descending_ ? ~key : key, i};
        }
        sort(entries, spare);
        write_(static_cast<int64_t*>(launch.outputs[0]) + to.start, to.steps, &entries[0].position, {0, 2}, 1, length_);
      }
    });
  }

 private:
  Space space_;
  DType type_;
  Transfer read_;
  Transfer write_;
  bool descending_;
  Track from_ = 0;
  Track to_ = 0;
  Loops lanes_;
  int64_t length_ = 0;
};

}  // namespace

std::unique_ptr<Kernel> make_argsort(const Group& group) { return std::make_unique<ArgSortKernel>(group); }

}  // namespace rabbet::detail::cpu
