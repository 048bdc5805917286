
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {

bool is_patch_embedding(const Graph& graph, const Node& node) {
  const auto* conv = std::get_if<Conv>(&node.op);
  if (conv == nullptr || conv->groups > 1 || conv->transposed) return false;
  const Shape& x = graph.operand(node, 0).shape;
  const Shape& w = graph.operand(node, 1).shape;
  for (size_t i = 0; i + 2 < w.size(); ++i) {
    const Window& window = conv->window;
    if (window.stride[i] != w[i + 2] || window.dilation[i] != 1 || window.before[i] + window.after[i] != 0 ||
        x[i + 2] % w[i + 2] != 0) {
      return false;
    }
  }
  // With more channels, or fewer taps, a convolution reads the image as it lies.
  return x[1] % 8 != 0 && element_count(std::span(w).subspan(2)) >= 64;
}

namespace {

/// [batch, patches..., channels, taps...], flattened from the channels on.
NodeId patches_of(Graph& out, NodeId image, const Node& conv, const Shape& filter) {
  // The cast goes last, where it joins the copy.
  const NodeId source = out[image].is(Fn::cast) ? out[image].operands[0] : image;
  Shape cut{conv.shape[0], filter[1]};
  Shape rows{conv.shape[0]};
  Axes outer{0};
  Axes inner{1};
  for (size_t axis = 2; axis < filter.size(); ++axis) {
    outer.push_back(std::ssize(cut));
    inner.push_back(std::ssize(cut) + 1);
    cut.insert(cut.end(), {conv.shape[axis], filter[axis]});
    rows.push_back(conv.shape[axis]);
  }
  outer.insert(outer.end(), inner.begin(), inner.end());
  rows.push_back(element_count(filter) / filter[0]);
  const NodeId patches = out.add(Permute{outer}, {out.add_reshape(source, cut)});
  const NodeId stored = out.add_cast(patches, conv.dtype, conv.label);
  return out.add_reshape(out.add_copy(stored, row_major_strides(out[stored].shape), conv.label), rows);
}

}  // namespace

Graph im2col_patches(Graph graph, const Target& target) {
  return rewrite(std::move(graph), [&](Graph& out, Node& node, NodeId /*old*/) {
    const bool has_tensor_cores = is_16bit_float(node.dtype) || (node.dtype == DType::f32 && target.has_mma_sync);
    if (!has_tensor_cores || widens(node.op) || !is_patch_embedding(out, node)) return out.append(std::move(node));
    const Shape filter = out.operand(node, 1).shape;
    const NodeId patches = with_whole_vectors(out, patches_of(out, node.operands[0], node, filter), node.label);
    const NodeId flat = out.add_reshape(node.operands[1], {filter[0], element_count(filter) / filter[0]});
    const NodeId weights = out.add(Permute{{1, 0}}, {with_whole_vectors(out, flat, node.label)});
    const NodeId product = out.add(MatMul{}, {patches, weights}, node.label);
    return out.add(Permute{inverse_order(channels_last_order(filter.size()))}, {product});
  });
}

}  // namespace rabbet::detail
