// Generates the kernels of device/reduce.cuh and device/sweep.cuh.
// A reduction that needs another's result takes a later pass over the row.
#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "backends/cuda/generated/reduction_layout.h"

namespace rabbet::detail::cuda {
namespace {

std::string accumulator_type(const Reduce& op) {
  constexpr std::array kinds{"Fold<add_op",  "Fold<multiply_op", "Fold<minimum_op",    "Fold<maximum_op",
                             "Find<less_op", "Find<greater_op",  "Fold<logical_or_op", "Fold<logical_and_op"};
  return cat(kinds.at(static_cast<size_t>(op.kind)), ", ", compute_type(op.operand_type), '>');
}

class ReductionGenerator {
 public:
  ReductionGenerator(const Group& group, int processors)
      : graph_(group.graph),
        writer_(group),
        shape_(graph_.operand(*group.anchor(), 0).shape),
        levels_(group.reduction_levels()),
        passes_(all_passes()),
        layout_(group, passes_.size() > 1, processors) {}

  Program generate() {
    const std::string rows = write_fields();
    writer_.line("using Members = Team<", layout_.kept.size(), ", ", layout_.reduced.size(), ", ", layout_.lanes, ", ",
                 spelled(layout_.across_rows), ", ", spelled(layout_.resident), ", ", spelled(layout_.ragged), ">;");
    writer_.line("const Members team(", rows, ");");
    writer_.define_immediates();
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (is_held(id)) writer_.line("const auto held", id, " = ", hold(id));
    }
    write_row();

    return writer_.finish({"generated/device/reduce.cuh"}, {layout_.thread_limit()}, layout_.launches());
  }

  bool can_sweep() const {
    return layout_.resident && !layout_.ragged && layout_.reduced.size() == 1 && layout_.team <= warp_size;
  }

  /// The kernel of device/sweep.cuh, in at most so many blocks.
  Program generate_sweep(int64_t most_blocks) {
    if (!can_sweep()) fail("its rows are too long for a warp");
    sweeps_ = true;
    const std::string rows = write_fields();
    writer_.line("using Members = Sweep<", layout_.kept.size(), ", ", layout_.lanes, ", ", layout_.team, ", ",
                 ceil_div(layout_.reduced[0], layout_.team), ", ", spelled(layout_.reduced[0] % layout_.team == 0),
                 ">;");
    writer_.line("Members team(", rows, ");");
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
    writer_.line("await_previous_kernel();");
    for (const NodeId id : streamed) writer_.line("auto next", id, " = ", hold(id));
    writer_.line("NO_UNROLL while (team.has_rows()) {");
    writer_.line("const Members following = team.following();");
    for (const NodeId id : streamed) {
      writer_.line("const auto held", id, " = next", id, ';');
      writer_.line("if (following.has_rows()) next", id, " = ", hold(id, "following"));
    }
    write_row();
    writer_.line("team = following;");
    writer_.line('}');

    constexpr int64_t threads = 128;
    const int64_t needed = ceil_div(element_count(layout_.kept), threads / layout_.team);
    const int64_t blocks = ceil_div(needed, ceil_div(needed, most_blocks));  // each with as many turns
    return writer_.finish({"generated/device/sweep.cuh"}, {threads, 0, true}, {{blocks, 1, threads}});
  }

 private:
  /// One walk over the row.
  struct Pass {
    std::vector<NodeId> reductions;
    std::vector<NodeId> stores;
    std::set<NodeId> nodes;  ///< All that they need for one element.
  };

  std::string write_fields() {
    std::string rows = writer_.field(cat("Rows<", layout_.kept.size(), ", ", layout_.reduced.size(), '>'), "rows");
    writer_.words({0, 0});
    writer_.slot(Program::Slot::backward);
    writer_.box(layout_.kept);
    writer_.box(layout_.reduced);
    writer_.words({layout_.length, layout_.parts});
    for (const auto& [id, operand] : layout_.operands) fields_[id] = writer_.operand_field(id, operand.strides);
    for (const auto& [id, lookup] : layout_.lookups) {
      const Node& gather = graph_[id];
      writer_.field(cat("Lookup<", gather.dtype, ", ", graph_.operand(gather, 1).dtype, ", ", layout_.kept.size(), '>'),
                    cat("lookup", id));
      writer_.operand(gather.operands[0], lookup.table.strides);
      writer_.operand(gather.operands[1], lookup.indices);
      writer_.words({lookup.table.node->shape[gather.as<Gather>().axis]});
      writer_.slot(Program::Slot::fault);
    }
    return rows;
  }

  /// The start of a call that reads a loaded node's row, up to the end of its first argument.
  std::string read(std::string_view team, std::string_view method, NodeId id) const {
    if (!layout_.lookups.contains(id))
      return cat(team, '.', method, '<', access(layout_.operands.at(id)), ">(", fields_.at(id));
    return cat(team, '.', method, '<', access(layout_.lookups.at(id).table), ">(p.lookup", id, ".row_for(", team,
               ".at())");
  }

  std::string hold(NodeId id, std::string_view team = "team") const { return read(team, "hold", id) + ");"; }

  void write_row() {
    for (int level = 0; level <= std::ranges::max(levels_); ++level) {
      write_row_values(level);
      if (level < std::ssize(passes_)) write_pass(passes_[level]);
    }
    for (const NodeId id : graph_.outputs) {
      if (is_row_value(id))
        writer_.line("team.store<", row_access(id), ">(", fields_[id], ", narrow_all<", graph_[id].dtype, ">(row", id,
                     "));");
    }
  }

  bool is_row_value(NodeId id) const { return graph_[id].role() != Role::source && graph_[id].shape != shape_; }
  bool is_loaded(NodeId id) const {
    return graph_[id].is<Gather>() || (graph_[id].is<Input>() && !graph_[id].is_immediate());
  }

  bool is_held(NodeId id) const {
    return layout_.resident && is_loaded(id) && std::ranges::count_if(passes_, [&](const Pass& pass) {
                                                  return pass.nodes.contains(id);
                                                }) > (sweeps_ ? 0 : 1);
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
      if (!is_row_value(id) && levels_[id] == level && std::ranges::count(graph_.outputs, id) > 0) {
        pass.stores.push_back(id);
        pass.nodes.insert(id);
      }
      if (pass.nodes.contains(id) && !is_row_value(id) && !is_loaded(id))
        pass.nodes.insert(node.operands.begin(), node.operands.end());
    }
    return pass;
  }

  std::string access(const OperandLayout& operand) const {
    return operand.access(layout_.kept.size() - 1 + (layout_.across_rows ? 0 : layout_.reduced.size()), layout_.lanes);
  }
  std::string row_access(NodeId id) const {
    return layout_.operands.at(id).access(layout_.kept.size() - 1, layout_.across_rows ? layout_.lanes : 1);
  }

  /// The elementwise nodes with one value a row.
  void write_row_values(int level) {
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!graph_[id].is<Elementwise>() || !is_row_value(id) || levels_[id] != level) continue;
      open_row_loop(id);
      for (const NodeId operand : std::set(graph_[id].operands.begin(), graph_[id].operands.end())) {
        if (is_loaded(operand))
          writer_.define(operand, cat("widen(team.load<", row_access(operand), ">(", fields_[operand], ")[r])"));
        if (is_row_value(operand)) writer_.define(operand, cat("row", operand, "[r]"));
      }
      writer_.define_elementwise(id);
      close_row_loop(id);
    }
  }

  void open_row_loop(NodeId id) {
    writer_.line("Pack<", compute_type(graph_[id].dtype), ", Members::width> row", id, ';');
    writer_.line("UNROLL for (int r = 0; r < Members::width; ++r) {");
  }

  void close_row_loop(NodeId id) {
    writer_.line("row", id, "[r] = ", Writer::value(id), ';');
    writer_.line('}');
  }

  void write_pass(const Pass& pass) {
    for (const NodeId id : pass.reductions)
      writer_.line("Pack<", accumulator_type(graph_[id].as<Reduce>()), ", Members::width> total", id, ';');
    writer_.line("team.for_each_chunk([&](const Members::Chunk& chunk) {");
    for (const NodeId id : pass.nodes) {
      if (!is_loaded(id)) continue;
      writer_.line("const auto x", id, " = ",
                   is_held(id) ? cat("held", id, "[chunk.slot]") : read("team", "load", id) + ", chunk)", ';');
    }
    for (const NodeId id : pass.stores) writer_.line("Pack<", graph_[id].dtype, ", Members::lanes> y", id, ';');
    writer_.line("UNROLL for (int i = 0; i < Members::lanes; ++i) {");
    write_element(pass);
    writer_.line('}');
    for (const NodeId id : pass.stores)
      writer_.line("team.store<", access(layout_.operands.at(id)), ">(", fields_[id], ", chunk, y", id, ");");
    writer_.line("});");

    for (const NodeId id : pass.reductions) {
      writer_.line("team.merge(total", id, ", ", writer_.field("Partial*", cat("partials", id)), ");");
      writer_.workspace(layout_.workspace_bytes());
    }
    if (passes_.size() == 1) writer_.line("if (!team.has_results()) return;");
    for (const NodeId id : pass.reductions) {
      open_row_loop(id);
      writer_.define(id, cat("total", id, "[r].result()"));
      close_row_loop(id);
    }
  }

  void write_element(const Pass& pass) {
    for (const NodeId id : pass.nodes) {
      if (is_row_value(id)) {
        writer_.define(id, cat("row", id, "[Members::row_of(i)]"));
      } else if (is_loaded(id)) {
        writer_.define(id, cat("widen(x", id, "[i])"));
      } else if (graph_[id].is<Elementwise>()) {
        writer_.define_elementwise(id);
      }
    }
    for (const NodeId id : pass.reductions) {
      const std::string term = writer_.value_as(graph_[id].operands[0], graph_[id].as<Reduce>().operand_type);
      writer_.line("if (i < chunk.count) total", id, "[Members::row_of(i)].add(", term, ", chunk.position(i));");
    }
    for (const NodeId id : pass.stores)
      writer_.line('y', id, "[i] = narrow<", graph_[id].dtype, ">(", Writer::value(id), ");");
  }

  const Graph& graph_;
  Writer writer_;
  Shape shape_;
  std::vector<int> levels_;
  std::vector<Pass> passes_;
  ReductionLayout layout_;
  std::map<NodeId, std::string> fields_;
  bool sweeps_ = false;
};

}  // namespace

Program generate_reduction(const Group& group, int processors) {
  return ReductionGenerator(group, processors).generate();
}

bool can_sweep(const Group& group) { return group.anchored_by<Reduce>() && ReductionGenerator(group, 1).can_sweep(); }

Program generate_sweep(const Group& group, int64_t most_blocks) {
  return ReductionGenerator(group, 1).generate_sweep(most_blocks);
}

}  // namespace rabbet::detail::cuda
