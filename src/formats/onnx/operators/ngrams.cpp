// TfIdfVectorizer over integer tokens.
#include <algorithm>

#include "formats/onnx/operators/common.h"
#include "formats/onnx/walker.h"

namespace rabbet::detail::onnx {
namespace {

/// How often each of `grams`, [count, length], occurs in each row with up to `most_skipped` tokens between its own.
Tensor occurrences(const Tensor& rows, const Tensor& grams, std::int64_t most_skipped) {
  const std::int64_t length = grams.dim(1);
  Tensor counts = zeros({rows.dim(0), grams.dim(0)}, DType::i64);
  for (std::int64_t skipped = 0; skipped <= (length == 1 ? 0 : most_skipped); ++skipped) {
    const std::int64_t places = rows.dim(1) - (length - 1) * (skipped + 1);
    if (places < 1) break;
    const Tensor seen = take(rows, positions(places, 0, 3) + arange(0, length) * (skipped + 1), 1);
    counts = counts + sum(all(seen == grams, {3}), {1});
  }
  return counts;
}

Outputs trace_tf_idf(Call& call) {
  const Tensor& x = call.input(0);
  const Tensor rows = cast(with_rank(x.rank() == 1 ? unsqueeze(x, 0) : x, 2, "input"), DType::i64);
  const Tensor pool = list_tensor(call.require<Integers>("pool_int64s"));
  const auto shortest = call.require<std::int64_t>("min_gram_length");
  const auto longest = call.require<std::int64_t>("max_gram_length");
  const auto most_skipped = call.require<std::int64_t>("max_skip_count");
  const Integers starts = joined(call.require<Integers>("ngram_counts"), {pool.size()});
  if (longest > 1) call.walker().expect_unrolled(std::clamp<std::int64_t>(most_skipped, 0, rows.dim(1)), 1);
  std::vector<Tensor> parts;
  for (std::int64_t length = 1; length < std::ssize(starts); ++length) {
    const Tensor grams = reshape(slice(pool, 0, starts[length - 1], starts[length]), {-1, length});
    const bool counted = length >= shortest && length <= longest;
    parts.push_back(counted ? occurrences(rows, grams, most_skipped) : zeros({rows.dim(0), grams.dim(0)}, DType::i64));
  }
  Tensor scores = cast(concat(parts, 1), DType::f32);
  const std::string_view mode = call.choice("mode", {"TF", "IDF", "TFIDF"});
  const auto weights = call.find<std::vector<float>>("weights").value_or(std::vector<float>{});
  if (mode == "IDF") scores = minimum(scores, 1);
  if (mode != "TF" && !weights.empty()) scores = scores * with_shape(list_tensor(weights), {scores.dim(1)}, "weights");

  const auto ids = call.require<Integers>("ngram_indexes");
  if (ids.empty()) fail("it has no ngram_indexes");
  const Tensor y = scatter(zeros({rows.dim(0), std::ranges::max(ids) + 1}), along(list_tensor(ids), 1, 2), scores, 1,
                           ScatterMode::add);
  return x.rank() == 1 ? squeeze(y, 0) : y;
}

constexpr Operator ngram_table[] = {{"TfIdfVectorizer", 9, trace_tf_idf}};

}  // namespace

Operators ngram_operators() { return ngram_table; }

}  // namespace rabbet::detail::onnx
