// Ranks a kernel's tiles before they are timed, and reads one back from its name.
#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "backends/cuda/codegen/kernel_spec.h"

namespace rabbet::detail::cuda {

/// A rough picture of an SM.
struct BlockCost {
  int64_t blocks;
  int64_t threads;
  int64_t registers;
  int64_t shared_bytes;
  double instructions;  ///< Of one thread.
  double bytes;         ///< That a block reads and writes.
  double stall_cycles;  ///< That a block alone would wait.

  int64_t most_resident(const DeviceProperties& device) const;
  double cycles(const DeviceProperties& device) const;
};

/// Keeps the tile that promises most in each family of them.
template <class Tile>
class Ranking {
 public:
  void start_family() { family_ = scored_.size(); }

  void offer(const Tile& tile, double cycles) {
    if (scored_.size() == family_) scored_.emplace_back(cycles, tile);
    if (cycles < scored_[family_].first) scored_[family_] = {cycles, tile};
  }

  std::vector<Tile> best_first() && {
    std::ranges::stable_sort(scored_, {}, &std::pair<double, Tile>::first);
    std::vector<Tile> tiles;
    tiles.reserve(scored_.size());
    for (const auto& [cycles, tile] : scored_) tiles.push_back(tile);
    return tiles;
  }

 private:
  std::vector<std::pair<double, Tile>> scored_;
  size_t family_ = 0;
};

constexpr int64_t register_file = 65536;
/// The most that a block asks for unless it must: every GPU from Ampere on gives this much.
constexpr size_t usual_shared_bytes = 96 << 10;

inline int64_t shared_bytes_of_processor(const DeviceProperties& device) {
  return static_cast<int64_t>(device.max_shared_bytes_per_block) + reserved_shared_bytes;
}

/// The numbers in a candidate's name. Throws unless there are `count` of them, from 1 to a million.
std::vector<int64_t> numbers_in(const std::string& candidate, size_t count);

}  // namespace rabbet::detail::cuda
