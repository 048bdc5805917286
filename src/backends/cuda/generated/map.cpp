// Generates the kernels of device/map.cuh.
#include <algorithm>

#include "backends/cuda/generated/generate.h"

namespace rabbet::detail::cuda {
namespace {

bool is_fetched(const Node& node) { return node.role() >= Role::fetch; }

class MapGenerator {
 public:
  MapGenerator(const Group& group, int64_t widest) : group_(group), graph_(group.graph), writer_(group) {
    for (const Node& node : graph_.nodes) {
      if (!node.is<Elementwise>()) continue;
      for (const NodeId id : node.operands) {
        if (graph_[id].is<Input>() && !graph_[id].is_immediate() && !contains(ids_, id)) ids_.push_back(id);
      }
    }
    load_count_ = ids_.size();
    ids_.insert(ids_.end(), graph_.outputs.begin(), graph_.outputs.end());
    choose_axes();
    choose_tile();
    vector_width_ = std::min(vector_width_, widest);
  }

  KernelSpec generate() {
    const size_t last = sizes_.size() - 1;
    Shape counts = sizes_;
    counts[last] = ceil_div(sizes_[last], square_ ? square_side * vector_width_ : vector_width_);
    if (rows_ > 1 || square_) counts[last - 1] = ceil_div(sizes_[last - 1], (square_ ? square_side : 1) * rows_);
    Writer::Members members{{"tiles", writer_.space(counts)}, {"width", writer_.integer(sizes_[last])}};
    if (square_) members.emplace_back("height", writer_.integer(sizes_[last - 1]));
    if (!square_ && rows_ > 1) members.emplace_back("backward", writer_.patched("i64", ParamPatch::backward));
    const std::string tiling = writer_.object(
        instance(square_ ? "SquareTiling" : "FlatTiling", sizes_.size(), vector_width_, rows_), "tiling", members);

    writer_.define_immediates();
    writer_.line(tiling, ".run([&](const auto& tile) {");
    write_body();
    writer_.line("});");

    const int64_t blocks = square_ ? element_count(counts) : ceil_div(element_count(counts), map_threads);
    std::vector<std::string_view> headers{"generated/device/map.cuh"};
    if (group_.anchor() != nullptr) {
      headers.emplace_back(group_.anchor()->role() == Role::composite ? "generated/device/gradients.cuh"
                                                                      : "generated/device/fetch.cuh");
    }
    KernelSpec spec = writer_.finish(headers, {map_threads}, {{blocks, 1, map_threads}});
    // A thread loads its whole tile before it stores any of it.
    for (size_t i = 0; i < load_count_; ++i) {
      const auto fetches_it = [&](const Node& node) { return is_fetched(node) && contains(node.operands, ids_[i]); };
      if (std::ranges::none_of(graph_.nodes, fetches_it)) spec.overwritable.push_back(group_.input_index(ids_[i]));
    }
    spec.replaceable = spec.overwritable;
    return spec;
  }

 private:
  /// Walks the first output in the order of its memory.
  void choose_axes() {
    const Node& output = group_.output(0);
    order_ = memory_order(output.shape, output.strides);
    std::ranges::stable_partition(order_, [&](int64_t axis) { return output.shape[axis] == 1; });
    LoopNest nest{permuted(output.shape, order_)};
    for (const NodeId id : ids_)
      nest.strides.push_back(permuted(broadcast_strides(graph_[id].shape, graph_[id].strides, order_.size()), order_));
    // A fetch needs its own coordinates, so its axes cannot be merged.
    if (group_.anchor() == nullptr) nest = coalesce(nest.sizes, row_major_order(order_.size()), nest.strides);
    sizes_ = nest.sizes;
    for (size_t i = 0; i < ids_.size(); ++i) operands_.push_back({&graph_[ids_[i]], nest.strides[i]});
  }

  void choose_tile() {
    const size_t last = sizes_.size() - 1;
    std::vector<OperandLayout> moved = operands_;
    for (const NodeId id : graph_.inputs) {
      if (group_.anchor() != nullptr && graph_[id].dtype == group_.anchor()->dtype) moved.push_back({&graph_[id]});
    }
    vector_width_ = last == 0 ? widest_vector(moved) : vector_dividing(sizes_[last], widest_vector(moved));
    if (group_.anchor() != nullptr) {
      if (std::ranges::any_of(graph_.nodes, [&](const Node& node) { return wants_one_element(node, order_.back()); }))
        vector_width_ = 1;
      // A wider vector of i64 indices would spread each load over too many cache lines.
      for (const Node& node : graph_.nodes) {
        if (!node.is<Gather>() || order_.empty()) continue;
        const Node& indices = graph_.operand(node, 1);
        if (indices.dtype == DType::i64 && indices.shape[order_.back()] > 1)
          vector_width_ = std::min<int64_t>(vector_width_, 4);
      }
      return;
    }
    for (const OperandLayout& operand : operands_) {
      const size_t axis = std::ranges::find(operand.strides, 1) - operand.strides.begin();
      if (axis >= last || operand.strides[last] == 0 || std::min(sizes_[axis], sizes_[last]) < square_side) continue;
      std::swap(sizes_[axis], sizes_[last - 1]);
      for (OperandLayout& each : operands_) std::swap(each.strides[axis], each.strides[last - 1]);
      square_ = true;
      vector_width_ = std::min<int64_t>(vector_width_, 4);
      rows_ = vector_dividing(sizes_[last - 1], std::min<int64_t>(widest_vector(moved), 4));
      return;
    }
    // A batch norm has more bytes of factors for each element than of data, so a thread uses them for several rows.
    const auto is_factor = [](const OperandLayout& one) {
      return one.strides[0] == 0 && !one.node->as<Input>().constant;
    };
    if (last == 1 && sizes_[0] >= 4096 && std::ranges::count_if(std::span(operands_).first(load_count_), is_factor) > 1)
      rows_ = vector_dividing(sizes_[0], 4);
  }

  void write_body() {
    const size_t last = sizes_.size() - 1;
    for (size_t i = 0; i < load_count_; ++i) {
      const bool transposed = rows_ > 1 && operands_[i].is_vector(last - 1, rows_);
      const bool repeats = rows_ > 1 && operands_[i].strides[last - 1] == 0;
      writer_.line("const auto x", ids_[i], " = tile.template load<",
                   transposed ? "Access::transposed" : operands_[i].access(last, vector_width_),
                   repeats ? ", true" : "", ">(", writer_.operand(ids_[i], operands_[i].strides), ");");
    }
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (is_fetched(graph_[id]))
        writer_.line("const auto x", id, " = ", write_fetch(writer_, graph_, id, order_, vector_width_), ';');
    }
    for (const NodeId id : graph_.outputs)
      writer_.line("Array<", graph_[id].dtype, ", ", vector_width_ * rows_, "> y", id, ';');

    writer_.line("UNROLL for (int i = 0; i < ", vector_width_ * rows_, "; ++i) {");
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (graph_[id].is<Elementwise>()) {
        writer_.define_elementwise(id);
      } else if (is_fetched(graph_[id]) || contains(ids_, id)) {
        writer_.define(id, cat("to_compute(x", id, "[i])"));
      }
    }
    for (const NodeId id : graph_.outputs)
      writer_.line('y', id, "[i] = to_storage<", graph_[id].dtype, ">(", Writer::value(id), ");");
    writer_.line('}');

    for (size_t i = load_count_; i < ids_.size(); ++i) {
      writer_.line("tile.template store<", operands_[i].access(last, vector_width_), ">(",
                   writer_.operand(ids_[i], operands_[i].strides), ", y", ids_[i], ");");
    }
  }

  const Group& group_;
  const Graph& graph_;
  Writer writer_;
  std::vector<NodeId> ids_;  ///< The inputs that elementwise nodes read, and then the outputs.
  size_t load_count_ = 0;
  std::vector<OperandLayout> operands_;
  Axes order_;
  Shape sizes_;
  int64_t vector_width_ = 1;
  int64_t rows_ = 1;
  bool square_ = false;
};

}  // namespace

KernelSpec generate_map(const Group& group, int64_t widest) { return MapGenerator(group, widest).generate(); }

}  // namespace rabbet::detail::cuda
