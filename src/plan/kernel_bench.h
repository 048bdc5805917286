#pragma once

#include <map>
#include <string>
#include <vector>

#include "graph/evaluator.h"
#include "plan/provider.h"

namespace rabbet::detail {

/// Runs candidates for one group on made-up operands, so that tuning never touches the caller's data.
class KernelBench {
 public:
  /// False where made-up operands would not be valid, or would say nothing about the real ones.
  static bool suits(const Group& group);

  KernelBench(const Group& group, DeviceImpl& device);

  /// See microseconds_a_launch.
  double time(const Kernel& kernel, double to_beat);

  enum class Injection : std::uint8_t { none, nan, infinity };

  /// Compares a sample of each output, corners and last tiles among them, with the evaluator. The outputs are poisoned
  /// first. One input element is a NaN, then a number, and then perhaps an infinity. Returns what is wrong, or nothing.
  std::string check(const Kernel& kernel, bool with_infinity);

  /// Of the inputs and then the outputs.
  std::vector<std::byte*> addresses() const;

 private:
  /// A short pattern, repeated to fill the operand: the host needs no copy of a large one.
  struct Operand {
    std::vector<std::byte> pattern;
    BufferPtr buffer;
    std::byte* first = nullptr;
    Extent extent;
  };

  /// What a launch needs besides the operands.
  struct Extras {
    std::vector<BufferPtr> buffers;
    std::vector<const void*> inputs;
    void* workspace = nullptr;
  };

  struct Sample {
    Evaluator::Index index;
    Value expected;
  };
  using Samples = std::vector<std::vector<Sample>>;  ///< For each output.

  Operand make_operand(const Node& node, std::vector<std::byte> pattern);
  void fill(const Operand& operand, DType dtype);
  Extras prepare(const Kernel& kernel);
  bool takes_injection() const;
  const std::byte* pattern_at(size_t input, int64_t offset) const;
  Evaluator reference(Injection injection, double nudge = 0) const;
  const Samples& samples_for(Injection injection);
  std::string compare(size_t output, Injection injection);

  const Group& group_;
  DeviceImpl& device_;
  StreamImpl& stream_;
  std::vector<Operand> inputs_;
  std::vector<Operand> outputs_;
  std::vector<void*> output_addresses_;
  std::map<Injection, Samples> samples_;
};

}  // namespace rabbet::detail
