#include "backends/cuda/codegen/writer.h"

#include <bit>
#include <utility>

#include "core/arena.h"

namespace rabbet::detail::cuda {

namespace {

/// Calls `use` with the rank as a constant. A reduction's operands may have two axes more than a tensor.
template <size_t Rank = 1, class Use>
std::string with_rank(size_t rank, const Use& use) {
  if (rank == Rank) return use(std::integral_constant<int, Rank>());
  if constexpr (Rank < max_rank + 2) return with_rank<Rank + 1>(rank, use);
  fail("no kernel parameter has ", rank, " axes");
}

}  // namespace

FastDivmod fast_divmod(int64_t value) {
  const auto divisor = static_cast<std::uint64_t>(value);
  FastDivmod divmod{};
  divmod.value = value;
  divmod.shift = std::bit_width(divisor - 1);
  if (divmod.shift < 32) divmod.multiplier = (((std::uint64_t{1} << divmod.shift) - divisor) << 32) / divisor + 1;
  return divmod;
}

Writer::Writer(const Group& group) : group_(group), rounded_(group.rounded_nodes()) {}

void* Writer::declare(const std::string& type, const std::string& name, std::optional<size_t> count, size_t size,
                      size_t alignment) {
  fields_ += cat("  ", type, ' ', name, count ? cat('[', *count, ']') : "", ";\n");
  const size_t offset = round_up(params_bytes_, alignment);
  params_bytes_ = offset + size * count.value_or(1);
  params_alignment_ = std::max(params_alignment_, alignment);
  if (params_bytes_ > params_.size()) fail("the kernel has too many parameters");
  return &params_[offset];
}

void Writer::patch(ParamPatch patch, const void* member) {
  patch.offset = static_cast<const std::byte*>(member) - params_.data();
  spec_.patches.push_back(std::move(patch));
}

void Writer::bind_node(const void* member, NodeId id, std::optional<TensorMapSpec> map) {
  if (id == no_node) return;
  const std::vector<NodeId>& outputs = group_.graph.outputs;
  const bool is_input = group_.graph[id].is<Input>();
  const size_t index = is_input ? group_.input_index(id) : std::ranges::find(outputs, id) - outputs.begin();
  patch({is_input ? ParamPatch::input : ParamPatch::output, index, 0, sizeof(void*), std::move(map)}, member);
}

template <class T>
std::string Writer::leaf(const std::string& type, const std::function<void(T&)>& set, std::optional<size_t> count) {
  const std::string name = cat("at", params_bytes_);
  set(param<T>(type, name, count));
  return "p." + name;
}

std::string Writer::integer(int64_t value) {
  return leaf<int64_t>("i64", [&](int64_t& to) { to = value; });
}

std::string Writer::divmod(int64_t value) {
  return leaf<FastDivmod>("FastDivmod", [&](FastDivmod& to) { to = fast_divmod(value); });
}

std::string Writer::space(const Shape& sizes) {
  return with_rank(sizes.size(), [&](auto rank) {
    return leaf<IndexSpace<rank>>(instance("IndexSpace", rank()), [&](auto& to) { to = index_space<rank>(sizes); });
  });
}

std::string Writer::operand(NodeId id, const Strides& strides) {
  if (!strides.empty()) return operands({id}, {strides}) + "[0]";
  return leaf<void*>(cat("const ", group_.graph[id].dtype, '*'), [&](void*& to) { bind(to, id); });
}

std::string Writer::operands(const std::vector<NodeId>& ids, const std::vector<Strides>& strides) {
  const Node& node = group_.graph[ids[0]];
  const std::string type = cat("Operand<", node.is<Input>() ? "const " : "", node.dtype, ", ", strides[0].size(), '>');
  const auto bind_all = [&](auto& first) {
    for (size_t i = 0; i < ids.size(); ++i) bind((&first)[i], ids[i], strides[i]);
  };
  return with_rank(strides[0].size(), [&](auto rank) { return leaf<Operand<void, rank>>(type, bind_all, ids.size()); });
}

std::string Writer::patched(const std::string& type, ParamPatch::Kind kind, size_t index) {
  const size_t bytes = kind == ParamPatch::host_value ? size_of(group_.input(index).dtype)
                       : kind == ParamPatch::backward ? sizeof(bool)
                                                      : sizeof(int64_t);
  return leaf<int64_t>(type, [&](int64_t& to) { patch({kind, index, 0, bytes}, &to); });
}

std::string Writer::workspace(size_t bytes) {
  const size_t offset = std::exchange(spec_.workspace_bytes, spec_.workspace_bytes + round_up(bytes, Arena::alignment));
  return patched("Workspace", ParamPatch::workspace, offset);
}

std::string Writer::object(const std::string& type, const std::string& name, const Members& members) {
  line(type, ' ', name, "{};");
  for (const auto& [member, value] : members) line(name, '.', member, " = ", value, ';');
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
  const bool may_be_fast = is_logistic ? is_16bit_float(node.dtype) : node.is(Fn::gelu) && node.dtype == DType::f16;
  return cat(may_be_fast ? "fast_" : "", name_of(node.op), "_op::apply(", join(operands, ", "), ')');
}

void Writer::define_immediates() {
  for (NodeId id = 0; id < group_.graph.size(); ++id) {
    const Node& node = group_.graph[id];
    if (!node.is_immediate()) continue;
    const std::string type = instance("Immediate", node.dtype);
    const std::string number = node.is<Literal>() ? leaf<Word>(type, [&](Word& to) { to = node.as<Literal>().word; })
                                                  : patched(type, ParamPatch::host_value, group_.input_index(id));
    define(id, cat("to_compute(", number, ".value)"));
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

KernelSpec Writer::finish(const std::vector<std::string_view>& headers, Entry entry,
                          std::vector<KernelSpec::Grid> launches, std::string_view name) {
  spec_.params.assign(params_.begin(), params_.begin() + round_up(params_bytes_, params_alignment_));
  spec_.name = name.empty() ? "rabbet" : cat("rabbet_", name);
  for (const Node& node : group_.graph.nodes) {
    if (name.empty() && node.role() != Role::source && node.role() != Role::view && spec_.name.size() < 48)
      spec_.name += cat('_', name_of(node.op));
  }
  std::string& source = spec_.source = cat("using Index = ", fits_32_bits(group_) ? "int" : "long long", ";\n");
  for (const std::string_view header : headers) source += cat("#include \"backends/cuda/", header, "\"\n");
  source += cat("\nstruct Params {\n", fields_, "};\nstatic_assert(sizeof(Params) == ", spec_.params.size(), ");\n\n",
                "extern \"C\" __global__ void __launch_bounds__(", entry.most_threads,
                entry.least_blocks > 0 ? cat(", ", entry.least_blocks) : "", ") ", spec_.name,
                "(const __grid_constant__ Params p) {\n  griddepcontrol_launch_dependents();\n",
                entry.waits_by_itself && !waits_first_ ? "" : "  griddepcontrol_wait();\n", body_, "}\n");
  spec_.launches = std::move(launches);
  return std::move(spec_);
}

bool OperandLayout::is_vector(size_t axis, int64_t vector_width) const {
  const auto element = static_cast<int64_t>(size_of(node->dtype));
  const int64_t bytes = std::min<int64_t>(vector_width * element, vector_bytes);
  for (size_t other = 0; other < strides.size(); ++other) {
    if (other != axis && strides[other] * element % bytes != 0) return false;
  }
  return vector_width == 1 || (strides[axis] == 1 && node->alignment >= bytes);
}

std::string OperandLayout::access(size_t axis, int64_t vector_width) const {
  return is_vector(axis, vector_width) ? "Access::vector"
         : strides[axis] == 0          ? "Access::broadcast"
                                       : "Access::strided";
}

int64_t widest_vector(const std::vector<OperandLayout>& operands) {
  size_t smallest = 8;
  for (const OperandLayout& operand : operands) smallest = std::min(smallest, size_of(operand.node->dtype));
  return std::min<int64_t>(vector_bytes / static_cast<int64_t>(smallest), 8);
}

int64_t vector_dividing(int64_t size, int64_t vector_width) { return std::min(vector_width, size & -size); }

}  // namespace rabbet::detail::cuda
