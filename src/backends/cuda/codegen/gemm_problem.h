// A group, as GEMMs whose operands move in aligned vectors: by TMA, or by cp.async.
#pragma once

#include <optional>
#include <vector>

#include "backends/cuda/codegen/device/gemm_params.h"
#include "backends/cuda/codegen/epilogue.h"
#include "core/device.h"

namespace rabbet::detail::cuda {

/// The maps give the operands' sizes and strides, with or without TMA. They still lack their boxes' height.
struct GemmInputs {
  NodeId a;
  NodeId b;
  TensorMapSpec a_map;
  TensorMapSpec b_map;
  int64_t channels = 0;   ///< That a tile reads for each tap.
  Shape filter{1, 1, 1};  ///< These four are [z, y, x].
  Shape stride{1, 1, 1};
  Shape dilation{1, 1, 1};
  Shape padding{0, 0, 0};
  Groups groups = Groups::none;
  int64_t group_filters = 0;
  bool b_mn_major = false;
  Strides b_strides = {};  ///< Over the batch, the columns, the taps and the channels.

  bool has_depth() const { return a_map.sizes.size() == 5; }
  FilterAxis axis(size_t i) const;
  /// The K of 128 bytes.
  int64_t k_tile() const { return box_row_bytes / a_map.element_bytes(); }
  int64_t tap_k_tiles() const { return ceil_div(channels, k_tile()); }
  int64_t k_tiles() const { return element_count(filter) * tap_k_tiles(); }
};

/// epilogue(the sum of A * B over the inputs).
struct GemmProblem {
  Epilogue epilogue;
  std::vector<GemmInputs> inputs;
  std::optional<Epilogue> prologue;  ///< In a merged group. A is then its source.
  int64_t batch = 1;
  int64_t m = 1;
  Shape image{1, 1, 1};  ///< Of a convolution's result.
  bool stored = true;

  int64_t n() const { return epilogue.columns(); }
  int64_t k_tiles() const;
};

/// A group's GEMM and, in a merged group, those that pass their results on in registers. Those are not in true f32.
struct GemmChain {
  DType dtype;  ///< Of A.
  GemmProblem gemm;
  std::optional<GemmProblem> gemm1;  ///< A back-to-back GEMM of its result with constant weights.
  std::optional<GemmProblem> head;   ///< Ahead of those two.
  bool splits_f32 = false;           ///< True f32, and not TF32: see device/split_f32.cuh.
  bool has_constant_weights = false;
  int64_t epilogue_instructions = 0;  ///< For each element of the first result, roughly.

  bool has_codes() const { return size_of(dtype) == 1; }
  /// The operands' type, as a kernel spells it.
  std::string element(const Graph& graph) const;
  /// The one whose A is in memory.
  const GemmProblem& first() const { return head ? *head : gemm; }
};

/// The spatial sizes of a convolution with fewer than three of them, after those that it lacks.
Shape as_3d(std::span<const int64_t> values, int64_t missing);

/// Whether tensor cores multiply the types of a conv's or a matmul's operands.
bool suits_tensor_cores(const Graph& graph, const Node& product);
constexpr std::string_view tensor_core_types = "it multiplies only f32, f16, bf16 and quantised codes";
/// Whether a filter's taps each fill at most a quarter of a K tile, which TMA would pad.
inline bool has_thin_taps(const GemmChain& chain) {
  const GemmInputs& inputs = chain.first().inputs[0];
  return element_count(inputs.filter) > 1 && 4 * inputs.channels <= inputs.k_tile();
}
/// Whether the libraries' kernels are likely to be better in f32, so that Rabbet's own are only a last resort.
bool leaves_f32_to_libraries(const GemmChain& chain, const Target& target);

// These throw an Error that says why if the kernels cannot do it.
/// `result` is the last GEMM's.
GemmChain gemm_chain_of(const Group& group, NodeId result);
/// A convolution as an implicit GEMM, apart from its weights' map.
GemmInputs implicit_gemm_of(const Graph& graph, const Node& node);

/// For Provider::takes_strided: whether that takes a convolution of 8 or 16 bits, whatever its weights turn out to be.
bool is_implicit_gemm(const Graph& graph, const Node& node);

}  // namespace rabbet::detail::cuda
