// Tokens from a decoder: an ONNX model with a cache of keys and values.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rabbet/onnx.h"

namespace rabbet {

namespace detail {
class DecoderImpl;
class Generation;
}  // namespace detail

/// A decoder's ports, where they do not have the names that exporters give them. Those left empty are looked for.
struct DecoderNames {
  std::string ids;
  std::string mask;
  std::string positions;
  std::string logits;
  std::map<std::string, std::string> cache;  ///< From each input to the output that is its next value.
};

struct GenerateOptions {
  std::int64_t max_new_tokens = 128;
  double temperature = 0;             ///< 0 is greedy, and then the next three play no part.
  std::int64_t top_k = 0;             ///< Draws from only so many of the likeliest tokens. 0 is all.
  double top_p = 1;                   ///< And of those, from the fewest that hold this share of the probability.
  std::optional<std::uint64_t> seed;  ///< Without one, each call draws other tokens.
  /// A row ends with the first of these that it gets, and the generation when all rows have.
  std::vector<std::int64_t> stop_tokens;
  std::optional<std::int64_t> pad_token;  ///< Fills a row after its end. By default the first stop token.
  /// For prompts of different lengths: 0 over the padding, which is on the left, and 1 over the tokens.
  Tensor attention_mask;
  /// The model's other inputs, such as "encoder_hidden_states".
  std::map<std::string, Tensor> inputs;
};

/// A generation under way. For one thread at a time.
class TokenStream {
 public:
  /// Each row's next token, as i64[batch] on the CPU. Nothing after the last. After an error it may be called again.
  std::optional<Tensor> next();

 private:
  friend class Decoder;
  explicit TokenStream(std::shared_ptr<detail::Generation> impl) : impl_(std::move(impl)) {}
  std::shared_ptr<detail::Generation> impl_;
};

/// Runs the model, the sampling and the stop test on the device. Copies share their plans, and any number of threads
/// may use one.
class Decoder {
 public:
  /// Throws if the model is no decoder. Without a device in `options`, it runs where the prompt is.
  explicit Decoder(const Model& model) : Decoder(model, model.options()) {}
  explicit Decoder(const Model& model, const CompileOptions& options, const DecoderNames& names = {});

  /// From integers [batch, length] to the new tokens alone: i64[batch, new], on the CPU.
  Tensor generate(const Tensor& ids, const GenerateOptions& options = {}) const;
  TokenStream generate_stream(const Tensor& ids, const GenerateOptions& options = {}) const;

 private:
  std::shared_ptr<const detail::DecoderImpl> impl_;
};

}  // namespace rabbet
