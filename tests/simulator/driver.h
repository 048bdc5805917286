// What the stand-ins for the driver's functions share.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "ptx.h"

namespace simulator {

/// Runs one call of the driver, alone and in a context. A Fault is printed, and the call then returns `refusal`.
CUresult call(const char* name, const std::function<void()>& body, CUresult refusal = CUDA_ERROR_INVALID_VALUE);

/// Runs the work now, or adds it to the graph that the stream is capturing.
CUresult enqueue(CUstream stream, std::function<void()> work);

/// The simulated time: a count of work, which says nothing about a GPU's speed.
inline u64 ticks = 0;

}  // namespace simulator

#define REQUIRE(condition) ((condition) ? void() : simulator::fault("this does not hold: " #condition))
