// This program's operator new, which counts and fails on cue.
#pragma once

#include <cstdint>

namespace rabbet::test {

enum class Callers : std::uint8_t {
  all,
  this_program,  ///< Spares shared libraries: NVIDIA's cannot survive a failure, and neither can the simulator.
};

/// Makes the n-th allocation from now throw, on whichever thread it comes. The first is number 0.
void fail_allocation(std::int64_t n, Callers callers);
/// Returns whether the failure came.
bool stop_failing();
/// The allocations that have not been freed.
std::int64_t live_allocations();

}  // namespace rabbet::test
