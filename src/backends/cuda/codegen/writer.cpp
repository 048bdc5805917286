#include "backends/cuda/codegen/writer.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "core/arena.h"

namespace rabbet::detail::cuda {

Writer::Writer(const Group& group) : group_(group), rounded_(group.rounded_nodes()) {}

std::string Writer::field(const std::string& type, const std::string& name) {
  fields_ += cat("  ", type, ' ', name, ";\n");
  return "p." + name;
}

void Writer::words(const std::vector<int64_t>& values) {
  program_.words.insert(program_.words.end(), values.begin(), values.end());
}

void Writer::slot(Program::Slot::Kind kind, size_t index) {
  program_.slots.push_back(
      {kind, index, program_.words.size(), kind == Program::Slot::host_value ? size_of(group_.input(index).dtype) : 0});
  words({0});
}

void Writer::workspace(size_t bytes) {
  slot(Program::Slot::workspace);
  program_.words.back() = static_cast<int64_t>(program_.workspace_bytes);
  program_.workspace_bytes += round_up(bytes, Arena::alignment);
}

void Writer::divisor(int64_t value) {
  const auto divisor = static_cast<std::uint64_t>(value);
  const auto shift = static_cast<int>(std::bit_width(divisor - 1));
  const std::uint64_t multiplier = shift < 32 ? (((std::uint64_t{1} << shift) - divisor) << 32) / divisor + 1 : 0;
  words({value, static_cast<int64_t>(multiplier), shift});
}

void Writer::box(const Shape& sizes) {
  for (const int64_t size : sizes) divisor(size);
  words({element_count(sizes)});
}

void Writer::operand(NodeId id, const Strides& strides) {
  const std::vector<NodeId>& outputs = group_.graph.outputs;
  if (group_.graph[id].is<Input>()) {
    slot(Program::Slot::input, group_.input_index(id));
  } else {
    slot(Program::Slot::output, std::ranges::find(outputs, id) - outputs.begin());
  }
  words(strides);
}

void Writer::tensor_map(NodeId id, TensorMapSpec spec) {
  align_for_tensor_map();
  operand(id, Strides(tensor_map_bytes / sizeof(int64_t) - 1));
  program_.slots.back().map = std::move(spec);
}

void Writer::align_for_tensor_map() {
  program_.words.resize(round_up(program_.words.size(), tensor_map_alignment / sizeof(int64_t)));
}

std::string Writer::operand_field(NodeId id, const Strides& strides, std::string_view suffix) {
  const Node& node = group_.graph[id];
  const bool is_input = node.is<Input>();
  std::string name = field(cat("Operand<", is_input ? "const " : "", node.dtype, ", ", strides.size(), '>'),
                           cat(is_input ? "in" : "out", id, suffix));
  operand(id, strides);
  return name;
}

void Writer::add_line(const std::string& text) {
  if (text.starts_with('}')) --depth_;
  body_ += cat(std::string(2 * depth_, ' '), text, '\n');
  if (text.ends_with('{')) ++depth_;
}

void Writer::define(NodeId id, const std::string& expression) {
  const DType dtype = group_.graph[id].dtype;
  line("const ", compute_type(dtype), ' ', value(id), " = ",
       rounded_[id] ? cat("rounded<", dtype, ">(", expression, ')') : expression, ';');
}

std::string Writer::formula(NodeId id) const {
  const Node& node = group_.graph[id];
  std::vector<std::string> operands;
  operands.reserve(node.operands.size());
  for (const NodeId operand : node.operands) operands.push_back(value_as(operand, node.as<Elementwise>().operand_type));
  const bool is_logistic = node.is(Fn::sigmoid) || node.is(Fn::silu) || node.is(Fn::gelu_tanh);
  const bool may_be_quick = is_logistic ? is_narrow(node.dtype) : node.is(Fn::gelu) && node.dtype == DType::f16;
  return cat(may_be_quick ? "quick_" : "", name_of(node.op), "_op::apply(", join(operands, ", "), ')');
}

void Writer::define_immediates() {
  for (NodeId id = 0; id < group_.graph.size(); ++id) {
    const Node& node = group_.graph[id];
    if (!node.is_immediate()) continue;
    define(id, cat("widen(", field(cat("Immediate<", node.dtype, '>'), cat("number", id)), ".value)"));
    if (node.is<Literal>()) {
      words({static_cast<int64_t>(node.as<Literal>().word.bits)});
    } else {
      slot(Program::Slot::host_value, group_.input_index(id));
    }
  }
}

std::string Writer::value_as(NodeId id, DType dtype) const {
  const DType type = compute_type(dtype);
  return compute_type(group_.graph[id].dtype) == type ? value(id) : cat("convert<", type, ">(", value(id), ')');
}

bool fits_32_bits(const Group& group) {
  constexpr int64_t limit = (int64_t{1} << 31) - (1 << 26);  // loops may count a little past the end
  return std::ranges::all_of(group.graph.nodes, [&](const Node& node) {
    return node.size() < limit && (node.strides.empty() || extent_of(node.shape, node.strides).size() < limit);
  });
}

Program Writer::finish(const std::vector<std::string_view>& headers, Entry entry, std::vector<Program::Grid> launches) {
  if (std::ranges::any_of(program_.slots, [](const Program::Slot& slot) { return slot.map.has_value(); }))
    align_for_tensor_map();
  if (program_.words.size() > Program::most_words) fail("the kernel has too many parameters");
  // Named after its work, for profilers.
  program_.name = "rabbet";
  for (const Node& node : group_.graph.nodes) {
    if (node.role() != Role::source && node.role() != Role::view && program_.name.size() < 48)
      program_.name += cat('_', name_of(node.op));
  }
  std::string& source = program_.source = cat("using Index = ", fits_32_bits(group_) ? "int" : "long long", ";\n");
  for (const std::string_view header : headers) source += cat("#include \"backends/cuda/", header, "\"\n");
  source += cat("\nstruct Params {\n", fields_, "};\nstatic_assert(sizeof(Params) == 8 * ", program_.words.size(),
                ");\n\n", "extern \"C\" __global__ void __launch_bounds__(", entry.most_threads,
                entry.least_blocks > 0 ? cat(", ", entry.least_blocks) : "", ") ", program_.name,
                "(const __grid_constant__ Params p) {\n  let_next_kernel_start();\n",
                entry.awaits_by_itself ? "" : "  await_previous_kernel();\n", body_, "}\n");
  program_.launches = std::move(launches);
  return std::move(program_);
}

bool OperandLayout::is_vector(size_t axis, int64_t lanes) const {
  const auto element = static_cast<int64_t>(size_of(node->dtype));
  const int64_t bytes = std::min<int64_t>(lanes * element, vector_bytes);
  for (size_t other = 0; other < strides.size(); ++other) {
    if (other != axis && strides[other] * element % bytes != 0) return false;
  }
  return lanes == 1 || (strides[axis] == 1 && node->alignment >= bytes);
}

std::string OperandLayout::access(size_t axis, int64_t lanes) const {
  return is_vector(axis, lanes) ? "Access::vector" : strides[axis] == 0 ? "Access::broadcast" : "Access::strided";
}

int64_t widest_lanes(const std::vector<OperandLayout>& operands) {
  size_t smallest = 8;
  for (const OperandLayout& operand : operands) smallest = std::min(smallest, size_of(operand.node->dtype));
  return std::min<int64_t>(vector_bytes / static_cast<int64_t>(smallest), 8);
}

int64_t lanes_dividing(int64_t size, int64_t lanes) { return std::min(lanes, size & -size); }

}  // namespace rabbet::detail::cuda
