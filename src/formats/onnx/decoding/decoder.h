#pragma once

#include <array>
#include <memory>

#include "formats/onnx/decoding/ports.h"
#include "formats/onnx/decoding/sampler.h"

namespace rabbet::detail {

/// A model as a step from tokens and a cache to the last token's logits and the longer cache. The step works out the
/// mask and the positions from the lengths, so a token needs nothing from the host.
class DecoderImpl {
 public:
  DecoderImpl(const Model& model, const ModelImpl& parsed, const CompileOptions& options, const DecoderNames& names);

  /// Some rows of a batch, between two steps.
  struct State {
    Tensor ids;
    Tensor padding;  ///< i64[batch, 1]. Undefined if there is none.
    std::vector<Tensor> caches;
    std::vector<Tensor> cross_caches;
    std::vector<Tensor> others;
    bool is_first = true;
  };

  /// `others` are the model's other inputs, in their order.
  State start(const Tensor& ids, const Tensor& padding, std::vector<Tensor> others) const;
  /// Moves the caches on, and gives [batch, vocabulary].
  Tensor step(State& state) const;

  /// Whether rows with so many tokens of padding get, in one batch, what they would get alone.
  bool can_batch(std::int64_t most_padding) const;

  std::string path;
  std::optional<Device> device;
  std::vector<Port> inputs;
  onnx::DecoderPorts ports;
  std::optional<std::int64_t> position_limit;
  onnx::SamplingFunctions sampling;

 private:
  Function step_function(const Function& model, const CompileOptions& options, bool is_first, bool is_padded) const;
  std::vector<Tensor> trace_step(const Function& model, const std::vector<Tensor>& arguments, bool is_first,
                                 bool is_padded) const;

  bool pads_on_the_right_;
  std::vector<Function> steps_;  ///< By whether the rows are padded, and then by whether it is the first.
};

}  // namespace rabbet::detail
