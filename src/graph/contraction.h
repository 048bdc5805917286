// Convolutions and matrix products in the forms that libraries take.
#pragma once

#include <optional>
#include <vector>

#include "graph/group.h"

namespace rabbet::detail {

/// One link of an epilogue that is a chain.
struct EpilogueLink {
  const Node* node;
  size_t chain_operand;  ///< The operand that carries the running value. The others are inputs or literals.
};

/// The elementwise nodes after a group's conv or matmul, without copies, if they form one chain to its only output.
std::optional<std::vector<EpilogueLink>> epilogue_chain(const Group& group);

/// activation(product + bias + residual), with any of the three missing: the epilogue that libraries are fastest at.
struct LinearEpilogue {
  NodeId bias = no_node;             ///< A dense vector along the channels of a conv, or the columns of a matmul.
  NodeId residual = no_node;         ///< With the output's shape and strides.
  const Node* activation = nullptr;  ///< Its other operands, if it has any, are literals.

  bool is_empty() const { return bias == no_node && residual == no_node && activation == nullptr; }
};

std::optional<LinearEpilogue> linear_epilogue(const Group& group, const std::vector<Fn>& activations = {Fn::relu});

/// How many products each result of a matmul, or of a convolution that is not transposed, adds up.
int64_t summed_terms(const Node& product, const Node& weights);

/// Whether a group is the kind of widening product that libraries have.
bool is_bare_library_product(const Group& group);
constexpr std::string_view bare_products_only = "in 8 bits it takes two operands of i8 or of FP8, and no epilogue";

/// One operand of a batch of matrix products. Strides are in elements.
struct MatrixLayout {
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int64_t batch_stride = 0;

  bool row_major() const { return column_stride == 1; }
  int64_t leading_dimension() const { return row_major() ? row_stride : column_stride; }
};

/// c[batch, m, n] = a[batch, m, k] * b[batch, k, n], with each matrix row-major or column-major.
struct Gemm {
  int64_t batch = 1;
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  MatrixLayout a;
  MatrixLayout b;
  MatrixLayout c;
};

/// The distance between an image's pixels, if it is channels last or some of the channels of such an image.
std::optional<int64_t> pixel_stride(const Node& image);

/// Whether a matmul's operand can be read as it lies: each matrix the BLAS way, and the batch with one stride.
bool is_gemm_operand(const Node& operand, const Shape& result_shape);

/// A group's matmul, or its pointwise convolution of a channels-last image, as such a product. The batch is folded into
/// the rows where it can be.
std::optional<Gemm> as_gemm(const Group& group);
/// The same for a matmul's operands and the value that is stored.
std::optional<Gemm> as_gemm(const Node& a, const Node& b, const Node& c);

}  // namespace rabbet::detail
