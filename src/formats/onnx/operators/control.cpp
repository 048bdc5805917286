// Operators that run subgraphs. In a trace they unroll. Where data decides, or a loop is long, they run between
// segments, and the segments of their subgraphs serve every turn.
#include <algorithm>
#include <limits>
#include <set>

#include "formats/onnx/registry.h"
#include "formats/onnx/walker.h"
#include "rabbet/creation.h"
#include "rabbet/views.h"

namespace rabbet::detail::onnx {
namespace {

/// Past this many nodes, a plan for each turn's work costs more to build than running one plan many times.
constexpr std::size_t most_unrolled_nodes = 2048;

const Graph& subgraph(Call& call, std::string_view name) { return *call.require<std::shared_ptr<const Graph>>(name); }

const Tensor& as_tensor(const Value& value) {
  if (!value.tensor.defined()) fail("its subgraph gives a sequence or an empty optional where a tensor is needed");
  return value.tensor;
}

/// A value that steers a loop never joins a plan's key: each trip count would unroll into a plan of its own.
template <class T>
T steering(const Tensor& value) {
  try {
    return value.item<T>();
  } catch (const NeedsValues&) {
    throw NeedsValues("its number of turns depends on the model's inputs");
  }
}

/// The state of a loop: what each turn hands to the next, and what the turns leave behind to be stacked.
class Turns {
 public:
  /// The body's first `skipped` results are neither.
  Turns(Call& call, std::vector<Value> carried, std::size_t skipped)
      : walker_(call.walker()), body_(subgraph(call, "body")), carried_(std::move(carried)), skipped_(skipped) {
    if (body_.results.size() < skipped + carried_.size())
      fail("its body gives {} results, but should give at least {}", body_.results.size(), skipped + carried_.size());
    trails_.resize(body_.results.size() - skipped - carried_.size());
  }

  std::size_t trail_count() const { return trails_.size(); }

  /// Throws if that many more turns are too many to take, or to unroll.
  void expect(std::size_t more) const {
    walker_.expect_trips(more);
    if (!walker_.is_tracing()) return;
    const std::size_t size = body_.nodes.size() + 1;
    // What it has unrolled so far includes the loops inside it.
    const std::size_t turns = std::max(taken_, (walker_.steps() - first_step_) / size) + more;
    if (turns > most_unrolled_nodes / size && trace_can_be_cut()) throw NeedsValues("it has too many turns to unroll");
    walker_.expect_unrolled(turns, size);
  }

  /// Runs the body on `before`, the carried values and `after`, and gives all its results.
  std::vector<Value> turn(std::vector<Value> before, const std::vector<Value>& after) {
    expect(1);
    walker_.add_trips(1);
    ++taken_;
    for (Value& value : carried_) {
      value.constant = value.constant && walker_.is_tracing();  // or each turn would get a plan of its own
      before.push_back(std::move(value));
    }
    before.insert(before.end(), after.begin(), after.end());
    std::vector<Value> results = walker_.run(body_, std::move(before));
    auto next = results.begin() + static_cast<std::ptrdiff_t>(skipped_);
    for (Value& value : carried_) value = *next++;
    for (Trail& trail : trails_) {
      trail.constant = trail.constant && next->constant;
      trail.items.push_back(as_tensor(*next++));
    }
    return results;
  }

  /// The carried values, and then each trail along its axis, backward where its direction is 1.
  std::vector<Value> finish(const Integers& axes, const Integers& directions) {
    std::vector<Value> results = std::move(carried_);
    for (std::size_t i = 0; i < trails_.size(); ++i) {
      Sequence& items = trails_[i].items;
      if (directions[i] != 0) std::ranges::reverse(items);
      const Port& port = body_.outputs[skipped_ + results.size()];
      results.push_back({items.empty() ? no_items(port, axes[i]) : stack(items, axes[i]), trails_[i].constant});
    }
    return results;
  }

 private:
  struct Trail {
    Sequence items;
    bool constant = true;
  };

  /// Only the body's declaration tells what a turn would have given.
  static Tensor no_items(const Port& port, std::int64_t axis) {
    Shape shape;
    for (const Dimension& dim : port.dims.value_or(std::vector<Dimension>{})) shape.push_back(dim.size.value_or(0));
    shape.insert(shape.begin() + normal_axis(axis, std::ssize(shape) + 1), 0);
    return zeros(shape, port.dtype);
  }

  Walker& walker_;
  const Graph& body_;
  std::vector<Value> carried_;
  std::size_t skipped_;
  std::vector<Trail> trails_;
  std::size_t first_step_ = walker_.steps();
  std::size_t taken_ = 0;
};

std::vector<Value> values_between(Call& call, std::size_t first, std::size_t end) {
  std::vector<Value> values;
  for (std::size_t i = first; i < end; ++i) values.push_back(call.value(i));
  return values;
}

Outputs trace_if(Call& call) {
  const Graph& then_branch = subgraph(call, "then_branch");
  const Graph& else_branch = subgraph(call, "else_branch");
  return call.walker().run(call.input_scalar(0).as<bool>() ? then_branch : else_branch, {});
}

/// Whether a Loop's body decides its condition from the counter or a carried value. If not, every turn gives the same.
bool condition_may_change(const Graph& body) {
  std::set<ValueId> changing(body.parameters.begin(), body.parameters.end());
  changing.erase(body.parameters[1]);
  for (const Node& node : body.nodes) {
    if (std::ranges::any_of(node.reads, [&](ValueId id) { return changing.contains(id); }))
      changing.insert(node.writes.begin(), node.writes.end());
  }
  return changing.contains(body.results[0]);
}

Outputs trace_loop(Call& call) {
  const bool has_condition = call.has_input(1);
  // ONNX's text ignores the body's condition where the node has none, but exporters write `for ... break` that way.
  const bool is_endless = !has_condition && !call.has_input(0);
  const auto most =
      call.has_input(0) ? steering<std::int64_t>(call.input(0)) : std::numeric_limits<std::int64_t>::max();
  Turns turns(call, values_between(call, 2, call.input_count()), 1);
  const Value running{from_host({true}, {}), true};
  bool goes_on = !has_condition || steering<bool>(call.input(1));
  for (std::int64_t turn = 0; goes_on && turn < most; ++turn) {
    const Value condition = turns.turn({{from_host({turn}, {}), call.walker().is_tracing()}, running}, {}).front();
    goes_on = steering<bool>(as_tensor(condition));
    if (turn > 0 || !goes_on || condition_may_change(subgraph(call, "body"))) continue;
    if (is_endless) fail("it has neither a trip count nor a condition, so it would never end");
    turns.expect(most - 1);
  }
  return turns.finish(Integers(turns.trail_count()), Integers(turns.trail_count()));
}

/// An attribute with a number for each of `count` things, all 0 by default.
Integers one_each(Call& call, std::string_view name, std::size_t count) {
  Integers numbers = call.find<Integers>(name).value_or(Integers(count));
  if (numbers.size() != count) fail("{} should hold {} numbers, but holds {}", name, count, numbers.size());
  return numbers;
}

/// `inputs` are the states, and then one tensor for each of `axes` to go along.
std::vector<Value> scan(Call& call, std::vector<Value> inputs, const Integers& axes, const Integers& directions) {
  const std::vector<Value> scanned(inputs.end() - std::ssize(axes), inputs.end());
  inputs.resize(inputs.size() - axes.size());
  const std::int64_t length = as_tensor(scanned[0]).dim(axes[0]);
  for (std::size_t i = 0; i < scanned.size(); ++i) {
    if (as_tensor(scanned[i]).dim(axes[i]) != length) fail("the inputs that it scans differ in length");
  }
  Turns turns(call, std::move(inputs), 0);
  turns.expect(length);
  for (std::int64_t turn = 0; turn < length; ++turn) {
    std::vector<Value> items;
    for (std::size_t i = 0; i < scanned.size(); ++i) {
      const Tensor item = select(scanned[i].tensor, axes[i], directions[i] != 0 ? length - 1 - turn : turn);
      items.push_back({item, scanned[i].constant && call.walker().is_tracing()});
    }
    turns.turn({}, items);
  }
  return turns.finish(one_each(call, "scan_output_axes", turns.trail_count()),
                      one_each(call, "scan_output_directions", turns.trail_count()));
}

std::size_t scanned_count(Call& call, std::size_t inputs) {
  const auto count = call.require<std::int64_t>("num_scan_inputs");
  if (count < 1 || std::cmp_greater(count, inputs))
    fail("num_scan_inputs={} does not fit its {} inputs", count, inputs);
  return count;
}

Outputs trace_scan(Call& call) {
  const std::size_t count = scanned_count(call, call.input_count());
  return scan(call, values_between(call, 0, call.input_count()), one_each(call, "scan_input_axes", count),
              one_each(call, "scan_input_directions", count));
}

/// In opset 8 everything has a batch axis in front.
Outputs trace_batched_scan(Call& call) {
  const std::vector<Value> inputs = values_between(call, 1, call.input_count());
  const std::size_t count = scanned_count(call, inputs.size());
  call.walker().expect_unrolled(as_tensor(inputs[0]).dim(0), 1);
  std::vector<Sequence> rows;
  for (std::int64_t row = 0; row < as_tensor(inputs[0]).dim(0); ++row) {
    std::vector<Value> items;
    items.reserve(inputs.size());
    for (const Value& input : inputs) items.push_back({select(as_tensor(input), 0, row)});
    const std::vector<Value> results =
        scan(call, std::move(items), Integers(count), one_each(call, "directions", count));
    rows.resize(results.size());
    for (std::size_t i = 0; i < results.size(); ++i) rows[i].push_back(as_tensor(results[i]));
  }
  std::vector<Value> results;
  results.reserve(rows.size());
  for (const Sequence& parts : rows) results.push_back({stack(parts)});
  return results;
}

Outputs trace_sequence_map(Call& call) {
  const Graph& body = subgraph(call, "body");
  const std::size_t length = call.sequence(0).size();
  call.walker().add_trips(length);
  std::vector<Sequence> mapped(body.results.size());
  for (std::size_t item = 0; item < length; ++item) {
    std::vector<Value> inputs = values_between(call, 0, call.input_count());
    for (Value& input : inputs) {
      if (!input.sequence) continue;
      if (input.sequence->size() != length) fail("its sequences differ in length");
      input = {(*input.sequence)[item], input.constant};
    }
    const std::vector<Value> results = call.walker().run(body, std::move(inputs));
    for (std::size_t i = 0; i < results.size(); ++i) mapped[i].push_back(as_tensor(results[i]));
  }
  values_between(call, 0, call.input_count());  // an empty sequence uses none of them
  std::vector<Value> results;
  results.reserve(mapped.size());
  for (Sequence& items : mapped) results.push_back(sequence_value(std::move(items), false));
  return results;
}

constexpr Operator control_table[] = {
    {"If", 7, trace_if},
    {"Loop", 7, trace_loop},
    {"Scan", 8, trace_batched_scan},
    {"Scan", 9, trace_scan},
    {"SequenceMap", 17, trace_sequence_map},
};

}  // namespace

Operators control_operators() { return control_table; }

}  // namespace rabbet::detail::onnx
