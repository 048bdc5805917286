// From floats to codes, and back.
#include "formats/onnx/operators/quantization.h"

#include "formats/onnx/operators/codes.h"
#include "formats/onnx/packing.h"
#include "formats/onnx/walker.h"

namespace rabbet::detail::onnx {
namespace {

/// Which codes share a scale and a zero point: all, those at one position of the axis, or a block along it.
struct Granularity {
  explicit Granularity(Call& call) : axis(call.integer("axis", 1)), block(call.integer("block_size", 0)) {
    if (block != 0) positive(block, "block_size");
  }

  bool has_blocks(const Tensor& parameter) const { return block > 0 && !is_single(parameter); }

  Tensor checked_blocks(const Tensor& parameter, const Tensor& x, std::string_view role) const {
    return with_sizes(parameter, blocks_of(x, axis, block), role);
  }

  /// Made to broadcast against x.
  Tensor spread(const Tensor& parameter, const Tensor& x, std::string_view role) const {
    if (!has_blocks(parameter)) return per_axis(parameter, x, axis, role);
    const Tensor checked = checked_blocks(parameter, x, role);
    return take(checked, floor_divide(count_to(followed_dim(x, axis)), block), axis);
  }

  std::int64_t axis;
  std::int64_t block;
};

bool is_code_type(DType dtype) { return is_byte_float(dtype) || (is_integer(dtype) && size_of(dtype) <= 2); }

ElementType code_type(Call& call) {
  const std::int64_t stated = call.integer("output_dtype", 0);
  const ElementType type = call.has_input(2) ? type_of(call, 2)
                           : stated != 0     ? element_type(stated)
                                             : ElementType{DType::u8};
  if (stated != 0 && element_type(stated) != type) fail("its output_dtype differs from the type of its zero point");
  if (!is_code_type(type.dtype))
    fail("its codes must be integers of up to 16 bits or 8-bit floats, but are {}", to_string(type.dtype));
  return type;
}

Outputs trace_quantize(Call& call) {
  const Granularity granularity(call);
  const ElementType type = code_type(call);
  const bool saturates = call.flag("saturate", true);
  Tensor x = call.input(0);
  if (x.dtype() != DType::i32) with_floats(x, "input");
  Tensor scale = granularity.spread(call.input(1), x, "scale");
  if (scale.dtype() != DType::i32) with_floats(scale, "scale");
  const Tensor zero = call.has_input(2) ? granularity.spread(call.input(2), x, "zero point") : zeros({}, type.dtype);

  const DType precision = type_attribute(call, "precision", is_floating(scale.dtype()) ? scale.dtype() : DType::f32);
  if (!is_floating(precision)) fail("its precision must be a float type, but is {}", to_string(precision));
  if (is_floating(type.dtype) && (type.dtype != DType::f8e4m3 || !saturates))
    return converted(cast(x, precision) / cast(scale, precision), type, saturates);
  if (precision != DType::f32) {
    x = to_compute(cast(x, precision) / cast(scale, precision));
    scale = ones({});
  }
  const Tensor codes = quantized(x, scale, zero);
  return type.bits < 8 ? clipped(codes, type) : codes;
}

Outputs trace_dequantize(Call& call) {
  const Granularity granularity(call);
  const Codes given{call.input(0), with_floats(call.input(1), "scale"), call.optional_input(2)};
  const Tensor& x = given.values;
  if (!is_code_type(x.dtype()) && x.dtype() != DType::i32)
    fail("its codes must be integers of up to 16 bits, i32 or 8-bit floats, but are {}", to_string(x.dtype()));
  check_zero_type(x, given.zero);
  const DType dtype = type_attribute(call, "output_dtype", given.scale.dtype());
  if (!is_floating(dtype)) fail("its output_dtype must be a float type, but is {}", to_string(dtype));

  // Cutting an axis into blocks would pin its length.
  if (!granularity.has_blocks(given.scale) || followed_dim(x, granularity.axis).varies())
    return cast(given.laid_out([&](auto& part, auto role) { return granularity.spread(part, x, role); }).real(), dtype);
  const Codes blocks = given.laid_out([&](auto& part, auto role) { return granularity.checked_blocks(part, x, role); });
  const std::int64_t axis = normal_axis(granularity.axis, x.rank());
  return cast(dequantized(x, blocks.scale, blocks.zero, axis, granularity.block), dtype);
}

Outputs trace_dynamic_quantize(Call& call) {
  const Codes codes = dynamic_codes(call.input(0));
  return std::vector{codes.values, codes.scale, codes.zero};
}

constexpr Operator quantization_table[] = {
    {"DequantizeLinear", 10, trace_dequantize},
    {"DynamicQuantizeLinear", 11, trace_dynamic_quantize},
    {"QuantizeLinear", 10, trace_quantize},
    {"com.microsoft.DequantizeLinear", 0, trace_dequantize},
    {"com.microsoft.QuantizeLinear", 0, trace_quantize},
};

}  // namespace

Tensor take_from_table(Call& call, const Tensor& indices, std::int64_t axis) {
  const Node* recipe = call.source(0).recipe.get();
  if (recipe == nullptr || recipe->type != "DequantizeLinear") return take_packed(call, 0, indices, axis);
  std::vector<Value> inputs;
  for (const ValueId id : recipe->reads) inputs.push_back(call.walker().get(id));
  Call maker(*recipe, std::move(inputs), call.walker());  // it has run, so its inputs are valid
  const Granularity granularity(maker);
  const Tensor& table = call.input(0);
  axis = normal_axis(axis, table.rank());
  const auto own_axis = [&] { return normal_axis(granularity.axis, table.rank()); };
  const auto moved_axis = [&] { return own_axis() + (own_axis() > axis ? indices.rank() - 1 : 0); };

  const Codes rows{take_packed(maker, 0, indices, axis), maker.input(1), maker.optional_input(2)};
  if (granularity.has_blocks(rows.scale)) {
    if (own_axis() == axis) return take(table, indices, axis);
    const Codes blocks = rows.laid_out([&](auto& part, auto /*role*/) { return take(part, indices, axis); });
    return cast(dequantized(blocks.values, blocks.scale, blocks.zero, moved_axis(), granularity.block), table.dtype());
  }
  const auto lay = [&](const Tensor& parameter, std::string_view role) {
    if (is_single(parameter)) return single(parameter, role);
    if (own_axis() != axis) return per_axis(parameter, rows.values, moved_axis(), role);
    return take(per_axis(parameter, table, axis, role), indices, axis);
  };
  return cast(rows.laid_out(lay).real(), table.dtype());
}

Operators quantization_operators() { return quantization_table; }

}  // namespace rabbet::detail::onnx
