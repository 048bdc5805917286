// With zero points za and zb, the sum of (a - za)(b - zb) is that of a b, less za times that of b - zb, less zb times
// that of a. All are exact in i32, so only the first needs tensor cores.
#include <algorithm>
#include <array>
#include <utility>

#include "graph/contraction.h"
#include "passes/codes.h"
#include "passes/magnitude.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// f32 holds any sum of so many products of centred codes.
constexpr int64_t most_exact_terms = (1 << 24) / (255 * 255);

class Widener {
 public:
  Widener(Graph& out, const Node& product, const Target& target, Precision precision)
      : out_(out),
        product_(product),
        target_(target),
        conv_(std::get_if<Conv>(&product.op)),
        has_exact_f32_(!target.is_gpu() && !will_be_16bit(DType::f32, precision)) {}

  /// The replacement, or no_node. Only constants are read to find their zero points.
  NodeId widened(Codes a, Codes b, bool has_constant_weights) {
    const size_t rank = out_[b.codes].shape.size();
    const Axes summed = conv_ != nullptr ? axes_from(1, rank) : Axes{static_cast<int64_t>(rank) - 2};
    const Axes summed_in_a = conv_ != nullptr ? axes_from(0, rank) : Axes{std::ssize(out_[a.codes].shape) - 1};
    if (has_constant_weights) settle_zero(b);
    if (sums_in_floats(a, b)) {
      const NodeId weights = decoded(out_, b, DType::f32, product_.label);
      const NodeId image = decoded(out_, a, DType::f32, product_.label);
      return out_.add_cast(out_.add(product_.op, {image, weights}, product_.label), DType::i32, product_.label);
    }
    if (varies(a, summed_in_a) || varies(b, summed) || (a.scale == no_node) != (b.scale == no_node) || !suits(a, b))
      return no_node;
    const NodeId sums = is_thin(b) ? thin_sums(a, b) : corrected_sums(a, b, summed);
    if (a.scale == no_node) return out_.add_cast(sums, DType::i32, product_.label);
    const NodeId scale = apply(Fn::multiply, DType::f32, {a.scale, by_column(b.scale)});
    return decoded(out_, {sums, out_.add_literal({}, DType::f32), scale}, product_.dtype, product_.label);
  }

 private:
  static Axes axes_from(int64_t first, size_t rank) {
    const Axes all = row_major_order(rank);
    return {all.begin() + first, all.end()};
  }

  NodeId apply(Fn fn, DType type, std::vector<NodeId> operands) {
    return out_.add(Elementwise{fn, type}, std::move(operands), product_.label);
  }
  bool is_zero(NodeId id) const { return out_.literal_value(id) == 0.0; }

  bool varies(const Codes& codes, const Axes& axes) const {
    return std::ranges::any_of(std::array{codes.zero, codes.scale}, [&](NodeId id) {
      return id != no_node && !out_[id].shape.empty() &&
             std::ranges::any_of(axes, [&](int64_t axis) { return out_[id].shape[axis] > 1; });
    });
  }

  /// Files spell out a zero point for each column, and symmetric u8 weights have 128.
  void settle_zero(Codes& weights) {
    const std::optional<double> zero = uniform_value(out_, weights.zero);
    const bool flips = zero == 128.0 && out_[weights.codes].dtype == DType::u8;
    if (flips) weights.codes = out_.add_cast(decoded(out_, {weights.codes, weights.zero}, DType::i32, {}), DType::i8);
    if (zero) weights.zero = out_.add_literal({.real = flips ? 0 : *zero}, DType::f32);
  }

  /// The CPU has no grouped convolution of integers, and its f32 one is exact for so few terms.
  bool sums_in_floats(const Codes& a, const Codes& b) const {
    return has_exact_f32_ && a.scale == no_node && b.scale == no_node && conv_ != nullptr && conv_->groups > 1 &&
           !conv_->transposed && terms(b) <= most_exact_terms;
  }

  /// Where this says no to floats, the kernels for floats are faster.
  bool suits(const Codes& a, const Codes& b) const {
    const bool is_integral = a.scale == no_node;
    const DType left = out_[a.codes].dtype;
    const DType right = out_[b.codes].dtype;
    if (is_floating(left) || is_floating(right)) {
      if (left != DType::f8e4m3 || right != left || !target_.has_fp8() || !is_zero(a.zero) || !is_zero(b.zero))
        return false;
    } else if (!is_integral && terms(b) > INT32_MAX / (255 * 255)) {
      return false;
    }
    if (target_.is_gpu() && !target_.has_mma_sync && !is_integral) return false;
    if (conv_ == nullptr) return true;
    if (conv_->transposed || (conv_->groups > 1 && !(is_integral && target_.is_gpu()))) return false;
    return is_integral || is_thin(b) || !target_.is_gpu() || out_[b.codes].shape[1] >= 8;
  }

  int64_t terms(const Codes& b) const { return summed_terms(product_, out_[b.codes]); }

  /// A parameter of the weights, to broadcast against the result.
  NodeId by_column(NodeId parameter) {
    Shape shape = out_[parameter].shape;
    if (conv_ == nullptr || shape.empty()) return parameter;
    shape.pop_back();
    return out_.add_reshape(parameter, shape);
  }

  NodeId multiplied(NodeId a, NodeId b, Op op) {
    (conv_ != nullptr ? std::get<Conv>(op).widens : std::get<MatMul>(op).widens) = true;
    return out_.add(std::move(op), {a, b}, product_.label);
  }

  /// An image's first convolution, which has too few channels for 8-bit vectors.
  bool is_thin(const Codes& b) const {
    const Shape& filter = out_[b.codes].shape;
    return conv_ != nullptr && target_.has_mma_sync && conv_->groups == 1 && filter.size() == 4 && filter[1] <= 4 &&
           filter[0] % 8 == 0 && terms(b) <= most_exact_terms && filter[2] * filter[3] <= 121;
  }

  /// f16 holds every centred code.
  NodeId thin_sums(const Codes& a, const Codes& b) {
    const auto centred = [&](const Codes& codes) {
      return padded_to(out_, apply(Fn::subtract, DType::f16, {codes.codes, codes.zero}), 1, 4, product_.label);
    };
    const NodeId weights = centred(b);
    return multiplied(centred(a), weights, product_.op);
  }

  /// Moves a convolution's padding into its image, filled with the zero point.
  NodeId with_padding(const Codes& a, Window& window) {
    const Shape none(window.before.size());
    if (window.before == none && window.after == none) return a.codes;
    Pad pad{std::exchange(window.before, none), std::exchange(window.after, none)};
    for (Shape* counts : {&pad.before, &pad.after}) counts->insert(counts->begin(), 2, 0);
    const DType dtype = out_[a.codes].dtype;
    const std::optional<double> zero = out_.literal_value(a.zero);
    const NodeId padded =
        out_.add(pad, {a.codes, out_.add_literal(to_value(zero.value_or(0), dtype), dtype)}, product_.label);
    if (zero) return padded;
    Shape plane = out_[a.codes].shape;
    plane[0] = plane[1] = 1;
    const NodeId inside = out_.add(Broadcast{plane}, {out_.add_literal({.whole = 1}, DType::boolean)});
    return apply(Fn::where, dtype, {out_.add(pad, {inside, out_.add_literal({}, DType::boolean)}), padded, a.zero});
  }

  /// Tensor cores load 16 codes at a time. Zeros in both operands add nothing.
  NodeId in_vectors(NodeId codes, int64_t axis) {
    if (!target_.has_mma_sync || (conv_ != nullptr && conv_->groups > 1)) return codes;
    return padded_to(out_, codes, axis, round_up(out_[codes].shape[axis], vector_bytes), product_.label);
  }

  NodeId corrected_sums(Codes a, const Codes& b, const Axes& summed) {
    Op op = product_.op;
    if (conv_ != nullptr && !is_zero(a.zero)) a.codes = with_padding(a, std::get<Conv>(op).window);
    const auto sum = [&](NodeId codes, const Axes& axes) {
      return out_.add(Reduce{Reduction::sum, axes, DType::i32}, {codes}, product_.label);
    };
    const int64_t last = std::ssize(out_[a.codes].shape) - 1;
    const NodeId left = in_vectors(a.codes, conv_ != nullptr ? 1 : last);
    const NodeId right = in_vectors(b.codes, summed[0]);

    // What the corrections read comes first, so that it parts no epilogue from its product.
    std::vector<std::pair<NodeId, NodeId>> corrections;
    const auto correct = [&](NodeId zero, NodeId sums) {
      corrections.emplace_back(apply(Fn::negative, DType::i32, {zero}), sums);
    };
    if (!is_zero(a.zero)) correct(a.zero, by_column(sum(apply(Fn::subtract, DType::i32, {b.codes, b.zero}), summed)));
    if (!is_zero(b.zero) && conv_ == nullptr) correct(b.zero, sum(a.codes, {last}));
    if (!is_zero(b.zero) && conv_ != nullptr) {
      Shape filter = out_[right].shape;
      if (conv_->groups == 1) filter[0] = 1;
      const NodeId ones = out_.add(Broadcast{filter}, {out_.add_literal({.whole = 1}, DType::i8)});
      correct(by_column(b.zero), multiplied(left, ones, op));
    }
    NodeId sums = multiplied(left, right, op);
    for (const auto& [factor, terms] : corrections) sums = apply(Fn::fma, DType::i32, {factor, terms, sums});
    return sums;
  }

  Graph& out_;
  const Node& product_;
  const Target& target_;
  const Conv* conv_;
  bool has_exact_f32_;
};

}  // namespace

Graph widen_products(Graph graph, const Target& target, Precision precision) {
  const std::vector<bool> constant = graph.constant_nodes();
  return rewrite(graph, [&](Graph& out, Node& node, NodeId old) {
    const bool may_widen = (node.is<Conv>() || node.is<MatMul>()) && !constant[old];
    const std::optional<Codes> a = may_widen ? codes_behind(out, node.operands[0]) : std::nullopt;
    const std::optional<Codes> b = a ? codes_behind(out, node.operands[1]) : std::nullopt;
    const NodeId result =
        a && b ? Widener(out, node, target, precision).widened(*a, *b, constant[graph[old].operands[1]]) : no_node;
    return result != no_node ? result : out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
