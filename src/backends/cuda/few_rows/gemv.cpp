#include "backends/cuda/few_rows/gemv.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "backends/cuda/few_rows/device/params.h"

namespace rabbet::detail::cuda {
namespace {

constexpr int64_t most_gemv_rows = 8;
constexpr int64_t most_vectors = 8;  ///< Of A, in a thread's registers.
constexpr int64_t most_parts = 4;
constexpr int64_t most_steps = 4;

/// What a candidate's name says.
struct Streaming {
  int64_t ring_kilobytes;
  int64_t prefetched_kilobytes;

  std::string name() const { return cat("gemv-ring", ring_kilobytes, "-l2-", prefetched_kilobytes); }
};

constexpr std::array streamings{Streaming{80, 256}, Streaming{80, 0}};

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

  void write_loads(bool constants) const {
    for (const NodeId id : nodes_) {
      const Node& node = graph_[id];
      if (!node.is<Input>() || node.is_immediate() || node.as<Input>().constant != constants) continue;
      writer_.line("Array<", node.dtype, ", ", is_array(id) ? count_ : 1, "> ", name(id), "{};");
      for_each_access(id, [&](const std::string& place, const std::string& how, const std::string& tensor) {
        if (how.empty()) return writer_.line(name(id), "[i] = *", place, ';');
        writer_.line("const auto loaded = load_elements<", how, ", 8>(", place, ", ", tensor, ".stride(1), 8);");
        writer_.line("UNROLL for (int e = 0; e < 8; ++e) ", name(id), "[8 * i + e] = loaded[e];");
      });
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
    if (node.is<MatMul>()) return "gemv.total(i)";
    if (node.is<Slice>()) return cat(name(node.operands[0]), '[', node.as<Slice>().start / gemv_.width_, ']');
    return node.is<Reshape>() ? Writer::value(node.operands[0]) : writer_.formula(id);
  }

  template <class Body>
  void in_loop(NodeId id, const Body& body) const {
    const Node& node = graph_[id];
    writer_.line("UNROLL for (int i = 0; i < ", count_, "; ++i) {");
    for (const NodeId operand : std::set(node.operands.begin(), node.operands.end())) {
      if (!node.is<MatMul>() && is_array(operand))
        writer_.line("const auto ", Writer::value(operand), " = to_compute(", name(operand), "[i]);");
    }
    body();
    writer_.line('}');
  }

  /// A loop over a thread's vectors of a tensor, or over its elements, for which `how` is empty.
  template <class Body>
  void for_each_access(NodeId id, const Body& body) const {
    const Node& node = graph_[id];
    const OperandLayout layout{&node, {gemv_.row_stride(id).value_or(0), last_of(node) > 1 ? node.strides.back() : 0}};
    const std::string tensor = writer_.operand(id, layout.strides);
    const bool has_vectors = is_prologue_ && is_array(id);
    writer_.line("UNROLL for (int i = 0; i < ", has_vectors ? count_ / 8 : is_array(id) ? count_ : 1, "; ++i) {");
    writer_.line("if (!gemv.", is_prologue_ ? "holds(i)" : "has_result()", ") continue;");
    body(cat(tensor, ".address({", is_prologue_ ? "gemv.prologue_row(), gemv.k_of(i)" : "gemv.row(), gemv.column(i)",
             "})"),
         has_vectors ? layout.access(1, 8) : "", tensor);
    writer_.line('}');
  }

  /// Every CTA computes the prologue, and the first stores it.
  void write_store(NodeId id) const {
    for_each_access(id, [&](const std::string& place, const std::string& how, const std::string& tensor) {
      if (!how.empty())
        return writer_.line("if (blockIdx.x == 0) store_elements<", how, ">(", place, ", ", tensor, ".stride(1), 8, ",
                            vector_of(id), ");");
      writer_.line('*', place, " = to_storage<", graph_[id].dtype, ">(",
                   is_array(id) ? name(id) + "[i]" : Writer::value(id), ");");
    });
  }

  const Gemv& gemv_;
  const Graph& graph_;
  Writer& writer_;
  bool is_prologue_;
  const std::set<NodeId>& nodes_;
  int64_t full_;
  int64_t count_;
};

Gemv::Gemv(const Group& group, NodeId matmul)
    : group_(&group),
      matmul_(matmul),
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

std::optional<Gemv> Gemv::of(const Group& group) {
  const Graph& graph = group.graph;
  const auto matmul = std::ranges::find_if(graph.nodes, &Node::is<MatMul>);
  if (matmul == graph.nodes.end() || !is_16bit_float(matmul->dtype) || !fits_32_bits(group)) return std::nullopt;
  const Node& weights = graph.operand(*matmul, 1);
  if (!weights.is<Input>() || !weights.as<Input>().constant || weights.shape.size() != 2 || weights.strides[0] != 1 ||
      weights.shape[0] % 8 != 0 || weights.strides[1] % 8 != 0 || weights.alignment != vector_bytes) {
    return std::nullopt;
  }
  Gemv gemv(group, static_cast<NodeId>(matmul - graph.nodes.begin()));
  if (gemv.m_ > most_gemv_rows || gemv.width_ < 8 || gemv.n_ % gemv.width_ != 0 || gemv.parts() > most_parts ||
      gemv.vectors() > most_vectors || std::ranges::count_if(graph.nodes, &Node::is<Reduce>) > gemv_most_sums) {
    return std::nullopt;
  }
  const bool fits = std::ranges::all_of(gemv.prologue_, [&](NodeId id) { return gemv.is_row_work(id, true); }) &&
                    std::ranges::all_of(gemv.epilogue_, [&](NodeId id) { return gemv.is_row_work(id, false); });
  return fits ? std::optional(std::move(gemv)) : std::nullopt;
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

std::vector<std::string> Gemv::candidates() {
  std::vector<std::string> names(streamings.size());
  std::ranges::transform(streamings, names.begin(), &Streaming::name);
  return names;
}

KernelSpec Gemv::write(const std::string& candidate, const Target& target) const {
  const auto* found = std::ranges::find(streamings, candidate, &Streaming::name);
  if (found == streamings.end()) fail("it has no candidate named ", candidate);
  Streaming knob = *found;                                                            // KNOB
  if (const char* s = std::getenv("X_RING")) knob.ring_kilobytes = std::atoi(s);      // KNOB
  if (const char* s = std::getenv("X_L2")) knob.prefetched_kilobytes = std::atoi(s);  // KNOB
  const Streaming* streaming = &knob;                                                 // KNOB
  const Graph& graph = group_->graph;
  const Node& matmul = graph[matmul_];

  // One CTA an SM, unless a thread would then have several results.
  const int64_t all_tiles = ceil_div(width_, 8);
  const int64_t waves = ceil_div(all_tiles, target.processors * (gemv_threads / (8 * rows())));
  const int64_t tiles = ceil_div(all_tiles, waves * target.processors);
  const int64_t warp_steps = ceil_div(ceil_div(k_, k_tile), gemv_warps);
  const int64_t chunks = ceil_div(warp_steps, most_steps);
  const int64_t steps = ceil_div(warp_steps, chunks);
  const int64_t stage_bytes = steps * gemv_threads * vector_bytes;
  const int64_t ring_bytes = std::min(streaming->ring_kilobytes << 10, target.shared_bytes_per_sm / 2 - (16 << 10));
  const int64_t stages = std::min({ring_bytes / stage_bytes, chunks * tiles * parts(), int64_t{12}});

  Writer writer(*group_);
  auto& params = writer.param<GemvParams>("GemvParams", "gemv");
  writer.bind(params.b, matmul.operands[1]);
  const int64_t prefetched =
      stages < chunks * tiles * parts() ? (streaming->prefetched_kilobytes << 10) / (16 * k_) : 0;
  std::tie(params.column_stride, params.m, params.k, params.width, params.tiles, params.chunks, params.warp_steps,
           params.prefetched) =
      std::tie(graph.operand(matmul, 1).strides[1], m_, k_, width_, tiles, chunks, warp_steps, prefetched);
  writer.line(instance("Gemv", matmul.dtype, rows(), parts(), steps, stages), " gemv(p.gemv);");
  writer.define_immediates();
  const Code prologue(*this, writer, true);
  const Code epilogue(*this, writer, false);
  for (const bool constants : {true, false}) {
    if (!constants) writer.line("griddepcontrol_wait();");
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

  const int64_t shared_bytes = 4 * int64_t{gemv_most_sums} * gemv_warps + stages * stage_bytes +
                               rows() * (gemv_row_bytes(static_cast<int>(k_)) + tiles * parts() * gemv_warps * 32);
  KernelSpec spec = writer.finish({"few_rows/device/gemv.cuh"}, {.most_threads = gemv_threads, .waits_by_itself = true},
                                  {{ceil_div(all_tiles, tiles), 1, gemv_threads, static_cast<size_t>(shared_bytes)}});
  spec.takes_most_shared_memory = true;
  return spec;
}

}  // namespace rabbet::detail::cuda
