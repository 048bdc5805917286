#include "formats/onnx/decoding/sampler.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "formats/onnx/operators/common.h"

namespace rabbet::detail::onnx {
namespace {

/// The arguments of each function.
enum Argument : std::uint8_t { all_logits, has_ended, stops, padding, numbers, uniform_noise };
/// The numbers.
enum Number : std::uint8_t { temperature, top_k, top_p };

/// Finite, so that a finite check passes.
constexpr float huge = 3e38F;

using Arguments = std::vector<Tensor>;

Tensor likeliest(const Tensor& scores) { return argmax(scores, {1}, {.keep_dims = true}); }

/// Less their maximum, so that no temperature makes them overflow.
Tensor tempered_logits(const Arguments& in) {
  const Tensor logits = cast(in[all_logits], DType::f32);
  return (logits - max(logits, {1}, {.keep_dims = true})) / select(in[numbers], 0, temperature);
}

/// With Gumbel noise added, the largest score is a draw from their softmax.
Tensor drawn(const Tensor& scores, const Tensor& noise) { return likeliest(scores - log(-log(noise + 0x1p-26))); }

Tensor truncated_choice(const Arguments& in) {
  const Tensor order = argsort(in[all_logits], {.axis = 1, .descending = true});
  const Tensor ranks = arange(0, order.dim(1));
  const Tensor scores = where(ranks < select(in[numbers], 0, top_k), gather(tempered_logits(in), order, 1), -huge);
  const Tensor shares = softmax(scores, 1);
  const Tensor is_kept = (cumsum(shares, 1) - shares < select(in[numbers], 0, top_p)) | (ranks == 0);
  return gather(order, drawn(where(is_kept, scores, -huge), in[uniform_noise]), 1);
}

Function with_stop_test(const std::function<Tensor(const Arguments&)>& choose, const CompileOptions& options) {
  const auto body = [choose](const Arguments& in) {
    const Tensor tokens = choose(in);
    return std::vector{tokens, where(in[has_ended], in[padding], tokens),
                       in[has_ended] | any(tokens == in[stops], {1}, {.keep_dims = true})};
  };
  return Function(body, {.tune = options.tune});
}

const Function& function_for(const SamplingFunctions& functions, const GenerateOptions& options) {
  if (!(options.temperature >= 0) || std::isinf(options.temperature))
    fail("temperature must be 0 or a positive number, but is {}", options.temperature);
  if (options.top_k < 0) fail("top_k must be positive, or 0 for all tokens, but is {}", options.top_k);
  if (!(options.top_p > 0 && options.top_p <= 1)) fail("top_p must be above 0 and at most 1, but is {}", options.top_p);
  if (options.temperature == 0) return functions.greedy;
  return options.top_k == 0 && options.top_p == 1 ? functions.tempered : functions.truncated;
}

}  // namespace

SamplingFunctions::SamplingFunctions(const CompileOptions& options)
    : greedy(with_stop_test([](const Arguments& in) { return likeliest(in[all_logits]); }, options)),
      tempered(
          with_stop_test([](const Arguments& in) { return drawn(tempered_logits(in), in[uniform_noise]); }, options)),
      truncated(with_stop_test(truncated_choice, options)) {}

Sampler::Sampler(const SamplingFunctions& functions, const GenerateOptions& options, Device device)
    : function_(function_for(functions, options)),
      is_random_(options.temperature > 0),
      seed_(options.seed ? *options.seed
            : is_random_ ? std::random_device()()
                         : 0) {
  std::vector<std::int64_t> stop_tokens = options.stop_tokens;
  const std::int64_t pad_token = options.pad_token.value_or(stop_tokens.empty() ? 0 : stop_tokens[0]);
  if (std::ranges::any_of(stop_tokens, [](std::int64_t token) { return token < 0; })) fail("a stop token is negative");
  stop_tokens.resize((stop_tokens.size() / 8 + 1) * 8, -1);  // so that most counts share a plan
  const std::vector<float> chosen{std::max(static_cast<float>(std::min(options.temperature, 1e30)), 1e-30F),
                                  options.top_k > 0 ? static_cast<float>(options.top_k) : huge,
                                  options.top_p < 1 ? static_cast<float>(options.top_p) : huge};
  settings_ = {list_tensor(stop_tokens).to(device), from_host({pad_token}, {}).to(device),
               list_tensor(chosen).to(device)};
}

Sampler::Choice Sampler::choose(const Tensor& logits, const Tensor& ended, std::uint64_t draw) const {
  Arguments arguments{logits, ended};
  arguments.insert(arguments.end(), settings_.begin(), settings_.end());
  constexpr std::uint64_t spacing = 0x9e3779b97f4a7c15;  // keeps the draws of neighbouring seeds apart
  if (is_random_) arguments.push_back(uniform(logits.shape(), seed_ * spacing + draw, DType::f32, logits.device()));
  const std::vector<Tensor> results = function_.run(arguments);
  return {results[0], results[1], results[2]};
}

}  // namespace rabbet::detail::onnx
