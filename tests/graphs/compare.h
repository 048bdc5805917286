// Holds a way of running samples to the oracle, and shrinks what differs.
#pragma once

#include <optional>

#include "graphs/oracle.h"
#include "support/tracing.h"

namespace rabbet::test::graphs {

/// Gives all of a sample's outputs, the written ones too.
using Runner = std::function<Tensors(const Sample&)>;

/// Through `compile`. The seed decides whether libraries take part, and which provider is preferred.
Runner on_device(Device device, Tune tune = Tune::off);
/// The passes, groups, mergers and memory plan of an H100, with the `reference` provider for every kernel.
Runner planned_for_hopper();

/// How much the comparisons have shown.
struct Tally {
  int64_t elements = 0;
  int64_t exact = 0;  ///< Those that had one right value.
  int64_t close = 0;  ///< Those whose range was within a tenth of their tensor's largest value.
};

/// The first element that is out of its range, or the error that the runner threw.
std::optional<std::string> difference(const Sample& sample, const Runner& runner, Tally* tally = nullptr);

/// A sample that still differs, and from which no single node can be taken.
Sample shrunk(Sample sample, const Runner& runner);

}  // namespace rabbet::test::graphs
