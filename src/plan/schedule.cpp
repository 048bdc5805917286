#include "plan/schedule.h"

#include <algorithm>
#include <array>
#include <set>

#include "plan/builder.h"

namespace rabbet::detail {
namespace {

/// A step with results this small may run at any time.
constexpr size_t negligible_bytes = 64 << 10;
/// The critical path needs a feeder's result within so many steps.
constexpr size_t feeder_lead = 24;

/// It only has to tell long steps from short ones.
double microseconds_of(const Assignment& step) {
  const Work work = work_of(step.piece.group);
  return step.step.winner.microseconds.value_or(2 +
                                                std::max(work.operations / 4e8, static_cast<double>(work.bytes) / 2e6));
}

/// By whether a step takes next to no memory, frees as much as it takes, or neither.
enum class Urgency : std::uint8_t { now, soon, in_turn };

class Scheduler {
 public:
  Scheduler(const Graph& graph, const ConcatSlices& slices, const std::vector<Assignment>& steps)
      : graph_(graph),
        slices_(slices),
        steps_(steps),
        readers_(graph.nodes.size()),
        writers_(graph.nodes.size()),
        before_(steps.size()),
        is_dropped_(steps.size()) {
    std::optional<size_t> last_custom;
    for (size_t i = 0; i < steps.size(); ++i) {
      for (const NodeId value : values_read_by(i)) {
        readers_[value].push_back(i);
        before_[i].insert(writers_[value].begin(), writers_[value].end());
      }
      for (const NodeId output : steps[i].piece.outputs) writers_[slices.owner_of(output)].push_back(i);
      if (!steps[i].piece.group.anchored_by<Custom>()) continue;
      // Ranks must agree on their order, and a caller's kernel may keep state.
      if (last_custom) before_[i].insert(*last_custom);
      last_custom = i;
    }
  }

  /// With `in_place`, a new value goes straight to its input where no later step reads the old one.
  void place_updates(bool in_place) {
    for (const auto& [i, output] : graph_.updates()) {
      const NodeId input = graph_.inputs[i];
      if (graph_[input].size() == 0) continue;
      const NodeId copy = graph_.outputs[output];
      const NodeId value = graph_.root_of(graph_[copy].operands[0]);
      size_t writer = writers_[copy].at(0);
      if (in_place && can_replace(value, input, copy)) {
        is_dropped_[writer] = true;
        std::erase(readers_[value], writer);
        writer = writers_[value][0];
        result_.in_place[value] = i;
      } else if (!in_place) {
        late_.insert(writer);
      }
      for (const size_t reader : readers_[input]) {
        if (reader != writer) before_[writer].insert(reader);
      }
    }
  }

  void keep_order() {
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (!is_dropped_[i]) order_.push_back(i);
    }
  }

  /// A step that frees what it takes runs as soon as it can, as a weight's update does. The others keep their order.
  void release_early() {
    std::vector<std::vector<size_t>> after(steps_.size());
    std::vector<size_t> waiting(steps_.size());
    std::set<std::pair<Urgency, size_t>> ready;
    for (size_t i = 0; i < steps_.size(); ++i) {
      for (const size_t earlier : before_[i]) after[earlier].push_back(i);
      waiting[i] = before_[i].size();
    }
    std::vector<std::vector<size_t>> unread = readers_;
    const auto offer = [&](size_t i) {
      if (waiting[i] > 0 || is_dropped_[i] || late_.contains(i)) return;
      ready.erase({Urgency::in_turn, i});
      ready.emplace(urgency_of(i, unread), i);
    };
    for (size_t i = 0; i < steps_.size(); ++i) offer(i);
    while (!ready.empty()) {
      const size_t i = order_.emplace_back(ready.extract(ready.begin()).value().second);
      for (const NodeId value : values_read_by(i)) {
        std::erase(unread[value], i);
        if (unread[value].size() == 1) offer(unread[value][0]);
      }
      for (const size_t later : after[i]) --waiting[later], offer(later);
    }
    order_.insert(order_.end(), late_.begin(), late_.end());
  }

  Schedule finish(bool has_lanes) && {
    const std::vector<Lane> lanes = has_lanes ? choose_lanes() : std::vector<Lane>(steps_.size());
    for (const size_t i : order_) {
      result_.steps.push_back(&steps_[i]);
      result_.lanes.push_back(lanes[i]);
    }
    return std::move(result_);
  }

 private:
  std::set<NodeId> values_read_by(size_t step) const {
    std::set<NodeId> values;
    for (const NodeId input : steps_[step].piece.inputs) values.insert(slices_.owner_of(graph_.root_of(input)));
    return values;
  }

  bool can_replace(NodeId value, NodeId input, NodeId copy) const {
    const Node& given = graph_[input];
    if (writers_[value].size() != 1 || graph_[value].is<Concat>() || slices_.places.contains(value) ||
        given.alignment < vector_bytes ||
        !same_layout(given.shape, given.strides, graph_.operand(graph_[copy], 0).strides))
      return false;
    const size_t writer = writers_[value][0];
    const Assignment& step = steps_[writer];
    if (!readers_[input].empty() && readers_[input].back() > writer) return false;
    for (size_t i = 0; i < step.piece.inputs.size(); ++i) {
      if (graph_.root_of(step.piece.inputs[i]) != input) continue;
      const bool is_allowed = !step.kernel || contains(step.kernel->replaceable, i) ||
                              (value == step.piece.outputs[0] && contains(step.kernel->overwritable, i));
      const bool is_whole = graph_[step.piece.inputs[i]].size() == given.size();
      if (!is_allowed || !is_whole || !can_take_over(graph_, step.piece, i, value)) return false;
    }
    return true;
  }

  Urgency urgency_of(size_t step, const std::vector<std::vector<size_t>>& unread) const {
    size_t taken = 0;
    size_t freed = 0;
    for (const NodeId output : steps_[step].piece.outputs) {
      if (!readers_[output].empty() || slices_.places.contains(output))
        taken += result_.in_place.contains(output) ? 0 : byte_count(graph_[output].spec());
    }
    for (const NodeId value : values_read_by(step)) {
      if (unread[value].size() == 1 && !writers_[value].empty()) freed += byte_count(graph_[value].spec());
    }
    return taken <= negligible_bytes ? Urgency::now : taken <= freed ? Urgency::soon : Urgency::in_turn;
  }

  std::vector<Lane> choose_lanes() const {
    std::vector<double> end(steps_.size());
    const auto latest_before = [&](size_t i) {
      return std::ranges::max_element(before_[i], {}, [&](size_t earlier) { return end[earlier]; });
    };
    const auto start_of = [&](size_t i) { return before_[i].empty() ? 0 : end[*latest_before(i)]; };
    for (const size_t i : order_) end[i] = start_of(i) + microseconds_of(steps_[i]);
    std::vector<Lane> lanes(steps_.size(), Lane::side);
    for (size_t i = std::ranges::max_element(end) - end.begin();; i = *latest_before(i)) {
      lanes[i] = Lane::main;
      if (before_[i].empty()) break;
    }

    std::vector<size_t> needed_at(steps_.size(), SIZE_MAX);
    for (size_t place = order_.size(); place-- > 0;) {
      const size_t i = order_[place];
      if (lanes[i] == Lane::main) needed_at[i] = place;
      if (lanes[i] != Lane::main && needed_at[i] <= place + feeder_lead) lanes[i] = Lane::feeder;
      if (is_collective(steps_[i])) lanes[i] = Lane::collective;
      for (const size_t earlier : before_[i]) needed_at[earlier] = std::min(needed_at[earlier], needed_at[i]);
    }

    std::array<double, lane_count> free_at{};
    const auto free = [&](Lane lane) -> double& { return free_at.at(static_cast<size_t>(lane)); };
    for (const size_t i : order_) {
      const auto start_in = [&](Lane lane) {
        const bool follows = !before_[i].empty() && lanes[*latest_before(i)] == lane;
        return std::pair(std::max(start_of(i), free(lane)), !follows);
      };
      if (lanes[i] == Lane::side && start_in(Lane::other_side) < start_in(Lane::side)) lanes[i] = Lane::other_side;
      free(lanes[i]) = end[i] = start_in(lanes[i]).first + microseconds_of(steps_[i]);
    }
    return lanes;
  }

  const Graph& graph_;
  const ConcatSlices& slices_;
  const std::vector<Assignment>& steps_;
  std::vector<std::vector<size_t>> readers_;  ///< By value, in order.
  std::vector<std::vector<size_t>> writers_;
  std::vector<std::set<size_t>> before_;  ///< The steps that each waits for.
  std::vector<bool> is_dropped_;
  std::set<size_t> late_;
  std::vector<size_t> order_;
  Schedule result_;
};

}  // namespace

bool is_collective(const Assignment& step) {
  const Group& group = step.piece.group;
  return group.anchored_by<Custom>() && group.anchor()->as<Custom>().routine->is_collective;
}

bool can_take_over(const Graph& graph, const Piece& piece, size_t input, NodeId output) {
  const Node& read = graph[piece.inputs[input]];
  const Node& written = graph[output];
  const NodeId root = graph.root_of(piece.inputs[input]);
  return read.shape == written.shape && size_of(read.dtype) == size_of(written.dtype) &&
         same_layout(written.shape, read.strides, written.strides) &&
         std::ranges::count(piece.inputs, root, [&](NodeId id) { return graph.root_of(id); }) == 1;
}

Schedule schedule_steps(const Graph& graph, const ConcatSlices& slices, const std::vector<Assignment>& assignments,
                        const PlanSettings& settings) {
  Scheduler scheduler(graph, slices, assignments);
  // The CPU, and a FiniteCheck, stop at the step that fails. No argument may have changed by then.
  const bool runs_through = settings.target.is_gpu() && settings.fuse;
  scheduler.place_updates(runs_through);
  const bool reorders = graph.trains() && settings.fuse && !assignments.empty();
  reorders ? scheduler.release_early() : scheduler.keep_order();
  return std::move(scheduler).finish(reorders && runs_through && settings.persistent);
}

}  // namespace rabbet::detail
