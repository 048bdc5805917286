// Generates the kernels of device/reduce.cuh and device/sweep.cuh.
// A reduction that needs another's result takes a later pass over the row.
#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <set>
#include <utility>

#include "backends/cuda/generated/writer.h"

namespace rabbet::detail::cuda {
namespace {

constexpr int64_t usual_threads = 256;
constexpr int64_t most_threads = 1024;
constexpr int64_t chunks_a_thread = 4;      // Team::depth
constexpr int64_t longest_short_row = 256;  // in chunks
constexpr size_t partial_bytes = 16;
enum Phase : std::uint8_t { whole_rows, parts_of_rows, merging_parts };

int64_t power_of_two_above(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(value)));
}

std::string accumulator_type(const Reduce& op) {
  constexpr std::array kinds{"Fold<add_op",  "Fold<multiply_op", "Fold<minimum_op",    "Fold<maximum_op",
                             "Find<less_op", "Find<greater_op",  "Fold<logical_or_op", "Fold<logical_and_op"};
  return cat(kinds.at(static_cast<size_t>(op.kind)), ", ", compute_type(op.operand_type), '>');
}

bool finds_position(const Reduce& op) { return op.kind == Reduction::argmin || op.kind == Reduction::argmax; }

class ReductionGenerator {
 public:
  ReductionGenerator(const Group& group, int processors)
      : graph_(group.graph),
        writer_(group),
        shape_(graph_.operand(*group.anchor(), 0).shape),
        row_shape_(group.anchor()->shape) {
    for (const Node& node : graph_.nodes) {
      int level = 0;
      for (const NodeId operand : node.operands) level = std::max(level, levels_[operand]);
      levels_.push_back(level + static_cast<int>(node.is<Reduce>()));
    }
    const int last_level = std::ranges::max(levels_);
    for (int level = 0; level <= last_level; ++level) passes_.push_back(pass_at(level));
    if (passes_.back().nodes.empty()) passes_.pop_back();
    choose_axes();
    choose_teams(processors);
  }

  Program generate() {
    const std::string rows = write_fields();
    writer_.line("using Members = Team<", kept_.size(), ", ", reduced_.size(), ", ", lanes_, ", ",
                 spelled(across_rows_), ", ", spelled(resident_), ", ", spelled(ragged_), ">;");
    writer_.line("const Members team(", rows, ");");
    writer_.define_immediates();
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (is_held(id)) writer_.line("const auto held", id, " = ", hold(id));
    }
    write_row();

    std::vector launches{grid(parts_ > 1 ? parts_of_rows : whole_rows, team_, parts_)};
    if (parts_ > 1)
      launches.push_back(
          grid(merging_parts, std::min(power_of_two_above(parts_), across_rows_ ? 32 : usual_threads), 1));
    return writer_.finish({"generated/device/reduce.cuh"},
                          {passes_.size() > 1 && !across_rows_ ? most_threads : usual_threads}, std::move(launches));
  }

  bool can_sweep() const { return resident_ && !ragged_ && reduced_.size() == 1 && team_ <= 32; }

  /// The kernel of device/sweep.cuh, in at most so many blocks.
  Program generate_sweep(int64_t most_blocks) {
    if (!can_sweep()) fail("its rows are too long for a warp");
    sweeps_ = true;
    const std::string rows = write_fields();
    writer_.line("using Members = Sweep<", kept_.size(), ", ", lanes_, ", ", team_, ", ", ceil_div(reduced_[0], team_),
                 ", ", spelled(reduced_[0] % team_ == 0), ">;");
    writer_.line("Members team(", rows, ");");
    writer_.define_immediates();
    std::vector<NodeId> streamed;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!is_held(id)) continue;
      if (graph_[id].is<Input>() && graph_[id].as<Input>().constant &&
          std::ranges::count(std::span(operands_.at(id).strides).first(kept_.size()), 0) == kept_.size()) {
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
    const int64_t needed = ceil_div(element_count(kept_), threads / team_);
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

  /// A gather of whole rows.
  struct Lookup {
    OperandLayout table;  ///< Its last stride is the one that an index counts.
    Strides indices;
  };

  std::string write_fields() {
    std::string rows = writer_.field(cat("Rows<", kept_.size(), ", ", reduced_.size(), '>'), "rows");
    writer_.words({0, 0});
    writer_.slot(Program::Slot::backward);
    writer_.box(kept_);
    writer_.box(reduced_);
    writer_.words({length_, parts_});
    for (const auto& [id, operand] : operands_) fields_[id] = writer_.operand_field(id, operand.strides);
    for (const auto& [id, lookup] : lookups_) {
      const Node& gather = graph_[id];
      writer_.field(cat("Lookup<", gather.dtype, ", ", graph_.operand(gather, 1).dtype, ", ", kept_.size(), '>'),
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
    if (!lookups_.contains(id)) return cat(team, '.', method, '<', access(operands_.at(id)), ">(", fields_.at(id));
    return cat(team, '.', method, '<', access(lookups_.at(id).table), ">(p.lookup", id, ".row_for(", team, ".at())");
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
    return resident_ && is_loaded(id) && std::ranges::count_if(passes_, [&](const Pass& pass) {
                                           return pass.nodes.contains(id);
                                         }) > (sweeps_ ? 0 : 1);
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

  /// The inputs that are read element by element, and then the outputs.
  std::vector<NodeId> plain_operands() const {
    std::set<NodeId> inputs;
    for (const Node& node : graph_.nodes) {
      if (node.is<Gather>()) continue;
      std::ranges::copy_if(node.operands, std::inserter(inputs, inputs.end()),
                           [&](NodeId id) { return graph_[id].is<Input>() && is_loaded(id); });
    }
    std::vector<NodeId> ids(inputs.begin(), inputs.end());
    ids.insert(ids.end(), graph_.outputs.begin(), graph_.outputs.end());
    return ids;
  }

  /// Follows the memory of the largest tensor.
  void choose_axes() {
    const std::vector<NodeId> ids = plain_operands();
    std::vector<Strides> strides;
    strides.reserve(ids.size());
    for (const NodeId id : ids)
      strides.push_back(broadcast_strides(graph_[id].shape, graph_[id].strides, shape_.size()));
    const auto largest = std::ranges::max_element(
        ids, {}, [&](NodeId id) { return extent_of(graph_[id].shape, graph_[id].strides).size(); });
    Axes order = memory_order(shape_, strides[largest - ids.begin()]);
    std::erase_if(order, [&](int64_t axis) { return shape_[axis] == 1; });

    Axes kept;
    Axes reduced;
    for (const int64_t axis : order) (row_shape_[axis] == 1 ? reduced : kept).push_back(axis);
    across_rows_ =
        !kept.empty() && kept.back() == order.back() && std::ranges::none_of(graph_.nodes, &Node::is<Gather>);
    // Positions are counted row-major.
    if (std::ranges::any_of(graph_.nodes,
                            [](const Node& node) { return node.is<Reduce>() && finds_position(node.as<Reduce>()); })) {
      std::ranges::sort(reduced);
    }
    const auto [outer, inner] = coalesce_with_lookups(kept, reduced, std::move(strides));
    kept_ = outer.sizes;
    reduced_ = inner.sizes;
    length_ = element_count(reduced_);
    std::vector<OperandLayout> streamed;
    for (const auto& [id, lookup] : lookups_) streamed.push_back(lookup.table);
    for (size_t i = 0; i < ids.size(); ++i) {
      OperandLayout& operand = operands_[ids[i]] = {&graph_[ids[i]], outer.strides[i]};
      operand.strides.insert(operand.strides.end(), inner.strides[i].begin(), inner.strides[i].end());
      if (graph_[ids[i]].shape == shape_) streamed.push_back(operand);
    }

    int64_t& lane_size = across_rows_ ? kept_.back() : reduced_.back();
    lanes_ = widest_lanes(streamed);
    // A whole tensor of any size gets the same kernel.
    ragged_ = !across_rows_ && reduced_.size() == 1 && (kept.empty() || lane_size % lanes_ != 0);
    if (!ragged_) lanes_ = lanes_dividing(lane_size, lanes_);
    lane_size = ceil_div(lane_size, lanes_);
  }

  /// Merges the kept axes and the reduced ones, and notes the lookups' strides over them.
  std::pair<LoopNest, LoopNest> coalesce_with_lookups(const Axes& kept, const Axes& reduced,
                                                      std::vector<Strides> strides) {
    size_t next = strides.size();
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!graph_[id].is<Gather>()) continue;
      for (const NodeId operand : graph_[id].operands)
        strides.push_back(broadcast_strides(graph_[operand].shape, graph_[operand].strides, shape_.size()));
      int64_t& stride = strides[strides.size() - 2][graph_[id].as<Gather>().axis];
      lookups_[id].table = {&graph_.operand(graph_[id], 0), {std::exchange(stride, 0)}};
    }
    LoopNest outer = coalesce(shape_, kept, strides);
    LoopNest inner = coalesce(shape_, reduced, strides);
    for (auto& [id, lookup] : lookups_) {
      for (const LoopNest* nest : {&inner, &outer})
        lookup.table.strides.insert(lookup.table.strides.begin(), nest->strides[next].begin(),
                                    nest->strides[next].end());
      lookup.indices = outer.strides[next + 1];
      next += 2;
    }
    return {std::move(outer), std::move(inner)};
  }

  void choose_teams(int processors) {
    const int64_t rows = element_count(kept_);
    const int64_t chunks = element_count(reduced_);
    const int64_t resident_threads = int64_t{processors} * 2048;
    const bool several_passes = passes_.size() > 1;
    team_ = power_of_two_above(ceil_div(chunks, chunks_a_thread));
    // Merging costs a short row as much as reading it, so it is shared only while the device is nearly empty.
    const bool is_short = across_rows_ && chunks <= longest_short_row;
    if (across_rows_) {
      const int64_t wanted_threads = is_short ? resident_threads / 4 : resident_threads;
      // Enough neighbouring teams to fill a line of the cache, and members only until the device is full.
      const int64_t neighbours = std::min<int64_t>(power_of_two_above(rows), 16);
      team_ = std::min({team_, usual_threads / neighbours, power_of_two_above(ceil_div(wanted_threads, rows))});
    } else {
      resident_ = several_passes && team_ <= most_threads;
      team_ = std::min(team_, several_passes ? most_threads : usual_threads);
    }
    // Several waves of parts, so that the last, partly empty one costs little.
    if (!several_passes && !is_short)
      parts_ = std::clamp<int64_t>(chunks / (team_ * 4 * chunks_a_thread), 1,
                                   std::max<int64_t>(4 * resident_threads / (rows * team_), 1));
    parts_ = std::min<int64_t>(parts_, 8192);
  }

  /// Of the largest accumulator.
  size_t total_bytes() const {
    size_t bytes = 0;
    for (const Node& node : graph_.nodes) {
      const auto* op = std::get_if<Reduce>(&node.op);
      if (op != nullptr)
        bytes = std::max(bytes, finds_position(*op) ? partial_bytes : size_of(compute_type(op->operand_type)));
    }
    return bytes;
  }

  Program::Grid grid(Phase phase, int64_t team, int64_t parts) const {
    const int64_t rows = element_count(kept_);
    const int64_t threads = std::clamp(power_of_two_above(rows) * team, int64_t{32}, std::max(team, usual_threads));
    return {ceil_div(rows, threads / team),
            parts,
            threads,
            threads * (across_rows_ ? lanes_ : 1) * total_bytes(),
            {phase, std::countr_zero(static_cast<std::uint64_t>(team))}};
  }

  std::string access(const OperandLayout& operand) const {
    return operand.access(kept_.size() - 1 + (across_rows_ ? 0 : reduced_.size()), lanes_);
  }
  std::string row_access(NodeId id) const {
    return operands_.at(id).access(kept_.size() - 1, across_rows_ ? lanes_ : 1);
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
      writer_.line("team.store<", access(operands_.at(id)), ">(", fields_[id], ", chunk, y", id, ");");
    writer_.line("});");

    for (const NodeId id : pass.reductions) {
      writer_.line("team.merge(total", id, ", ", writer_.field("Partial*", cat("partials", id)), ");");
      writer_.workspace(parts_ > 1 ? element_count(row_shape_) * parts_ * partial_bytes : 0);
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
  Shape row_shape_;
  std::vector<int> levels_;  ///< For each node, the passes that must be over before it is known.
  std::vector<Pass> passes_;
  std::map<NodeId, OperandLayout> operands_;
  std::map<NodeId, std::string> fields_;
  std::map<NodeId, Lookup> lookups_;

  Shape kept_;  ///< In chunks, as is `reduced_`.
  Shape reduced_;
  int64_t length_ = 0;
  int64_t lanes_ = 1;
  int64_t team_ = 1;
  int64_t parts_ = 1;
  bool across_rows_ = false;
  bool resident_ = false;
  bool ragged_ = false;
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
