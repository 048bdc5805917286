#include "backends/cuda/few_rows/gemv.h"

#include <algorithm>
#include <bit>
#include <map>

#include "backends/cuda/codegen/device/gemm_params.h"

namespace rabbet::detail::cuda {
namespace {

constexpr int64_t most_gemv_rows = 8;
constexpr int64_t most_vectors = 8;  ///< Of A, in a thread's registers.
constexpr int64_t most_parts = 4;

int64_t last_of(const Node& node) { return node.shape.empty() ? 1 : node.shape.back(); }

}  // namespace

/// The prologue or the epilogue. A value as wide as `full` is an array of a thread's elements, and any other is one.
class Gemv::Code {
 public:
  Code(const Gemv& gemv, Writer& writer, bool is_prologue)
      : gemv_(gemv),
        graph_(gemv.group_->graph),
        writer_(writer),
        is_prologue_(is_prologue),
        nodes_(is_prologue ? gemv.prologue_ : gemv.epilogue_),
        full_(is_prologue ? gemv.k_ : gemv.n_),
        count_(is_prologue ? 8 * gemv.vectors() : gemv.parts()) {}

  /// Of each vector or element that a thread loads or stores.
  void write_addresses() {
    for (const NodeId id : nodes_) {
      const Node& node = graph_[id];
      if (node.is<Input>() ? node.is_immediate() : !contains(graph_.outputs, id)) continue;
      const std::string& tensor = tensors_[id] = writer_.operand(id, layout_of(id).strides);
      writer_.line("Array<decltype(", tensor, ".data), ", accesses(id), "> ", name(id), "_at;");
      writer_.line("UNROLL for (int i = 0; i < ", accesses(id), "; ++i) ", name(id), "_at[i] = computed_now(", tensor,
                   ".address({", is_prologue_ ? "gemv.prologue_row(), gemv.k_of(i)" : "gemv.row(), gemv.column(i)",
                   "}));");
    }
  }

  void write_loads(bool constants) const {
    for (const NodeId id : nodes_) {
      const Node& node = graph_[id];
      if (!node.is<Input>() || node.is_immediate() || node.as<Input>().constant != constants) continue;
      writer_.line("Array<", node.dtype, ", ", is_array(id) ? count_ : 1, "> ", name(id), ';');
      writer_.line("UNROLL for (int i = 0; i < ", accesses(id), "; ++i) {");
      if (has_vectors(id)) {
        writer_.line("const auto loaded = load_elements<", layout_of(id).access(1, 8), ", 8>(", place(id), ", 8);");
        writer_.line("UNROLL for (int e = 0; e < 8; ++e) ", name(id), "[8 * i + e] = loaded[e];");
      } else {
        writer_.line(name(id), "[i] = *", name(id), "_at[i];");
      }
      writer_.line('}');
    }
  }

  void write_work() const {
    int sums = 0;
    for (const NodeId id : nodes_) {
      const Node& node = graph_[id];
      if (node.is_immediate() || (node.is<Input>() && is_array(id))) continue;
      if (node.is<Reduce>()) {
        writer_.line("f32 sum", id, " = 0;");
        in_loop(id, [&] {
          writer_.line("sum", id, " += gemv.holds(i / 8) ? ", writer_.value_as(node.operands[0], DType::f32), " : 0;");
        });
        writer_.define(id, cat("gemv.row_sum(sum", id, ", ", sums++, ')'));
      } else if (is_array(id)) {
        writer_.line("Array<", compute_type(node.dtype), ", ", count_, "> ", name(id), ';');
        in_loop(id, [&] {
          writer_.define(id, formula(id));
          writer_.line(name(id), "[i] = ", Writer::value(id), ';');
        });
      } else {
        writer_.define(id, formula(id));
      }
      if (contains(graph_.outputs, id)) write_store(id);
    }
  }

  /// Vector `i` of an array, in its stored type.
  std::string vector_of(NodeId id) const {
    if (graph_[id].is<Input>())
      return cat("bits_as<Array<Array<", graph_[id].dtype, ", 8>, ", count_ / 8, ">>(", name(id), ")[i]");
    return cat("to_storage<", graph_[id].dtype, ">(bits_as<Array<Array<", compute_type(graph_[id].dtype), ", 8>, ",
               count_ / 8, ">>(", name(id), ")[i])");
  }

 private:
  bool is_array(NodeId id) const { return last_of(graph_[id]) == full_; }
  std::string name(NodeId id) const { return cat(is_prologue_ ? "before" : "after", id); }

  std::string formula(NodeId id) const {
    const Node& node = graph_[id];
    if (node.is<Input>()) return cat("to_compute(", name(id), "[0])");
    if (id == gemv_.matmul_) return "gemv.total(i)";
    if (node.is<Slice>()) return cat(name(node.operands[0]), '[', node.as<Slice>().start / gemv_.width_, ']');
    return node.is<Reshape>() ? Writer::value(node.operands[0]) : writer_.formula(id);
  }

  template <class Body>
  void in_loop(NodeId id, const Body& body) const {
    const Node& node = graph_[id];
    writer_.line("UNROLL for (int i = 0; i < ", count_, "; ++i) {");
    for (const NodeId operand : std::set(node.operands.begin(), node.operands.end())) {
      if (id != gemv_.matmul_ && is_array(operand))
        writer_.line("const auto ", Writer::value(operand), " = to_compute(", name(operand), "[i]);");
    }
    body();
    writer_.line('}');
  }

  bool has_vectors(NodeId id) const { return is_prologue_ && is_array(id); }
  int64_t accesses(NodeId id) const { return has_vectors(id) ? count_ / 8 : is_array(id) ? count_ : 1; }
  /// Of vector `i`: its address, and the stride of its elements.
  std::string place(NodeId id) const { return cat(name(id), "_at[i], ", tensors_.at(id), ".stride(1)"); }
  OperandLayout layout_of(NodeId id) const {
    const Node& node = graph_[id];
    return {&node, {gemv_.row_stride(id).value_or(0), last_of(node) > 1 ? node.strides.back() : 0}};
  }

  /// Every CTA computes the prologue, and the first stores it.
  void write_store(NodeId id) const {
    writer_.line("UNROLL for (int i = 0; i < ", accesses(id), "; ++i) {");
    if (has_vectors(id)) {
      writer_.line("if (blockIdx.x == 0 && gemv.holds(i)) store_elements<", layout_of(id).access(1, 8), ">(", place(id),
                   ", 8, ", vector_of(id), ");");
    } else {
      writer_.line('*', name(id), "_at[i] = to_storage<", graph_[id].dtype, ">(",
                   is_array(id) ? name(id) + "[i]" : Writer::value(id), ");");
    }
    writer_.line('}');
  }

  const Gemv& gemv_;
  const Graph& graph_;
  Writer& writer_;
  bool is_prologue_;
  const std::set<NodeId>& nodes_;
  int64_t full_;
  int64_t count_;
  std::map<NodeId, std::string> tensors_;
};

Gemv::Gemv(const Group& group, NodeId matmul)
    : group_(&group),
      matmul_(matmul),
      packed_(PackedInputs::of(group, group.graph[matmul])),
      m_(group.graph[matmul].size() / group.graph[matmul].shape.back()),
      n_(group.graph[matmul].shape.back()),
      k_(group.graph.operand(group.graph[matmul], 0).shape.back()),
      width_(n_),
      prologue_{group.graph[matmul].operands[0]} {
  const Graph& graph = group.graph;
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    if (node.is<Slice>()) width_ = node.shape.back();
    if (prologue_.contains(id)) {
      prologue_.insert(node.operands.begin(), node.operands.end());
    } else if (node.role() != Role::source) {
      epilogue_.insert(id);
      if (id != matmul) epilogue_.insert(node.operands.begin(), node.operands.end());
    }
  }
}

std::optional<Gemv> Gemv::of(const Group& group, const Target& target) {
  const Graph& graph = group.graph;
  const auto is_product = [](const Node& node) { return node.is<MatMul>() || node.is<PackedMatMul>(); };
  const auto matmul = std::ranges::find_if(graph.nodes, is_product);
  if (!target.has_mma_sync || matmul == graph.nodes.end() || !fits_32_bits(group)) return std::nullopt;
  Gemv gemv(group, static_cast<NodeId>(matmul - graph.nodes.begin()));
  if (!gemv.can_read_weights()) return std::nullopt;
  if (gemv.m_ > most_gemv_rows || gemv.width_ < 8 || gemv.n_ % gemv.width_ != 0 || gemv.parts() > most_parts ||
      gemv.vectors() > most_vectors || std::ranges::count_if(graph.nodes, &Node::is<Reduce>) > gemv_most_sums) {
    return std::nullopt;
  }
  const bool fits = std::ranges::all_of(gemv.prologue_, [&](NodeId id) { return gemv.is_row_work(id, true); }) &&
                    std::ranges::all_of(gemv.epilogue_, [&](NodeId id) { return gemv.is_row_work(id, false); });
  if (!fits || gemv.share_on(target).shared_bytes > target.shared_bytes_per_sm - reserved_shared_bytes)
    return std::nullopt;
  return gemv;
}

bool Gemv::can_read_weights() const {
  const Node& matmul = group_->graph[matmul_];
  if (k_ % 8 != 0) return false;
  if (matmul.is<PackedMatMul>()) return packed_ && (width_ == n_ || width_ % 8 == 0);
  const Node& weights = group_->graph.operand(matmul, 1);
  return is_16bit_float(matmul.dtype) && weights.is<Input>() && weights.as<Input>().constant &&
         weights.shape.size() == 2 && weights.strides[0] == 1 && weights.strides[1] % 8 == 0 &&
         weights.alignment == vector_bytes;
}

bool Gemv::is_row_work(NodeId id, bool in_prologue) const {
  const Graph& graph = group_->graph;
  const Node& node = graph[id];
  if (node.is_immediate()) return true;
  const int64_t last = last_of(node);
  const bool is_full = last == (in_prologue ? k_ : n_);
  if (node.is<Input>()) return row_stride(id) && (is_full || last == 1 || (!in_prologue && last == width_));
  if (node.size() != m_ * last || (!is_full && last != (in_prologue ? 1 : width_)) ||
      (!in_prologue && prologue_.contains(id)))
    return false;
  if (contains(graph.outputs, id) && (!row_stride(id) || last == 1)) return false;
  const int64_t operand_last = node.operands.empty() ? 0 : last_of(graph.operand(node, 0));
  if (const auto* reduce = std::get_if<Reduce>(&node.op))
    return in_prologue && reduce->kind == Reduction::sum && compute_type(node.dtype) == DType::f32 &&
           operand_last == k_ && graph.operand(node, 0).size() == m_ * k_ && last == 1;
  if (const auto* slice = std::get_if<Slice>(&node.op))
    return !in_prologue && !is_full && operand_last == n_ && slice->step == 1 && slice->start % width_ == 0;
  return node.is<Elementwise>() || id == matmul_ || (node.is<Reshape>() && operand_last == last);
}

std::optional<int64_t> Gemv::row_stride(NodeId id) const {
  const Node& node = group_->graph[id];
  if (node.size() == last_of(node)) return 0;
  const LoopNest nest = coalesce(node.shape, row_major_order(node.shape.size() - 1), {node.strides});
  return nest.sizes == Shape{m_} ? std::optional(nest.strides[0][0]) : std::nullopt;
}

int64_t Gemv::rows() const { return static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(m_))); }
int64_t Gemv::vectors() const { return ceil_div(k_ / 8 * rows(), gemv_threads); }

Gemv::Share Gemv::share_on(const Target& target) const {
  // One CTA an SM, unless a thread would then have several results.
  const int64_t all_tiles = ceil_div(width_, 8);
  const int64_t waves = ceil_div(all_tiles, target.processors * (gemv_threads / (8 * rows())));
  const int64_t tiles = ceil_div(all_tiles, waves * target.processors);
  const auto k = static_cast<int>(k_);
  const int terms = group_->graph[matmul_].dtype == DType::f32 ? f32_parts : 1;
  const GemvStaging staging = packed_ ? packed_staging(k, packed_->layout(), terms) : dense_staging(k);
  const int64_t units = tiles * parts();
  const int64_t other_bytes = gemv_header_bytes + rows() * (staging.row_bytes + units * gemv_warps * 32);
  // Two CTAs fit on an SM, beside attention. A third would let those of one kernel crowd onto a few SMs.
  const int64_t half = target.shared_bytes_per_sm / 2 - (6 << 10);
  const int64_t stages = std::min(std::clamp<int64_t>((half - other_bytes) / staging.stage_bytes, 2, gemv_most_stages),
                                  units * staging.chunks);
  return {tiles, stages, std::max(other_bytes + stages * staging.stage_bytes, half * 3 / 4),
          stages < units * staging.chunks};
}

std::unique_ptr<Kernel> Gemv::build(DeviceImpl& device) const {
  KernelSpec spec = write(device.target());
  return packed_ ? packed_->load_reader(std::move(spec), device) : load(std::move(spec), device);
}

KernelSpec Gemv::write(const Target& target) const {
  const Graph& graph = group_->graph;
  const Node& matmul = graph[matmul_];
  const Share share = share_on(target);

  Writer writer(*group_);
  auto& params = writer.param<GemvParams>("GemvParams", "gemv");
  std::tie(params.m, params.width) = std::tie(m_, width_);
  if (packed_) {
    packed_->bind(writer, params.packed);
  } else {
    writer.bind(params.b, matmul.operands[1]);
    params.column_stride = static_cast<int>(graph.operand(matmul, 1).strides[1]);
  }
  const std::string weights = packed_ ? instance("PackedWeights", matmul.dtype, packed_->format(), k_)
                                      : instance("DenseWeights", matmul.dtype, k_);
  writer.line(instance("Gemv", weights, rows(), parts(), share.tiles, share.stages), " gemv(p.gemv);");
  writer.define_immediates();
  Code prologue(*this, writer, true);
  Code epilogue(*this, writer, false);
  prologue.write_addresses();
  epilogue.write_addresses();
  for (const bool constants : {true, false}) {
    if (!constants) writer.line("gemv.start(), griddepcontrol_wait();");
    prologue.write_loads(constants);
    epilogue.write_loads(constants);
  }
  writer.line('{');
  prologue.write_work();
  writer.line("UNROLL for (int i = 0; i < ", vectors(), "; ++i) gemv.put(i, ", prologue.vector_of(matmul.operands[0]),
              ");");
  writer.line('}');
  writer.line("gemv.multiply();");
  writer.line("if (!gemv.has_result()) return;");
  epilogue.write_work();

  // Without a bound, ptxas saves registers by unpacking one fragment at a time. A larger prologue would spill with it.
  const bool is_bounded = packed_ && share.refills && vectors() == 1 && is_16bit_float(matmul.dtype);
  KernelSpec spec =
      writer.finish({"few_rows/device/gemv.cuh"},
                    {.most_threads = gemv_threads, .least_blocks = is_bounded ? 3 : 0, .waits_by_itself = true},
                    {{ceil_div(width_, 8 * share.tiles), 1, gemv_threads, static_cast<size_t>(share.shared_bytes)}});
  spec.takes_most_shared_memory = true;
  return spec;
}

}  // namespace rabbet::detail::cuda
