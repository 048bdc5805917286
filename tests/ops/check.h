#pragma once

#include <set>
#include <string>
#include <vector>

#include "ops/cases.h"

namespace rabbet::test {

struct Outcome {
  std::vector<std::string> faults;    ///< One for each way of running the case that went wrong.
  std::set<std::string> providers;    ///< Those that ran a step of it.
  std::vector<std::string> refusals;  ///< Of providers that accepted a step, and then had no kernel for it.
};

/// Runs a case eagerly, and compiled for each provider that takes part of it. It throws nothing.
Outcome check(const Case& item, Device device);

/// Where `got` first differs from `want`, or nothing. Zeros of either sign are equal, and so are NaNs.
std::string difference(const Array& got, const Array& want, Accuracy accuracy, Precision precision = Precision::f32);

}  // namespace rabbet::test
