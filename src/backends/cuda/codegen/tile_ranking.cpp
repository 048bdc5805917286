#include "backends/cuda/codegen/tile_ranking.h"

#include <cctype>
#include <cmath>

#include "core/text.h"

namespace rabbet::detail::cuda {

int64_t BlockCost::most_resident(const DeviceProperties& device) const {
  constexpr int64_t most_blocks = 32;
  return std::max<int64_t>(
      1, std::min({register_file / (round_up(registers, 8) * threads), device.max_threads_per_processor / threads,
                   shared_bytes_of_processor(device) / (shared_bytes + reserved_shared_bytes), most_blocks}));
}

double BlockCost::cycles(const DeviceProperties& device) const {
  constexpr int64_t threads_a_cycle = 128;
  constexpr double bytes_a_cycle = 28;
  const int64_t share = ceil_div(blocks, device.processors);
  const double unevenness = threads % threads_a_cycle == 0 ? 1 : 1.05;  // among the four schedulers
  const double issuing = unevenness * instructions * static_cast<double>(ceil_div(share * threads, threads_a_cycle));
  const double moving = bytes * static_cast<double>(share) / bytes_a_cycle;
  const double waiting =
      (stall_cycles + 1.5 * instructions) * static_cast<double>(ceil_div(share, most_resident(device)));
  // The three overlap, but never perfectly.
  return std::hypot(issuing, moving, waiting);
}

std::vector<int64_t> numbers_in(const std::string& candidate, size_t count) {
  constexpr int64_t most = 1'000'000;
  std::vector<int64_t> numbers;
  bool is_within_number = false;
  for (const unsigned char letter : candidate) {
    const bool is_digit = std::isdigit(letter) != 0;
    if (is_digit && !is_within_number) numbers.push_back(0);
    if (is_digit) numbers.back() = std::min(10 * numbers.back() + (letter - '0'), most + 1);
    is_within_number = is_digit;
  }
  if (numbers.size() != count || std::ranges::any_of(numbers, [](int64_t n) { return n < 1 || n > most; }))
    fail("it has no candidate named ", candidate);
  return numbers;
}

}  // namespace rabbet::detail::cuda
