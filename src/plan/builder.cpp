#include "plan/builder.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <numeric>

#include "plan/autotuner.h"
#include "plan/constants.h"
#include "plan/hazards.h"
#include "plan/memory_planner.h"

namespace rabbet::detail {
namespace {

using Place = Plan::Place;

/// Steps off the main lane run ahead of it or lag behind, so their memory is kept from others for so many more steps.
constexpr size_t lane_slack = 20;

/// What is known about a graph's values before any kernel is chosen.
struct Values {
  Values(Graph optimized, const PlanSettings& settings)
      : graph(std::move(optimized)),
        slices(eliminate_concats(graph, settings.hooks())),
        given(given_nodes(settings)),
        offsets(view_offsets()) {}

  Graph graph;
  ConcatSlices slices;
  std::vector<bool> given;       ///< Those that are ready before a call.
  std::vector<int64_t> offsets;  ///< In bytes, from the first element of each view's root.

 private:
  std::vector<bool> given_nodes(const PlanSettings& settings) const {
    std::vector<bool> ready = graph.constant_nodes();
    std::vector<bool> is_output(graph.nodes.size());
    for (const NodeId output : graph.outputs) is_output[graph.root_of(output)] = true;
    for (NodeId id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      const bool computed = node.role() != Role::source && node.role() != Role::view;
      const auto is_ready = [&](NodeId operand) -> bool { return ready[operand]; };
      if ((computed && (!settings.persistent || is_output[id])) || !std::ranges::all_of(node.operands, is_ready))
        ready[id] = false;
    }
    return ready;
  }

  std::vector<int64_t> view_offsets() const {
    std::vector<int64_t> bytes(graph.nodes.size());
    for (NodeId id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      if (node.role() != Role::view) continue;
      const Node& operand = graph.operand(node, 0);
      const int64_t step = view_layout(node.op, operand.shape, operand.strides).value_or(ViewLayout{}).offset;
      bytes[id] = bytes[node.operands[0]] + step * static_cast<int64_t>(size_of(node.dtype));
    }
    return bytes;
  }
};

/// Gives every value a place: with the caller, among the constants, or in the block.
class Assembler {
 public:
  Assembler(const Values& values, const std::vector<Assignment>& assignments, const PlanSettings& settings,
            std::vector<Passing> passing = {})
      : graph_(values.graph),
        slices_(values.slices),
        given_(values.given),
        offsets_(values.offsets),
        schedule_(schedule_steps(graph_, slices_, assignments, settings)),
        settings_(settings) {
    for (size_t i = 0; i < graph_.inputs.size(); ++i) places_[graph_.inputs[i]] = {Place::Space::caller, i};
    for (const auto& [i, output] : graph_.updates()) {
      const Node& input = graph_[graph_.inputs[i]];
      places_[graph_.outputs[output]] = {Place::Space::caller, i};
      parts_.updates.emplace(i, ValueLayout{input.spec(), input.strides});
    }
    for (const auto& [value, input] : schedule_.in_place) places_[value] = {Place::Space::caller, input};
    for (size_t i = 0; i < graph_.outputs.size() - parts_.updates.size(); ++i) {
      const Node& output = graph_[graph_.outputs[i]];
      places_[graph_.root_of(graph_.outputs[i])] = {Place::Space::caller, graph_.inputs.size() + i};
      parts_.results.push_back({output.spec(), output.strides});
    }
    parts_.passing = std::move(passing);
    for (size_t step = 0; step < schedule_.steps.size(); ++step) describe(step);
    parts_.explanation.workspace_bytes = std::accumulate(workspaces_.begin(), workspaces_.end(), size_t{0});
    place_activations(place_staged());
  }

  Explanation prediction() {
    std::map<NodeId, size_t> constants;
    for (const Assignment* assignment : schedule_.steps) {
      for (const NodeId input : assignment->piece.inputs) {
        if (const NodeId root = graph_.root_of(input); given_[root]) constants[root] = byte_count(graph_[root].spec());
      }
    }
    for (const auto& [root, bytes] : constants) parts_.explanation.constant_bytes += bytes;
    parts_.explanation.predicted = true;
    return std::move(parts_.explanation);
  }

  Plan::Parts parts() {
    const Constants constants(graph_, given_, settings_);
    bool backward = true;
    for (size_t step = 0; step < schedule_.steps.size(); ++step) {
      const Assignment& assignment = *schedule_.steps[step];
      Plan::Task& task = parts_.tasks.emplace_back(assignment.kernel);
      task.lane = static_cast<size_t>(schedule_.lanes[step]);
      task.workspace_offset = std::accumulate(workspaces_.begin(), workspaces_.begin() + task.lane, size_t{0});
      task.is_collective = is_collective(assignment);
      if (task.kernel->host_bytes > 0) parts_.holdings.push_back({task.kernel.get(), task.kernel->host_bytes});
      if (task.lane == 0) task.backward = backward = assignment.kernel->reversible && !backward;
      const std::vector<Packing>& packings = assignment.kernel->packings;
      for (const NodeId input : assignment.piece.inputs) {
        const NodeId root = graph_.root_of(input);
        if (const auto packing = std::ranges::find(packings, task.inputs.size(), &Packing::input);
            packing != packings.end()) {
          task.inputs.push_back(keep(constants.packed(*packing, assignment.piece.inputs, offsets_)));
          continue;
        }
        if (given_[root] && !places_.contains(root)) places_[root] = keep(constants.value(root));
        task.inputs.push_back(places_[root]);  // an empty value has no place, and gets the block's start
        task.inputs.back().offset += offsets_[input];
      }
      for (const NodeId output : assignment.piece.outputs) {
        task.outputs.push_back(places_.at(output));
        task.output_layouts.push_back({graph_[output].spec(), graph_[output].strides});
      }
    }
    if (std::ranges::any_of(parts_.tasks, &Plan::Task::lane)) order_lanes();
    parts_.explanation.device = settings_.device->name();
    return std::move(parts_);
  }

 private:
  void order_lanes() {
    Hazards hazards;
    for (size_t step = 0; step < parts_.tasks.size(); ++step) {
      Plan::Task& task = parts_.tasks[step];
      const Piece& piece = schedule_.steps[step]->piece;
      std::vector<Hazards::Access> accesses;
      const auto touch = [&](const Place& place, NodeId id, bool writes) {
        if (place.space == Place::Space::constant) return;
        const Extent extent = extent_of(graph_[id].shape, graph_[id].strides);
        const auto bytes = static_cast<int64_t>(size_of(graph_[id].dtype));
        accesses.push_back({place.space == Place::Space::block ? 0 : place.index + 2,
                            place.offset + extent.begin * bytes, place.offset + extent.end * bytes, writes});
      };
      for (size_t i = 0; i < task.inputs.size(); ++i) touch(task.inputs[i], piece.inputs[i], false);
      for (size_t i = 0; i < task.outputs.size(); ++i) touch(task.outputs[i], piece.outputs[i], true);
      if (piece.group.anchored_by<Custom>()) accesses.push_back({1, 0, 1, true});  // whatever state they keep
      task.waits = hazards.add(schedule_.lanes[step], accesses);
      for (const size_t earlier : task.waits) parts_.tasks[earlier].is_awaited = true;
    }
  }

  /// They lie first in the block. Returns their bytes.
  size_t place_staged() {
    size_t bytes = 0;
    for (size_t i = 0; i < parts_.passing.size(); ++i) {
      parts_.staged_offsets.push_back(bytes);
      if (parts_.passing[i] != Passing::staged) continue;
      const NodeId id = i < graph_.inputs.size() ? graph_.inputs[i] : graph_.outputs[i - graph_.inputs.size()];
      places_[graph_.root_of(id)] = {.offset = static_cast<int64_t>(bytes)};
      bytes += round_up(byte_count(graph_[id].spec()), Arena::alignment);
    }
    return bytes;
  }

  void place_activations(size_t start) {
    const std::vector<const Assignment*>& steps = schedule_.steps;
    std::vector<size_t> last_reader(graph_.nodes.size());
    std::vector<size_t> held_until(graph_.nodes.size());
    for (size_t step = 0; step < steps.size(); ++step) {
      for (const NodeId input : steps[step]->piece.inputs) {
        const NodeId value = slices_.owner_of(graph_.root_of(input));
        last_reader[value] = step;
        held_until[value] = std::max(held_until[value], step + (schedule_.lanes[step] > Lane::feeder ? lane_slack : 0));
      }
    }
    std::vector<Lifetime> lifetimes;
    std::map<NodeId, size_t> lifetime_of;
    std::map<NodeId, size_t> first_writer;
    for (size_t step = 0; step < steps.size(); ++step) {
      for (const NodeId written : steps[step]->piece.outputs) {
        const NodeId output = slices_.owner_of(written);
        if (places_.contains(output) || lifetime_of.contains(output)) continue;
        const auto can_be_overwritten = [&](NodeId root) {
          return lifetime_of.contains(root) && last_reader[root] == step && held_until[root] == step;
        };
        const NodeId host = output == written ? overwritten_by(*steps[step], output, can_be_overwritten) : no_node;
        if (host != no_node) held_until[host] = SIZE_MAX;  // so that no other output takes it too
        const size_t lead = schedule_.lanes[step] == Lane::feeder ? std::min(step, lane_slack) : 0;
        if (host == no_node) lifetimes.push_back({byte_count(graph_[output].spec()), step - lead});
        lifetime_of[output] = host == no_node ? lifetimes.size() - 1 : lifetime_of[host];
        last_reader[output] = std::max(step, last_reader[output]);
        lifetimes[lifetime_of[output]].last = std::max(step, held_until[output]);
        first_writer[output] = step;
      }
    }
    const MemoryLayout layout = plan_memory(lifetimes);
    for (const auto& [id, lifetime] : lifetime_of) {
      places_[id] = {.offset = static_cast<int64_t>(start + layout.offsets[lifetime])};
      parts_.explanation.steps[first_writer[id]].placements.push_back(
          {start + layout.offsets[lifetime], byte_count(graph_[id].spec()), last_reader[id] - first_writer[id] + 1});
    }
    for (const auto& [part, slice] : slices_.places) {
      places_[part] = places_.at(slice.whole);
      places_[part].offset += slice.byte_offset;
    }
    parts_.explanation.activation_bytes = start + layout.bytes;
  }

  /// The value whose memory a step's output can take over, or no_node. Writing where it just read keeps the working set
  /// smaller, and more of it in the cache.
  NodeId overwritten_by(const Assignment& assignment, NodeId output,
                        const std::function<bool(NodeId)>& can_be_overwritten) const {
    if (!assignment.kernel) return no_node;
    const Piece& piece = assignment.piece;
    const Kernel& kernel = *assignment.kernel;
    const bool takes_any = trains_ && !kernel.replaceable.empty();
    if (!takes_any && output != piece.outputs[0]) return no_node;
    for (const size_t i : takes_any ? kernel.replaceable : kernel.overwritable) {
      const NodeId root = graph_.root_of(piece.inputs[i]);
      const auto readers =
          std::ranges::count(piece.inputs, root, [&](NodeId id) { return slices_.owner_of(graph_.root_of(id)); });
      if (can_be_overwritten(root) && readers == 1 && offsets_[piece.inputs[i]] == 0 &&
          can_take_over(graph_, piece, i, output))
        return root;
    }
    return no_node;
  }

  void describe(size_t place) {
    const Assignment& assignment = *schedule_.steps[place];
    Step& step = parts_.explanation.steps.emplace_back(assignment.step);
    for (const NodeId id : assignment.piece.nodes) {
      const Node& node = graph_[id];
      if (!node.is<Pick>() && node.role() != Role::view) step.operations.emplace_back(name_of(node.op));
      if (!node.label.empty() && !contains(step.labels, node.label)) step.labels.push_back(node.label);
    }
    for (const NodeId id : assignment.piece.inputs) step.inputs.push_back(graph_[id].spec());
    for (const NodeId id : assignment.piece.outputs) step.outputs.push_back(graph_[id].spec());
    step.work = work_of(assignment.piece.group);
    size_t& workspace = workspaces_.at(static_cast<size_t>(schedule_.lanes[place]));
    if (!assignment.kernel) return;
    const size_t wanted = assignment.kernel->workspace_bytes;
    workspace = std::max(workspace, trains_ ? round_up(wanted, Arena::alignment) : wanted);
  }

  Place keep(const Stored& constant) {
    const auto [entry, is_new] = constant_index_.try_emplace(constant.buffer.get(), parts_.constants.size());
    if (is_new) {
      parts_.constants.push_back(constant.buffer);
      parts_.holdings.push_back({constant.buffer.get(), constant.bytes});
    }
    parts_.explanation.constant_bytes += constant.bytes;
    return {Place::Space::constant, entry->second, constant.offset};
  }

  const Graph& graph_;
  const ConcatSlices& slices_;
  const std::vector<bool>& given_;
  const std::vector<int64_t>& offsets_;
  Schedule schedule_;
  const PlanSettings& settings_;
  bool trains_ = graph_.trains();
  std::array<size_t, lane_count> workspaces_{};  ///< Each lane has its own.
  std::map<NodeId, Place> places_;
  std::map<const Buffer*, size_t> constant_index_;
  Plan::Parts parts_;
};

/// Tunes a graph that has its layouts. For a prediction, only the explanation is filled in.
Plan::Parts assemble(Graph graph, const PlanSettings& settings) {
  const Values values(std::move(graph), settings);
  const Partition partition(values.graph, values.given, values.slices, settings.target,
                            settings.options.precision == Precision::tf32);
  std::vector<BufferPtr> constants;  // so that the next plan finds them in the pool
  const std::vector<Assignment> assignments =
      assign_kernels(values.graph, partition, settings, [&](const std::vector<Assignment>& trial) {
        Plan::Parts parts = Assembler(values, trial, settings).parts();
        constants = parts.constants;
        return std::make_unique<Plan>(*settings.device, std::move(parts), false);
      });
  Assembler assembler(values, assignments, settings, settings.passing);
  if (settings.device == nullptr) return {.explanation = assembler.prediction()};
  Plan::Parts parts = assembler.parts();
  // A kernel may read constants before it waits for the kernel ahead of it, so they must be complete.
  if (!parts.constants.empty()) {
    StreamImpl& stream = settings.device->current_stream();
    for (const BufferPtr& constant : parts.constants) constant->read_on(stream);  // another stream may be writing it
    stream.synchronize();
  }
  return parts;
}

Graph optimized(Graph graph, const PlanSettings& settings) {
  for (Node& node : graph.nodes) {
    // A constant that is copied to the device lands aligned.
    if (node.is<Constant>() && &node.as<Constant>().buffer->device() != settings.device) node.alignment = vector_bytes;
  }
  return optimize(std::move(graph), settings.target, settings.options, settings.hooks(), settings.destinations);
}

}  // namespace

PassHooks PlanSettings::hooks() const {
  const auto ask = [this](auto question) {
    return [this, question](const auto&... about) {
      return std::ranges::any_of(providers, [&](const Provider* one) { return (one->*question)(about..., target); });
    };
  };
  return {decompose, ask(&Provider::keeps), ask(&Provider::takes_strided)};
}

std::shared_ptr<const Plan> build_plan(Graph graph, const PlanSettings& settings) {
  const auto start = std::chrono::steady_clock::now();
  settings.device->current_stream().check_not_captured();
  Plan::Parts parts = assemble(optimized(std::move(graph), settings), settings);
  parts.explanation.build_seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return std::make_shared<Plan>(*settings.device, std::move(parts), settings.persistent);
}

std::shared_ptr<const Plan> assemble_plan(const Graph& graph, const PlanSettings& settings) {
  return std::make_shared<Plan>(*settings.device, assemble(graph, settings), settings.persistent);
}

Explanation predict_plan(Graph graph, const PlanSettings& settings) {
  return assemble(optimized(std::move(graph), settings), settings).explanation;
}

}  // namespace rabbet::detail
