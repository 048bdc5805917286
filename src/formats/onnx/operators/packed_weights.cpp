// Floats with weights of a few bits, which have a scale and a zero point for each block.
#include "formats/onnx/operators/codes.h"
#include "formats/onnx/packing.h"

namespace rabbet::detail::onnx {
namespace {

std::int64_t bits_attribute(Call& call) {
  const std::int64_t bits = call.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) fail("bits={} is not supported: it must be 2, 4 or 8", bits);
  return bits;
}

/// Writers flatten these inputs in several ways.
Tensor as_matrix(const Tensor& x, std::int64_t rows, std::int64_t columns, std::string_view role) {
  if (x.size() != product({rows, columns}))
    fail("its {} {} should hold {} rows of {}", role, to_string(x.shape()), rows, columns);
  return reshape(x, {rows, columns});
}

Tensor with_bytes(const Tensor& x, std::string_view role) {
  if (x.dtype() != DType::u8) fail("its {} must hold u8, but is {}", role, to_string(x.spec()));
  return x;
}

/// Packed ones start a new byte in each row.
Tensor zero_points_of(Call& call, std::int64_t n, std::int64_t blocks, std::int64_t bits) {
  const Tensor given = call.optional_input(3);
  if (!given.defined()) return full({n, blocks}, 1 << (bits - 1), DType::u8);
  if (is_floating(given.dtype())) return as_matrix(given, n, blocks, "zero_points");
  const Tensor bytes = as_matrix(with_bytes(given, "zero_points"), n, bytes_for(blocks, bits), "zero_points");
  return slice(unpacked(bytes, bits), 1, 0, blocks);
}

/// Each k names its block. The list may cover the padding of the last block too.
Tensor regrouped(const Codes& weights, const Tensor& groups, std::int64_t k) {
  if (!is_integer(groups.dtype()) || groups.rank() != 1 ||
      (groups.size() != k && groups.size() != weights.values.dim(1)))
    fail("its g_idx should be a list of {} integers, but is {}", k, to_string(groups.spec()));
  const Codes used{slice(weights.values, 1, 0, k), weights.scale, weights.zero};
  return used.laid_out([&](auto& part, auto /*role*/) { return take(part, slice(groups, 0, 0, k), 1); }).real();
}

Outputs trace_matmul_nbits(Call& call) {
  call.ignore("accuracy_level");  // it only allows less accurate arithmetic
  call.only("weight_prepacked", 0);
  const std::int64_t k = positive(call.require<std::int64_t>("K"), "K");
  const std::int64_t n = positive(call.require<std::int64_t>("N"), "N");
  const std::int64_t bits = bits_attribute(call);
  const std::int64_t block = positive(call.require<std::int64_t>("block_size"), "block_size");
  if (block % (8 / bits) != 0) fail("a block of {} values of {} bits does not fill whole bytes", block, bits);
  const std::int64_t blocks = (k - 1) / block + 1;
  const Tensor x = with_floats(call.input(0), "A");
  if (x.rank() == 0 || followed_dim(x, -1) != k) fail("its A {} should have K={} columns", to_string(x.shape()), k);

  const Tensor bytes = as_matrix(with_bytes(call.input(1), "B"), n, product({blocks, bytes_for(block, bits)}), "B");
  const Codes codes{unpacked(bytes, bits), as_matrix(with_floats(call.input(2), "scales"), n, blocks, "scales"),
                    zero_points_of(call, n, blocks, bits)};
  const Tensor weights = call.has_input(4)
                             ? regrouped(codes, call.input(4), k)
                             : slice(dequantized(codes.values, codes.scale, codes.zero, 1, block), 1, 0, k);
  const Tensor y = matmul(x, transpose(cast(weights, x.dtype())));
  return call.has_input(5) ? cast(y + with_shape(with_floats(call.input(5), "bias"), {n}, "bias"), x.dtype()) : y;
}

/// Only what is gathered is unpacked, so the table stays as small as it is in the file.
Outputs trace_gather_blocks(Call& call) {
  const Tensor& table = call.input(0);
  const Tensor& indices = call.input(1);
  const std::int64_t rank = table.rank();
  const std::int64_t gathered = normal_axis(call.integer("gather_axis", 0), rank);
  const std::int64_t blocked = normal_axis(call.integer("quantize_axis", 1), rank);
  const std::int64_t block = positive(call.integer("block_size", 128), "block_size");
  const std::int64_t bits = bits_attribute(call);
  const ElementType type = type_of(call, 0);
  // Plain bytes hold their codes along the last axis, and so do their zero points.
  const bool is_bytes = type == ElementType{DType::u8};
  if (!is_bytes && (type.bits == 8 || type.bits != bits))
    fail("its data must be u8, or smaller integers of as many bits as its attribute says");
  if (is_bytes && (blocked != rank - 1 || gathered == blocked))
    fail("u8 data must have its blocks on the last axis, and be gathered on another");

  Shape blocks = table.shape();
  const std::int64_t length = blocks[blocked] * (is_bytes ? 8 / bits : 1);
  const std::int64_t count = blocks[blocked] = length == 0 ? 0 : (length - 1) / block + 1;
  const Tensor scales = with_shape(with_floats(call.input(2), "scales"), blocks, "scales");
  if (is_bytes) blocks[blocked] = bytes_for(count, bits);
  if (call.has_input(3)) check_zero_type(table, with_shape(call.input(3), blocks, "zero_points"));

  Codes rows{take_packed(call, 0, indices, gathered)};
  const Tensor places =
      gathered != blocked ? indices : floor_divide(remainder(cast(indices, DType::i64), length), block);
  rows.scale = take(scales, places, gathered);
  if (call.has_input(3)) rows.zero = take_packed(call, 3, places, gathered);
  if (gathered == blocked) return cast(rows.real(), scales.dtype());
  if (is_bytes) {
    rows.values = unpacked(rows.values, bits);
    rows.zero = rows.zero.defined() ? slice(unpacked(rows.zero, bits), -1, 0, count)
                                    : expand_to(full({}, 1 << (bits - 1), DType::u8), followed_shape(rows.scale));
  }
  const std::int64_t axis = blocked < gathered ? blocked : blocked + indices.rank() - 1;
  return cast(dequantized(rows.values, rows.scale, rows.zero, axis, block), scales.dtype());
}

constexpr Operator packed_weight_table[] = {
    {"com.microsoft.GatherBlockQuantized", 0, trace_gather_blocks},
    {"com.microsoft.MatMulNBits", 0, trace_matmul_nbits},
};

}  // namespace

Operators packed_weight_operators() { return packed_weight_table; }

}  // namespace rabbet::detail::onnx
