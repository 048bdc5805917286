// The rewrites between a traced graph and its groups, which `optimize` puts in order. Some read constants to decide,
// but none stores a result: what depends on constants alone stays in the graph as an expression.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "core/device.h"
#include "graph/graph.h"
#include "rabbet/options.h"

namespace rabbet::detail {

/// Memory of the caller's that an output must be written to.
struct Destination {
  Strides strides;
  int alignment = vector_bytes;
};

/// For the operands of a convolution or a product.
inline bool will_be_narrow(DType dtype, Precision precision) {
  return is_narrow(dtype) || (dtype == DType::f32 && (precision == Precision::f16 || precision == Precision::bf16));
}

/// Runs them all. `destinations` is empty, or has one entry an output.
Graph optimize(Graph graph, const Target& target, const CompileOptions& options,
               const std::vector<Destination>& destinations);

/// Merges repeated work, and removes what does nothing. Afterwards no operation reads an empty tensor.
Graph simplify(Graph graph);

/// Replaces the spelled-out forms of GELU, SiLU and hard swish by their own operations.
Graph recognize_activations(Graph graph);

/// Restates an exported group norm over axes that are views in any layout. The other norms fuse as they are spelled.
Graph recognize_group_norms(Graph graph);

/// Whether a gather would be a reshape if its indices counted up from 0.
bool is_shaped_like_a_reshape(const Graph& graph, const Node& gather);
/// Keeps masks as small as they are before they are broadcast.
Graph shrink_masks(Graph graph);

/// Replaces attention that will be narrow by one operation. Other attention stays two products and a softmax.
Graph recognize_attention(Graph graph, const CompileOptions& options);

/// Computes only those rows of a product, and of the work after it, that a slice keeps.
Graph hoist_slices(Graph graph);

/// Folds constant scales into the weights before them and constant shifts into one bias, which absorbs batch norm.
Graph fold_scales(const Graph& graph, Precision precision);

/// Turns the products of one value with several constant matrices, such as Q, K and V, into slices of one product.
Graph merge_matmuls(Graph graph, const std::vector<std::string>& kept);

/// Pads the input channels of narrow convolutions with zeros, to a count that tensor cores can load.
Graph pad_channels(Graph graph, Precision precision);

/// Stores f32 weights, and the activations that come from them, as `narrow`, except under the labels in `kept`.
Graph lower_precision(const Graph& graph, DType narrow, const std::vector<std::string>& kept);

/// A convolution that cuts an image of a few channels into large patches, as a vision transformer's first does.
bool is_patch_embedding(const Graph& graph, const Node& node);
/// Turns each narrow one into a copy and a matmul.
Graph unfold_patches(Graph graph);

/// Gives each scatter the sorted order of its indices.
Graph sort_scatters(Graph graph);

/// Moves reshapes and permutations below elementwise work, so that it can fuse with what they stood between.
Graph sink_views(Graph graph);

/// Whether Rabbet's own tensor-core kernels run this convolution. Unlike the libraries, they take some of the channels
/// of a wider image where they lie.
bool takes_channel_slices(const Node& conv, const Target& target);
/// The distance between an image's pixels, if it is channels last or some of the channels of such an image.
std::optional<int64_t> pixel_stride(const Node& image);

/// Gives every value strides, and adds a copy wherever a reader needs others. Each output ends up as the whole of a
/// computed value of its own.
Graph assign_layouts(const Graph& graph, const Target& target, Precision precision,
                     const std::vector<Destination>& destinations);

/// Where an operand of a concat lies within the result.
struct Join {
  NodeId whole = no_node;
  int64_t byte_offset = 0;
};
using Joins = std::map<NodeId, Join>;

/// Gives the operands of a concat its strides, where their kernels can then write straight into it. Such a concat has
/// no work left. It runs after all the others.
Joins join_in_place(Graph& graph, const Target& target);

}  // namespace rabbet::detail
