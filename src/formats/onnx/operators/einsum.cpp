// Einsum, as matrix products from left to right.
#include <algorithm>
#include <cctype>
#include <map>
#include <string>

#include "formats/onnx/operators/common.h"

namespace rabbet::detail::onnx {
namespace {

/// One character an axis. The axes of an ellipsis take the codes 1, 2, ... from the right, which are no letters.
using Labels = std::string;
using LabelSizes = std::map<char, std::int64_t>;

struct Term {
  Tensor tensor;
  Labels labels;
};

bool has(const Labels& labels, char label) { return labels.find(label) != Labels::npos; }
bool is_letter(char label) { return std::isalpha(static_cast<unsigned char>(label)) != 0; }

/// Those of `labels` that are, or are not, among `others`.
Labels among(Labels labels, const Labels& others, bool wanted = true) {
  std::erase_if(labels, [&](char label) { return has(others, label) != wanted; });
  return labels;
}

Labels ellipsis_labels(std::int64_t count) {
  Labels labels;
  for (; count > 0; --count) labels += static_cast<char>(count);
  return labels;
}

Labels read_labels(std::string term, std::int64_t ellipsis_axes) {
  const std::size_t dots = term.find("...");
  if (dots != std::string::npos) term.erase(dots, 3);
  if (!std::ranges::all_of(term, is_letter)) fail("its equation may hold only letters and one ellipsis in a term");
  if (dots != std::string::npos) term.insert(dots, ellipsis_labels(ellipsis_axes));
  return term;
}

Shape shape_of(const Labels& labels, const LabelSizes& sizes) {
  Shape shape;
  for (const char label : labels) shape.push_back(sizes.at(label));
  return shape;
}

Tensor arranged(const Term& term, const Labels& order) {
  Axes axes;
  for (const char label : order) axes.push_back(static_cast<std::int64_t>(term.labels.find(label)));
  return permute(term.tensor, axes);
}

/// Takes the diagonal where a label repeats, and sums over those that are not `needed`.
Term reduced(Term term, const Labels& needed) {
  for (std::int64_t axis = std::ssize(term.labels); axis-- > 0;) {
    const Tensor& x = term.tensor;
    const auto first = static_cast<std::int64_t>(term.labels.find(term.labels[axis]));
    if (first == axis && has(needed, term.labels[axis])) continue;
    term.tensor =
        first < axis ? squeeze(gather(x, positions(x.dim(first), first, x.rank()), axis), axis) : sum(x, {axis});
    term.labels.erase(axis, 1);
  }
  return term;
}

Term contracted(const Term& left, const Term& right, const Labels& needed, const LabelSizes& sizes) {
  const Term a = reduced(left, needed + right.labels);
  const Term b = reduced(right, needed + left.labels);
  const Labels batch = among(among(a.labels, b.labels), needed);
  const Labels inner = among(among(a.labels, b.labels), needed, false);
  const Labels rows = among(a.labels, b.labels, false);
  const Labels columns = among(b.labels, a.labels, false);
  const auto matrices = [&](const Term& term, const Labels& down, const Labels& across) {
    const Shape matrix{product(shape_of(down, sizes)), product(shape_of(across, sizes))};
    return reshape(arranged(term, batch + down + across), joined(shape_of(batch, sizes), matrix));
  };
  const Tensor x = matrices(a, rows, inner);
  const Tensor y = matrices(b, inner, columns);
  const Labels labels = batch + rows + columns;
  return {reshape(inner.empty() ? x * y : matmul(x, y), shape_of(labels, sizes)), labels};
}

std::vector<Term> read_terms(const std::string& list, const std::vector<Tensor>& inputs) {
  if (std::ranges::count(list, ',') + 1 != std::ssize(inputs)) fail("'{}' does not have {} terms", list, inputs.size());
  std::vector<Term> terms;
  std::size_t start = 0;
  for (const Tensor& input : inputs) {
    const std::string term = list.substr(start, list.find(',', start) - start);
    start += term.size() + 1;
    const Labels labels = read_labels(term, input.rank() + 3 - std::ssize(term));
    if (std::ssize(labels) != input.rank()) fail("the term '{}' does not fit {}", term, to_string(input.shape()));
    terms.push_back({input, labels});
  }
  return terms;
}

Outputs trace_einsum(Call& call) {
  std::string equation(call.require<std::string_view>("equation"));
  std::erase(equation, ' ');
  const std::size_t arrow = equation.find("->");
  std::vector<Term> terms = read_terms(equation.substr(0, arrow), call.inputs());
  LabelSizes sizes;
  Labels all;
  for (const Term& term : terms) {
    all += term.labels;
    for (std::int64_t axis = 0; axis < term.tensor.rank(); ++axis) {
      std::int64_t& size = sizes.try_emplace(term.labels[axis], 1).first->second;
      if (size == 1) size = term.tensor.dim(axis);
    }
  }
  for (Term& term : terms) term.tensor = broadcast_to(term.tensor, shape_of(term.labels, sizes));

  // Without an arrow, the result has the ellipsis and then, in order, the letters that come once.
  std::string implied = "...";
  std::int64_t ellipsis_axes = 0;
  for (const auto& [label, size] : sizes) {
    if (!is_letter(label)) ++ellipsis_axes;
    if (is_letter(label) && std::ranges::count(all, label) == 1) implied += label;
  }
  const Labels output = read_labels(arrow == std::string::npos ? implied : equation.substr(arrow + 2), ellipsis_axes);
  for (const char label : output) {
    if (!has(all, label) || std::ranges::count(output, label) > 1) fail("'{}' has an impossible result", equation);
  }

  Term result = terms.front();
  for (std::size_t next = 1; next < terms.size(); ++next) {
    Labels needed = output;
    for (std::size_t later = next + 1; later < terms.size(); ++later) needed += terms[later].labels;
    result = contracted(result, terms[next], needed, sizes);
    expect_within_limit(call, result.tensor.shape(), result.tensor.dtype(), "product");
  }
  return cast(arranged(reduced(result, output), output), call.input(0).dtype());
}

constexpr Operator einsum_table[] = {{"Einsum", 12, trace_einsum}};

}  // namespace

Operators einsum_operators() { return einsum_table; }

}  // namespace rabbet::detail::onnx
