// The rewrites between a traced graph and its groups, which `optimize` puts in order. Some read constants to decide,
// but none stores a result: what depends on constants alone stays in the graph as an expression.
#pragma once

#include <functional>
#include <map>
#include <set>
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

// For the operands of a convolution or a product.
inline DType stored_type(DType dtype, Precision precision) {
  if (dtype != DType::f32) return dtype;
  return precision == Precision::f16 ? DType::f16 : precision == Precision::bf16 ? DType::bf16 : dtype;
}
inline bool will_be_16bit(DType dtype, Precision precision) { return is_16bit_float(stored_type(dtype, precision)); }

using Decomposer = Graph (*)(const Op& composite, std::span<const TensorSpec> operands);

/// What the passes ask of the layers above them. See Provider for the two questions.
struct PassHooks {
  Decomposer decompose = nullptr;
  std::function<bool(const Op&, std::span<const TensorSpec>)> keeps;
  std::function<bool(const Graph&, const Node&)> takes_strided;
};

/// Runs them all. `destinations` is empty, or has an entry for each output that updates no input.
Graph optimize(Graph graph, const Target& target, const CompileOptions& options, const PassHooks& hooks,
               const std::vector<Destination>& destinations);

/// Merges repeated work, and removes what does nothing. Afterwards no operation reads an empty tensor.
Graph simplify(Graph graph);

/// Replaces the spelled-out forms of GELU, SiLU, hard swish and atan2 by their own operations.
Graph recognize_activations(Graph graph);

/// Restates an exported group norm over axes that are views in any layout. The other norms fuse as they are spelled.
Graph recognize_group_norms(Graph graph);

/// Whether a gather would be a reshape if its indices counted up from 0.
bool is_shaped_like_a_reshape(const Graph& graph, const Node& gather);
/// Keeps masks as small as they are before they are broadcast.
Graph shrink_masks(Graph graph);

/// Replaces attention by one node where a provider keeps that. Other attention stays two GEMMs and a softmax.
Graph recognize_attention(Graph graph, const CompileOptions& options, const PassHooks& hooks);

/// Tells long attention which keys its mask leaves alone, and which it hides.
Graph add_mask_spans(Graph graph);

/// Whether a node, whose operands are in `graph`, stays one node. A primitive does.
bool is_kept(const Graph& graph, const Node& node, const PassHooks& hooks, const CompileOptions& options);
/// Adds a composite's decomposition in its place. The composites within that are inlined too, unless they are kept.
NodeId inline_composite(Graph& out, const Node& composite, const PassHooks& hooks, const CompileOptions& options);
/// Inlines those that are not kept, so that a norm can fuse with the addition and the gather before it.
/// `spare_attention` leaves attention and softmax for `recognize_attention`, which needs the ranges of all the rest.
Graph inline_composites(Graph graph, const PassHooks& hooks, const CompileOptions& options,
                        bool spare_attention = false);

/// Computes only those rows of a product, and of the work after it, that a slice keeps.
Graph hoist_slices(Graph graph);

/// Folds constant scales into the weights before them and constant shifts into one bias, which absorbs batch norm.
Graph fold_scales(const Graph& graph, Precision precision);

/// Turns the products of one value with several constant matrices, such as Q, K and V, into slices of one product.
Graph merge_matmuls(Graph graph, const std::vector<std::string>& kept);

/// Pads the input channels of 16-bit convolutions, and of large ones in an f32 network, with zeros, to a count that
/// tensor cores can load.
Graph pad_channels(const Graph& graph, Precision precision, const Target& target);

/// Pads the inner axis of 16-bit products with constant matrices likewise.
Graph pad_products(Graph graph);

/// Stores f32 weights, and the activations that come from them, as `storage`, except under the labels in `kept`.
Graph lower_precision(const Graph& graph, DType storage, const std::vector<std::string>& kept, const PassHooks& hooks);

/// A convolution that cuts an image of a few channels into large patches, as a vision transformer's first does.
bool is_patch_embedding(const Graph& graph, const Node& node);
/// Turns each that tensor cores can take into a copy and a matmul.
Graph im2col_patches(Graph graph, const Target& target);

/// A convolution of a few channels, in one dimension or in three.
bool has_taps_to_fold(const Graph& graph, const Node& node);
/// Turns the taps of each 16-bit one along two axes into channels.
Graph fold_taps(Graph graph);
/// For the weight gradient of a first layer, once its channels are padded and 16-bit.
Graph fold_thin_gradients(Graph graph);

/// Turns nearest upsampling, and the 16-bit convolution that reads it, into a transposed convolution.
Graph fold_upsampling(Graph graph, const CompileOptions& options);

/// Turns 16-bit transposed convolutions into plain ones.
Graph split_phases(Graph graph);

/// Gives each scatter the sorted order of its indices.
Graph sort_scatters(Graph graph);

/// Moves reshapes and permutations below elementwise work, so that it can fuse with what they stood between.
/// With `turns_products`, a transposition also moves below a 16-bit product with constant weights, to meet another.
Graph sink_views(const Graph& graph, bool turns_products = false);

/// Takes the variance of a batch in bf16 from the same pass as its mean.
Graph join_moments(Graph graph);

/// Moves the sum that gives a loss behind the backward pass, so that the loss and its gradient can share a kernel.
Graph sink_losses(const Graph& graph);

/// Repeats elementwise work in each kernel that reads it, where that moves fewer bytes than storing it does. So a
/// backward pass keeps few activations. It runs after `assign_layouts`.
Graph recompute(Graph graph, const Target& target);

/// Keeps tensors 8-bit across views, max pools, gathers and concats, and gives them the sign whose zero point is 0.
Graph carry_codes(Graph graph);

/// Multiplies 8-bit codes as they are, and leaves their zero points and scales to the epilogue.
Graph widen_products(Graph graph, const Target& target, Precision precision);

/// Folds the division of each quantisation into the constants before it, and keeps in floats the codes that would only
/// be dequantised again.
Graph fold_requantization(Graph graph, const Target& target);

/// Keeps the dequantised weights of float products packed: as a PackedMatMul where a provider keeps that, or else
/// behind an Unpack where one keeps that.
Graph keep_packed(Graph graph, const PassHooks& hooks);

/// Gives every value strides, and adds a copy wherever a reader needs others. Each output ends up as the whole of a
/// computed value of its own. An input's new value ends in one more copy, which a plan may leave out.
Graph assign_layouts(const Graph& graph, const Target& target, Precision precision, const PassHooks& hooks,
                     const std::vector<Destination>& destinations);

/// Where a value lies within a concat's result.
struct ConcatSlice {
  NodeId whole = no_node;
  int64_t byte_offset = 0;
};

struct ConcatSlices {
  std::map<NodeId, ConcatSlice> places;
  std::set<NodeId> eliminated;  ///< The concats that have no work left. None of their operands is such a concat.

  /// The value whose memory this one is, or is a part of.
  NodeId owner_of(NodeId id) const { return places.contains(id) ? places.at(id).whole : id; }
};

/// Gives the operands of a concat its strides, where their kernels can then write straight into it and their other
/// readers can find them there. A concat of some of the same values becomes a part of it. It runs after all the others.
ConcatSlices eliminate_concats(Graph& graph, const PassHooks& hooks);

}  // namespace rabbet::detail
