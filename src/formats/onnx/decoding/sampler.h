#pragma once

#include <cstdint>
#include <vector>

#include "rabbet/generate.h"

namespace rabbet::detail::onnx {

/// The ways to pick tokens, compiled. The options' numbers are arguments, so other numbers need no other plan.
struct SamplingFunctions {
  explicit SamplingFunctions(const CompileOptions& options);

  Function greedy;
  Function tempered;
  Function truncated;
};

/// One generation's choice of tokens, and its stop test.
class Sampler {
 public:
  /// Throws for options that make no sense.
  Sampler(const SamplingFunctions& functions, const GenerateOptions& options, Device device);

  struct Choice {
    Tensor tokens;  ///< i64[batch, 1].
    Tensor padded;  ///< The same, with the pad token in rows that had ended. The model need not know that one.
    Tensor ended;   ///< bool[batch, 1].
  };
  /// From logits [batch, vocabulary]. Each `draw` has random numbers of its own.
  Choice choose(const Tensor& logits, const Tensor& ended, std::uint64_t draw) const;

 private:
  const Function& function_;
  bool is_random_;
  std::uint64_t seed_;
  std::vector<Tensor> settings_;
};

}  // namespace rabbet::detail::onnx
