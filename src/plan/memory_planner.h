#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace rabbet::detail {

/// Memory that is needed from one step to another, both included.
struct Lifetime {
  std::size_t bytes = 0;
  std::size_t first = 0;
  std::size_t last = 0;
};

struct MemoryLayout {
  std::vector<std::size_t> offsets;
  std::size_t bytes = 0;
};

/// Packs the lifetimes into one block. Those that meet in time never overlap.
MemoryLayout plan_memory(std::span<const Lifetime> lifetimes);

}  // namespace rabbet::detail
