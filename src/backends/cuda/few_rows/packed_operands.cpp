#include "backends/cuda/few_rows/packed_operands.h"

#include <algorithm>
#include <bit>

namespace rabbet::detail::cuda {
namespace {

bool is_f32_or_16bit(DType dtype) { return dtype == DType::f32 || is_16bit_float(dtype); }

/// Whole zeros are exact in either 16-bit type.
DType stored_zero(DType given, DType rows) { return rows == DType::f32 && given == DType::u8 ? DType::bf16 : rows; }

}  // namespace

bool PackedInputs::suit(BlockFormat format, std::span<const TensorSpec> weights, DType dtype) {
  // With their padding, the codes are counted in 32 bits.
  const Shape& codes = weights[0].shape;
  const int64_t bytes = round_up(codes[0], 8) * round_up(codes[1] * codes[2], 64);
  return is_f32_or_16bit(dtype) && is_f32_or_16bit(weights[1].dtype) && bytes < 1 << 30 &&
         codes[1] * codes[2] < 1 << 24 &&
         (weights.size() == 2 || weights[2].dtype == DType::u8 || is_f32_or_16bit(weights[2].dtype)) &&
         format.block >= k_tile / 2 && std::has_single_bit(static_cast<std::uint64_t>(format.block));
}

bool PackedInputs::suit_tensor_cores(std::span<const TensorSpec> weights, DType dtype) {
  return weights.size() == 2 || is_16bit_float(stored_zero(weights[2].dtype, dtype));
}

std::optional<PackedInputs> PackedInputs::of(const Group& group, const Node& reader) {
  const Graph& graph = group.graph;
  const bool multiplies = reader.is<PackedMatMul>();
  if (!multiplies && !reader.is<Unpack>()) return std::nullopt;
  PackedInputs inputs;
  inputs.group_ = &group;
  inputs.operands_.assign(reader.operands.begin() + (multiplies ? 1 : 0), reader.operands.end());
  inputs.format_ = multiplies ? reader.as<PackedMatMul>().format : reader.as<Unpack>().format;
  inputs.dtype_ = reader.dtype;
  inputs.n_ = graph[inputs.operands_[0]].shape[0];
  inputs.k_ = (multiplies ? graph.operand(reader, 0) : reader).shape.back();

  const std::vector<TensorSpec> specs = graph.specs_of(inputs.operands_);
  const std::vector<int> uses = graph.use_counts();
  const auto can_be_packed = [&](NodeId id) {
    return graph[id].is<Input>() && graph[id].as<Input>().constant && uses[id] == 1;
  };
  if (!suit(inputs.format_, specs, reader.dtype) || (multiplies && !suit_tensor_cores(specs, reader.dtype)) ||
      !std::ranges::all_of(inputs.operands_, can_be_packed)) {
    return std::nullopt;
  }
  if (specs.size() > 2) inputs.zeros_ = stored_zero(specs[2].dtype, reader.dtype);
  PackedLayout& layout = inputs.layout_;
  layout.bits = static_cast<int>(inputs.format_.bits);
  layout.block = static_cast<int>(std::min<int64_t>(inputs.format_.block, layout.step_k()));
  layout.scale_size = static_cast<int>(size_of(specs[1].dtype));
  layout.zero_size = inputs.zeros_ ? static_cast<int>(size_of(*inputs.zeros_)) : 0;
  return inputs;
}

std::string PackedInputs::format() const {
  return instance("Packed", dtype_, layout_.bits, layout_.block, group_->graph[operands_[1]].dtype, zero_type());
}

void PackedInputs::bind(Writer& writer, PackedOperands& operands) const {
  writer.bind(operands.codes, operands_[0]);
  writer.bind(operands.scales, operands_[1]);
  if (zeros_) writer.bind(operands.zeros, operands_[2]);
}

std::unique_ptr<Kernel> PackedInputs::load_reader(KernelSpec spec, DeviceImpl& device) const {
  std::unique_ptr<Kernel> kernel = load(std::move(spec), device);
  for (size_t i = 0; i < operands_.size(); ++i) kernel->packings.push_back(packing(i, device));
  return kernel;
}

Packing PackedInputs::packing(size_t operand, DeviceImpl& device) const {
  constexpr int64_t threads = 256;
  const Node& source = group_->graph[operands_[operand]];
  const bool is_codes = operand == 0;
  const DType stored = is_codes ? DType::u32 : operand == 1 ? source.dtype : zeros_.value_or(dtype_);
  const Shape places{tiles(), steps(), 8, is_codes ? 16 : layout_.blocks()};
  const int64_t centre = operand == 2 ? int64_t{1} << (format_.bits - 1) : 0;

  Group alone;
  const NodeId from = alone.graph.append(source);
  Writer writer(alone);
  auto& params = writer.param<PackParams>("PackParams", "pack");
  writer.bind(params.from, from);
  params.places = index_space<4>(places);
  params.n = static_cast<int>(n_);
  params.row_size = static_cast<int>(source.size() / n_);
  params.step_k = layout_.step_k();
  params.block = static_cast<int>(format_.block);
  const std::string to = writer.patched(cat(stored, '*'), ParamPatch::output);
  if (is_codes)
    writer.line(instance("pack_codes", format_.bits), "(p.pack, ", to, ");");
  else
    writer.line(instance("pack_parameters", source.dtype), "(p.pack, ", writer.integer(centre), ", ", to, ");");
  const int64_t count = element_count(places);
  KernelSpec spec =
      writer.finish({"few_rows/device/pack.cuh"}, {threads}, {{ceil_div(count, threads), 1, threads}}, "pack");
  return packing_by(std::move(spec), device,
                    {group_->input_index(operands_[operand]),
                     cat("steps/", operand, '/', format_.bits, '/', format_.block, '/', steps(), '/', stored),
                     static_cast<size_t>(count) * size_of(stored)});
}

}  // namespace rabbet::detail::cuda
