// Hand-built groups on random layouts, run by every candidate of a provider and compared with the reference.
#pragma once

#include <functional>

#include "backends/cpu/cpu.h"
#include "support/dice.h"
#include "support/support.h"

namespace rabbet::detail::cpu {

enum class Layout : std::uint8_t { row_major, channels_last, permuted, scattered };

/// Its inputs are small whole numbers, so that sums are exact in any order and results can be compared exactly.
class GroupCase : public test::Dice {
 public:
  explicit GroupCase(std::uint64_t seed) : Dice(seed) {}

  Layout any_layout() {
    return one_of({Layout::row_major, Layout::channels_last, Layout::permuted, Layout::scattered});
  }

  NodeId input(const Shape& shape, DType dtype, Layout layout, int64_t least = -3, int64_t most = 3);
  NodeId input(const Shape& shape, DType dtype, Layout layout, const std::function<int64_t()>& next);
  void output(NodeId id, Layout layout);
  /// Makes one element of a floating-point input NaN.
  void plant_nan(NodeId input);

  /// Returns the candidates that ran. Those that refuse to build are passed over.
  std::vector<std::string> check(const Provider& provider);

  Group group;
  Graph& graph = group.graph;

 private:
  /// With room around the elements, to show stray writes.
  struct Memory {
    std::vector<std::byte> bytes;
    int64_t origin = 0;
    std::byte* first() { return bytes.data() + origin; }
  };

  Strides strides_for(const Shape& shape, Layout layout);
  static Memory poisoned(const Node& node);
  std::vector<Memory> run(const Kernel& kernel, bool in_place);
  void compare(std::vector<Memory>& got, std::vector<Memory>& want) const;

  std::vector<Memory> inputs_;
};

/// Runs a test on so many seeds, which take turns on each instruction set here and on one, two and three threads.
void for_each_seed(int seeds, const std::function<void(GroupCase&)>& test);

}  // namespace rabbet::detail::cpu
