// Generates the kernels of device/reduce.cuh, device/persistent_reduce.cuh and device/slab_reduce.cuh.
// A reduction that needs another's result takes a later pass over the row.
#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "backends/cuda/generated/reduction_layout.h"
#include "backends/cuda/generated/slab_layout.h"

namespace rabbet::detail::cuda {
namespace {

std::string accumulator_type(const Reduce& op) {
  constexpr std::array kinds{"Fold<add_op",     "Fold<multiply_op",   "Fold<minimum_op",    "Fold<maximum_op",
                             "ArgFold<less_op", "ArgFold<greater_op", "Fold<logical_or_op", "Fold<logical_and_op"};
  return cat(kinds.at(static_cast<size_t>(op.kind)), ", ", compute_type(op.operand_type), '>');
}

class ReductionGenerator {
 public:
  ReductionGenerator(const Group& group, int processors, int column_blocks = 4)
      : group_(group),
        graph_(group.graph),
        writer_(group),
        shape_(graph_.operand(*group.anchor(), 0).shape),
        levels_(group.reduction_levels()),
        passes_(all_passes()),
        layout_(group, passes_.size() > 1, processors, column_blocks) {}

  bool sums_columns() const { return layout_.sums_columns; }

  KernelSpec generate() {
    const std::string rows = write_fields();
    writer_.line("using Reducer = ",
                 instance("RowReducer", layout_.kept.size(), layout_.reduced.size(), layout_.vector_width,
                          layout_.across_rows, layout_.resident, layout_.ragged, layout_.sums_columns),
                 ';');
    writer_.line("const Reducer reducer(", rows, ");");
    writer_.define_immediates();
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (is_held(id)) writer_.line("const auto held", id, " = ", hold(id));
      if (is_column_factor(id))
        writer_.line("const auto factor", id, " = reducer.load<", row_access(id), ">(", fields_[id], ");");
    }
    write_row();

    KernelSpec spec = writer_.finish({"generated/device/reduce.cuh"}, {layout_.thread_limit()}, layout_.launches());
    spec.replaceable = replaceable();
    return spec;
  }

  KernelSpec generate_slabs(const SlabLayout& slabs) {
    slabs_ = &slabs;
    layout_.operands = slabs.operands;
    layout_.resident = slabs.turns > 0;
    layout_.parts = 1;
    for (const auto& [id, operand] : slabs.operands) fields_[id] = writer_.operand(id, operand.strides);
    writer_.line(
        "using Reducer = ", instance("SlabReducer", slabs.group_size, slabs.slab_size, slabs.ctas, slabs.turns), ';');
    writer_.line("const Reducer reducer({", writer_.divmod(slabs.slabs()), ", ", writer_.integer(slabs.pixels), "});");
    writer_.define_immediates();
    for (const bool constants : {true, false}) {
      if (!constants) writer_.line("griddepcontrol_wait();");
      for (NodeId id = 0; id < graph_.size(); ++id) {
        if (is_held(id) && graph_[id].as<Input>().constant == constants)
          writer_.line("const auto held", id, " = ", hold(id));
      }
    }
    write_row();
    KernelSpec spec = writer_.finish({"generated/device/slab_reduce.cuh"}, {slab_threads, 0, true},
                                     {{slabs.images * slabs.slabs() * slabs.ctas, 1, slab_threads}});
    spec.cluster = slabs.ctas;
    spec.replaceable = replaceable();
    return spec;
  }

  bool can_persist() const {
    return layout_.resident && !layout_.ragged && layout_.reduced.size() == 1 && layout_.row_threads <= warp_size;
  }

  /// The kernel of device/persistent_reduce.cuh, in at most so many blocks.
  KernelSpec generate_persistent(int64_t most_blocks) {
    if (!can_persist()) fail("its rows are too long for a warp");
    persists_ = true;
    const std::string rows = write_fields();
    writer_.line(
        "using Reducer = ",
        instance("PersistentRowReducer", layout_.kept.size(), layout_.vector_width, layout_.row_threads,
                 ceil_div(layout_.reduced[0], layout_.row_threads), layout_.reduced[0] % layout_.row_threads == 0),
        ';');
    writer_.line("Reducer reducer(", rows, ");");
    writer_.define_immediates();
    std::vector<NodeId> streamed;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!is_held(id)) continue;
      if (graph_[id].is<Input>() && graph_[id].as<Input>().constant &&
          std::ranges::count(std::span(layout_.operands.at(id).strides).first(layout_.kept.size()), 0) ==
              layout_.kept.size()) {
        writer_.line("const auto held", id, " = ", hold(id));
      } else {
        streamed.push_back(id);
      }
    }
    writer_.line("griddepcontrol_wait();");
    for (const NodeId id : streamed) writer_.line("auto next", id, " = ", hold(id));
    writer_.line("NO_UNROLL while (reducer.has_rows()) {");
    writer_.line("const Reducer following = reducer.following();");
    for (const NodeId id : streamed) {
      writer_.line("const auto held", id, " = next", id, ';');
      writer_.line("if (following.has_rows()) next", id, " = ", hold(id, "following"));
    }
    write_row();
    writer_.line("reducer = following;");
    writer_.line('}');

    constexpr int64_t threads = 128;
    const int64_t needed = ceil_div(element_count(layout_.kept), threads / layout_.row_threads);
    const int64_t blocks = ceil_div(needed, ceil_div(needed, most_blocks));  // each with as many rows
    const KernelSpec::Grid grid{blocks, 1, threads, 0, {whole_rows, 0}};
    KernelSpec spec = writer_.finish({"generated/device/persistent_reduce.cuh"}, {threads, 0, true}, {grid});
    spec.replaceable = replaceable();
    return spec;
  }

 private:
  /// One walk over the row.
  struct Pass {
    std::vector<NodeId> reductions;
    std::vector<NodeId> stores;
    std::set<NodeId> nodes;  ///< All that they need for one element.
  };

  /// The thread that stores an element has loaded it by then, and what other threads make of it is not stored. That
  /// holds for a row's value that no pass reads, and for a full tensor if only the last pass stores.
  std::vector<size_t> replaceable() const {
    const auto stores = [](const Pass& pass) { return !pass.stores.empty(); };
    const bool stores_last = std::none_of(passes_.begin(), passes_.end() - 1, stores);
    std::vector<bool> feeds_a_pass(graph_.nodes.size());
    for (NodeId id = graph_.size(); id-- > 0;) {
      if (!feeds_a_pass[id] && graph_[id].shape != shape_ && !graph_[id].is<Reduce>()) continue;
      for (const NodeId operand : graph_[id].operands) feeds_a_pass[operand] = true;
    }
    std::vector<size_t> inputs;
    for (size_t i = 0; i < graph_.inputs.size() && layout_.lookups.empty(); ++i) {
      if (group_.input(i).shape == shape_ ? stores_last : !feeds_a_pass[graph_.inputs[i]]) inputs.push_back(i);
    }
    return inputs;
  }

  /// An input with one value a column, which a thread loads once.
  bool is_column_factor(NodeId id) const {
    if (!layout_.sums_columns || slabs_ != nullptr || !is_loaded(id) || !passes_[0].nodes.contains(id)) return false;
    const auto along_rows = std::span(layout_.operands.at(id).strides).subspan(layout_.kept.size());
    return std::ranges::count(along_rows, 0) == std::ssize(along_rows);
  }

  std::string write_fields() {
    for (const auto& [id, operand] : layout_.operands) fields_[id] = writer_.operand(id, operand.strides);
    for (const auto& [id, lookup] : layout_.lookups) {
      const Node& gather = graph_[id];
      const Strides& strides = lookup.table.strides;
      writer_.object(instance("Lookup", gather.dtype, graph_.operand(gather, 1).dtype, layout_.kept.size()),
                     cat("lookup", id),
                     {{"table", writer_.operand(gather.operands[0], {strides.begin(), strides.end() - 1})},
                      {"stride", writer_.integer(strides.back())},
                      {"indices", writer_.operand(gather.operands[1], lookup.indices)},
                      {"size", writer_.integer(lookup.table.node->shape[gather.as<Gather>().axis])},
                      {"fault", writer_.patched("int*", ParamPatch::fault)}});
    }
    return writer_.object(instance("Rows", layout_.kept.size(), layout_.reduced.size()), "rows",
                          {{"phase", writer_.patched("i64", ParamPatch::grid_value, 0)},
                           {"thread_bits", writer_.patched("i64", ParamPatch::grid_value, 1)},
                           {"backward", writer_.patched("i64", ParamPatch::backward)},
                           {"rows", writer_.space(layout_.kept)},
                           {"row", writer_.space(layout_.reduced)},
                           {"length", writer_.integer(layout_.length)},
                           {"parts", writer_.integer(layout_.parts)}});
  }

  /// The start of a call that reads a loaded node's row, up to the end of its first argument.
  std::string read(std::string_view reducer, std::string_view method, NodeId id) const {
    if (!layout_.lookups.contains(id))
      return cat(reducer, '.', method, '<', access(layout_.operands.at(id)), ">(", fields_.at(id));
    return cat(reducer, '.', method, '<', access(layout_.lookups.at(id).table), ">(lookup", id, ".row_for(", reducer,
               ".at())");
  }

  std::string hold(NodeId id, std::string_view reducer = "reducer") const { return read(reducer, "hold", id) + ");"; }

  void write_row() {
    for (int level = 0; level <= std::ranges::max(levels_); ++level) {
      write_row_values(level);
      if (level < std::ssize(passes_)) write_pass(passes_[level]);
    }
    for (const NodeId id : graph_.outputs) {
      if (is_row_value(id))
        writer_.line("reducer.store<", row_access(id), ">(", fields_[id], ", to_storage<", graph_[id].dtype, ">(row",
                     id, "));");
    }
  }

  bool is_row_value(NodeId id) const { return graph_[id].role() != Role::source && graph_[id].shape != shape_; }
  bool is_loaded(NodeId id) const {
    return graph_[id].is<Gather>() || (graph_[id].is<Input>() && !graph_[id].is_immediate());
  }

  bool is_held(NodeId id) const {
    if (slabs_ != nullptr && is_loaded(id) && layout_.operands.at(id).strides.back() == 0)
      return std::ranges::any_of(passes_, [&](const Pass& pass) { return pass.nodes.contains(id); });
    return layout_.resident && is_loaded(id) && std::ranges::count_if(passes_, [&](const Pass& pass) {
                                                  return pass.nodes.contains(id);
                                                }) > (persists_ || slabs_ != nullptr ? 0 : 1);
  }

  std::vector<Pass> all_passes() const {
    std::vector<Pass> passes;
    for (int level = 0; level <= std::ranges::max(levels_); ++level) passes.push_back(pass_at(level));
    if (passes.back().nodes.empty()) passes.pop_back();
    return passes;
  }

  Pass pass_at(int level) const {
    Pass pass;
    for (NodeId id = graph_.size(); id-- > 0;) {
      const Node& node = graph_[id];
      if (node.is<Reduce>() && levels_[id] == level + 1) {
        pass.reductions.push_back(id);
        pass.nodes.insert(node.operands[0]);
      }
      if (!is_row_value(id) && levels_[id] == level && contains(graph_.outputs, id)) {
        pass.stores.push_back(id);
        pass.nodes.insert(id);
      }
      if (pass.nodes.contains(id) && !is_row_value(id) && !is_loaded(id))
        pass.nodes.insert(node.operands.begin(), node.operands.end());
    }
    return pass;
  }

  std::string access(const OperandLayout& operand) const {
    if (slabs_ != nullptr) return slabs_->access(operand);
    return operand.access(layout_.kept.size() - 1 + (layout_.across_rows ? 0 : layout_.reduced.size()),
                          layout_.vector_width);
  }
  std::string row_access(NodeId id) const {
    if (slabs_ != nullptr) return access(layout_.operands.at(id));
    return layout_.operands.at(id).access(layout_.kept.size() - 1, layout_.across_rows ? layout_.vector_width : 1);
  }

  /// The elementwise nodes with one value a row.
  void write_row_values(int level) {
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!graph_[id].is<Elementwise>() || !is_row_value(id) || levels_[id] != level) continue;
      open_row_loop(id);
      for (const NodeId operand : std::set(graph_[id].operands.begin(), graph_[id].operands.end())) {
        if (is_loaded(operand))
          writer_.define(operand,
                         cat("to_compute(reducer.load<", row_access(operand), ">(", fields_[operand], ")[r])"));
        if (is_row_value(operand)) writer_.define(operand, cat("row", operand, "[r]"));
      }
      writer_.define_elementwise(id);
      close_row_loop(id);
    }
  }

  void open_row_loop(NodeId id) {
    writer_.line("Array<", compute_type(graph_[id].dtype), ", Reducer::width> row", id, ';');
    writer_.line("UNROLL for (int r = 0; r < Reducer::width; ++r) {");
  }

  void close_row_loop(NodeId id) {
    writer_.line("row", id, "[r] = ", Writer::value(id), ';');
    writer_.line('}');
  }

  void write_pass(const Pass& pass) {
    for (const NodeId id : pass.reductions)
      writer_.line("Array<", accumulator_type(graph_[id].as<Reduce>()), ", Reducer::width> total", id, ';');
    writer_.line("reducer.for_each_chunk([&](const Reducer::Chunk& chunk) {");
    for (const NodeId id : pass.nodes) {
      if (!is_loaded(id)) continue;
      writer_.line("const auto x", id, " = ",
                   is_column_factor(id) ? cat("factor", id)
                   : is_held(id)        ? cat("held", id, "[chunk.turn]")
                                        : read("reducer", "load", id) + ", chunk)",
                   ';');
    }
    for (const NodeId id : pass.stores) writer_.line("Array<", graph_[id].dtype, ", Reducer::vector_width> y", id, ';');
    writer_.line("UNROLL for (int i = 0; i < Reducer::vector_width; ++i) {");
    write_element(pass);
    writer_.line('}');
    for (const NodeId id : pass.stores)
      writer_.line("reducer.store<", access(layout_.operands.at(id)), ">(", fields_[id], ", chunk, y", id, ");");
    writer_.line("});");

    for (const NodeId id : pass.reductions)
      writer_.line("reducer.merge(total", id, ", ", writer_.workspace(layout_.workspace_bytes()), ");");
    if (passes_.size() == 1) writer_.line("if (!reducer.has_results()) return;");
    for (const NodeId id : pass.reductions) {
      open_row_loop(id);
      writer_.define(id, cat("total", id, "[r].result()"));
      close_row_loop(id);
    }
  }

  void write_element(const Pass& pass) {
    for (const NodeId id : pass.nodes) {
      if (is_row_value(id)) {
        writer_.define(id, cat("row", id, "[Reducer::row_of(i)]"));
      } else if (is_loaded(id)) {
        writer_.define(id, cat("to_compute(x", id, "[i])"));
      } else if (graph_[id].is<Elementwise>()) {
        writer_.define_elementwise(id);
      }
    }
    for (const NodeId id : pass.reductions) {
      const std::string term = writer_.value_as(graph_[id].operands[0], graph_[id].as<Reduce>().operand_type);
      writer_.line("if (i < chunk.count) total", id, "[Reducer::row_of(i)].add(", term, ", chunk.position(i));");
    }
    for (const NodeId id : pass.stores)
      writer_.line('y', id, "[i] = to_storage<", graph_[id].dtype, ">(", Writer::value(id), ");");
  }

  const Group& group_;
  const Graph& graph_;
  Writer writer_;
  Shape shape_;
  std::vector<int> levels_;
  std::vector<Pass> passes_;
  ReductionLayout layout_;
  std::map<NodeId, std::string> fields_;
  bool persists_ = false;
  const SlabLayout* slabs_ = nullptr;
};

}  // namespace

bool sums_columns(const Group& group) {
  return group.anchored_by<Reduce>() && ReductionGenerator(group, 1).sums_columns();
}

KernelSpec generate_reduction(const Group& group, int processors, int column_blocks) {
  return ReductionGenerator(group, processors, column_blocks).generate();
}

KernelSpec generate_slabs(const Group& group, const SlabLayout& slabs) {
  return ReductionGenerator(group, 1).generate_slabs(slabs);
}

bool can_persist(const Group& group) {
  return group.anchored_by<Reduce>() && ReductionGenerator(group, 1).can_persist();
}

KernelSpec generate_persistent(const Group& group, int64_t most_blocks) {
  return ReductionGenerator(group, 1).generate_persistent(most_blocks);
}

}  // namespace rabbet::detail::cuda
