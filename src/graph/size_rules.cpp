// The shape rules again, for sizes that vary. The example has passed those of shape_rules.cpp.
#include <algorithm>

#include "graph/sized_graph.h"

namespace rabbet::detail {
namespace {

/// Adds a guard that the example is known to pass.
void expect(bool /*holds*/) {}

void pin(std::span<const Size> sizes) {
  for (const Size& size : sizes) size.pinned("has no rule for a length that changes there");
}

Size joint(const Size& a, const Size& b) {
  if (b.is(1)) return a;
  if (a.is(1)) return b;
  if (a.example() == b.example()) return expect(a == b), a;
  const bool is_first = a.example() != 1;
  expect((is_first ? b : a) == 1);
  return is_first ? a : b;
}

Sizes joint(std::span<const Size> a, std::span<const Size> b) {
  if (a.size() < b.size()) std::swap(a, b);
  Sizes sizes(a.begin(), a.end());
  for (size_t i = 1; i <= b.size(); ++i)
    sizes.end()[-static_cast<int64_t>(i)] = joint(a[a.size() - i], b[b.size() - i]);
  return sizes;
}

std::span<const Size> leading(const Sizes& sizes) { return std::span(sizes).first(sizes.size() - 2); }

Sizes product_sizes(const Sizes& a, const Sizes& b) {
  expect(a.back() == b.end()[-2]);
  Sizes sizes = joint(leading(a), leading(b));
  sizes.insert(sizes.end(), {a.end()[-2], b.back()});
  return sizes;
}

class Rules {
 public:
  Rules(const Node& node, const std::vector<Sizes>& shapes, const Sizes* given)
      : node_(node), shapes_(shapes), own_(given != nullptr ? *given : as_sizes(node.shape)) {}

  /// Sources, and whatever has no rule.
  template <class Other>
  Sizes operator()(const Other& /*op*/) const {
    for (const NodeId operand : node_.operands) pin(shapes_[operand]);
    return own_;
  }

  Sizes operator()(const Elementwise& /*op*/) const {
    Sizes sizes;
    for (const NodeId operand : node_.operands) sizes = joint(sizes, shapes_[operand]);
    return sizes;
  }

  Sizes operator()(const Reduce& op) const {
    Sizes sizes = of(0);
    for (const int64_t axis : op.axes) sizes[axis] = 1;
    return sizes;
  }

  Sizes operator()(const Scan& /*op*/) const { return of(0); }
  Sizes operator()(const ArgSort& /*op*/) const { return of(0); }
  Sizes operator()(const Softmax& /*op*/) const { return of(0); }
  Sizes operator()(const Permute& op) const { return permuted(of(0), op.order); }

  Sizes operator()(const Reshape& /*op*/) const { return expect(product_of(of(0)) == product_of(own_)), own_; }
  Sizes operator()(const Broadcast& /*op*/) const { return expect(joint(of(0), own_) == own_), own_; }

  Sizes operator()(const Slice& op) const {
    Sizes sizes = of(0);
    sizes[op.axis] = own_[op.axis];
    return sizes;
  }

  Sizes operator()(const Gather& op) const {
    Sizes lines = of(0);
    lines[op.axis] = 1;
    return joint(lines, of(1));
  }

  Sizes operator()(const Scatter& op) const {
    Sizes places = (*this)(Gather{op.axis});
    expect(joint(places, of(2)) == places);
    places[op.axis] = of(0)[op.axis];
    return expect(places == of(0)), of(0);
  }

  Sizes operator()(const Concat& op) const {
    Sizes sizes = of(0);
    for (const NodeId part : std::span(node_.operands).subspan(1)) {
      for (int64_t axis = 0; axis < std::ssize(sizes); ++axis) {
        if (axis != op.axis) expect(sizes[axis] == shapes_[part][axis]);
      }
      sizes[op.axis] = sizes[op.axis] + shapes_[part][op.axis];
    }
    return sizes;
  }

  Sizes operator()(const Pad& op) const {
    Sizes sizes = of(0);
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      // `pad_to_capacity` reflects only once.
      const int64_t reach = std::max(op.before[axis], op.after[axis]);
      if (op.mode == PadMode::reflect && reach >= sizes[axis]) pin({&sizes[axis], 1});
      sizes[axis] = sizes[axis] + op.before[axis] + op.after[axis];
    }
    return sizes;
  }

  Sizes operator()(const MatMul& /*op*/) const { return product_sizes(of(0), of(1)); }

  Sizes operator()(const Attention& op) const {
    Sizes keys = of(1);
    pin({&keys.back(), 1});
    std::iter_swap(keys.end() - 2, keys.end() - 1);
    const Sizes scores = product_sizes(of(0), keys);
    return product_sizes(op.has_bias(node_.operands.size()) ? joint(scores, of(3)) : scores, of(2));
  }

  Sizes operator()(const Pool& op) const {
    // An average that leaves out the padding would have to know where the image ends.
    const bool is_padded = op.window.after != Shape(op.size.size(), 0);
    if (op.kind != Pooling::max && (op.ceil_mode || (op.kind == Pooling::average && is_padded)))
      pin(std::span(of(0)).subspan(2));
    return slide(op.size, op.window, op.ceil_mode);
  }

  Sizes operator()(const Conv& op) const {
    pin(of(1));
    pin({&of(0)[1], 1});
    const Shape size = examples_of(std::span(of(1)).subspan(2));
    Sizes sizes = op.transposed ? of(0) : slide(size, op.window, false);
    for (size_t i = 0; op.transposed && i < size.size(); ++i)
      sizes[i + 2] = (sizes[i + 2] - sizes[i + 2].example()) * op.window.stride[i] + node_.shape[i + 2];
    sizes[1] = node_.shape[1];
    return sizes;
  }

  /// The lengths spare it the tail.
  Sizes operator()(const Recurrence& /*op*/) const {
    pin(of(1));
    for (const size_t i : {0, 2}) pin(std::span(of(i)).subspan(2));
    expect(of(0)[1] == of(2)[1] && of(0)[1] == of(3)[0]);
    return {of(2)[0].pinned() + of(0)[0], of(0)[1], own_[2], own_[3]};
  }

  Sizes operator()(const Fft& /*op*/) const {
    pin(std::span(of(0)).last(2));
    Sizes sizes = own_;
    std::ranges::copy(leading(of(0)), sizes.begin());
    return sizes;
  }

  /// The public functions decompose one whose statistics run over a length that varies.
  Sizes operator()(const Norm& op) const {
    const bool is_trailing = op.kind == Norm::layer || op.kind == Norm::rms;
    const auto axes = std::span(of(0)).subspan(is_trailing ? op.first_axis_or_groups : op.kind != Norm::batch_training);
    pin(op.kind == Norm::batch ? axes.first(1) : axes);
    for (const NodeId operand : std::span(node_.operands).subspan(1)) {
      if (is_trailing) expect(joint(of(0), shapes_[operand]) == of(0));
      if (!is_trailing) pin(shapes_[operand]);
    }
    return of(0);
  }

  Sizes operator()(const Resize& /*op*/) const {
    pin(std::span(of(0)).subspan(2));
    Sizes sizes = own_;
    std::copy_n(of(0).begin(), 2, sizes.begin());
    return sizes;
  }

 private:
  const Sizes& of(size_t operand) const { return shapes_[node_.operands[operand]]; }

  Sizes slide(const Shape& size, const Window& window, bool ceil_mode) const {
    Sizes sizes = of(0);
    for (size_t i = 0; i < size.size(); ++i) {
      const int64_t stride = window.stride[i];
      const Size reach = sizes[i + 2] + window.before[i];
      const Size last =
          (reach + window.after[i] - (size[i] - 1) * window.dilation[i] - 1 + (ceil_mode ? stride - 1 : 0)) / stride;
      sizes[i + 2] = ceil_mode && last > 0 && last * stride >= reach ? last : last + 1;
    }
    return sizes;
  }

  const Node& node_;
  const std::vector<Sizes>& shapes_;
  Sizes own_;
};

}  // namespace

Sizes result_sizes(const Node& node, const std::vector<Sizes>& shapes, const Sizes* given) {
  const auto varies = [&](NodeId operand) { return any_varies(shapes[operand]); };
  if (given == nullptr && std::ranges::none_of(node.operands, varies)) return as_sizes(node.shape);
  Sizes sizes = std::visit(Rules(node, shapes, given), node.op);
  for (const Size& size : sizes) {
    if (size < 1) size.pinned("gives an empty result at that length");
  }
  return sizes;
}

}  // namespace rabbet::detail
