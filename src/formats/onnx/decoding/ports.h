// Which of a decoder's ports is what, by the names that exporters give them.
#pragma once

#include <optional>
#include <vector>

#include "formats/onnx/graph.h"
#include "rabbet/generate.h"

namespace rabbet::detail::onnx {

struct CachePort {
  std::size_t input = 0;
  std::size_t output = 0;
  std::size_t axis = 0;                   ///< Of its length.
  std::optional<std::size_t> batch_axis;  ///< Nothing if that is fixed.
};

/// By their places among the model's inputs and outputs.
struct DecoderPorts {
  /// Throws if the model is no decoder.
  DecoderPorts(const Graph& graph, const DecoderNames& names);

  std::size_t ids = 0;
  std::optional<std::size_t> mask;
  std::optional<std::size_t> positions;
  std::optional<std::size_t> cache_positions;  ///< Those of the new tokens in the cache, padding included.
  std::optional<std::size_t> branch;           ///< A merged decoder's flag that the cache is there.
  std::size_t logits = 0;
  std::vector<CachePort> caches;
  std::vector<CachePort> cross_caches;  ///< Computed from an encoder's states by the first call.
  std::vector<std::size_t> others;
};

/// Empty unless the model is a decoder.
LengthHints length_hints(const Graph& graph);

/// The rows of the shortest table that positions are looked up in, if there is one.
std::optional<std::int64_t> position_limit(const ModelImpl& model, const DecoderPorts& ports);

}  // namespace rabbet::detail::onnx
