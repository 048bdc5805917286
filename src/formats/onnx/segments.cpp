#include "formats/onnx/segments.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <random>
#include <span>

#include "formats/onnx/registry.h"
#include "rabbet/creation.h"

namespace rabbet::detail::onnx {
namespace {

/// A value that has had more contents than this, such as a loop's counter, leaves the key again.
constexpr std::size_t most_variants = 16;
constexpr std::int64_t longest_carried = std::int64_t{1} << 40;

/// A value that a segment leaves to those after it.
struct Handover {
  ValueId id;
  Value known;              ///< If it needs none of the plan's results: a list of sizes, say, or an empty optional.
  std::size_t results = 0;  ///< How many of them it takes.
  bool is_sequence = false;
  /// The elements of `known` that follow a length. Each is the first size of one of those results, which are empty.
  std::vector<std::size_t> lengths;
};

/// What tracing a segment finds out besides its plan.
struct Ending {
  std::size_t end = 0;
  std::vector<Handover> handovers;
  std::size_t trips = 0;  ///< Of the loops that it unrolls, which count each time it runs.
};

/// Thrown out of a trace when its site has come to key on more values.
struct KeyHasGrown : std::exception {};

std::string contents_of(const Tensor& tensor) {
  std::string bytes(tensor.size() * size_of(tensor.dtype()), '\0');
  tensor.to_bytes(std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

/// A CPU tensor that no caller can write.
Tensor holding(std::string_view contents, const TensorSpec& spec) {
  return from_bytes(std::as_bytes(std::span(contents)), spec.shape, spec.dtype);
}

bool is_short_constant(const Value& value) {
  return value.constant && value.tensor.defined() && product_of(followed_shape(value.tensor)) <= longest_shape_list;
}

/// A size travels between traces as that of an empty tensor, so that each can follow it.
Tensor carrier_of(const Size& length) { return expand_to(zeros({}, DType::u8), {length, 0}); }

/// Of a short list of integers.
Handover hand_over_sizes(ValueId id, const Tensor& list, std::vector<Tensor>& results) {
  if (list.dtype() != DType::i64 || !holds_lengths(list)) return {id, {holding(contents_of(list), list.spec()), true}};
  const Sizes sizes = sizes_in(list);
  Handover handover{id, {from_host(examples_of(sizes), list.shape()), true}};
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i].varies() && sizes[i] > 0 && sizes[i] < longest_carried) {
      handover.lengths.push_back(i);
      results.push_back(carrier_of(sizes[i]));
    } else {
      sizes[i].pinned();
    }
  }
  handover.results = handover.lengths.size();
  return handover;
}

/// Adds what the plan has to compute of a traced value to `results`.
Handover hand_over(ValueId id, const Value& value, std::vector<Tensor>& results) {
  if (value.sequence) {
    results.insert(results.end(), value.sequence->begin(), value.sequence->end());
    return {id, {}, value.sequence->size(), true};
  }
  if (!value.tensor.defined()) return {id, value};
  if (is_short_constant(value) && !is_floating(value.tensor.dtype())) return hand_over_sizes(id, value.tensor, results);
  results.push_back(value.tensor);
  return {id, {}, 1};
}

}  // namespace

bool Site::is_keyed(ValueId id) const {
  const std::scoped_lock lock(mutex_);
  const auto seen = seen_.find(id);
  return seen != seen_.end() && seen->second.size() <= most_variants;
}

bool Site::key_on(const std::vector<ValueId>& ids) {
  const std::scoped_lock lock(mutex_);
  const auto is_restless = [&](ValueId id) { return seen_.contains(id) && seen_[id].size() > most_variants; };
  if (ids.empty() || std::ranges::any_of(ids, is_restless)) return false;
  for (const ValueId id : ids) seen_.try_emplace(id);
  return true;
}

void Site::count(ValueId id, const std::string& contents) {
  const std::scoped_lock lock(mutex_);
  seen_[id].insert(contents);
}

std::vector<std::size_t> Site::changing_elements(ValueId id, const Integers& sizes) {
  const std::scoped_lock lock(mutex_);
  auto& first = first_sizes_.try_emplace({id, sizes.size()}, sizes.begin(), sizes.end()).first->second;
  std::vector<std::size_t> changing;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (first[i] != sizes[i]) first[i].reset();
    if (!first[i] && sizes[i] > 0 && sizes[i] < longest_carried) changing.push_back(i);
  }
  return changing;
}

Sites::InGraph::InGraph(const ModelImpl& model, const Graph& graph) {
  std::set<ValueId> live;
  const auto read = [&](const std::vector<ValueId>& ids, std::size_t reader) {
    for (const ValueId id : ids) {
      if (id != no_value && !model.sources[id].is_fixed() && last_readers.emplace(id, reader).second) live.insert(id);
    }
  };
  read(graph.results, graph.nodes.size());
  for (std::size_t i = graph.nodes.size(); i-- > 0;) {
    for (const ValueId id : graph.nodes[i].writes) live.erase(id);
    read(graph.nodes[i].reads, i);
  }
  sites.try_emplace(0, std::vector(live.begin(), live.end()));
}

/// A new site starts from the one before it, so that it costs only the nodes between them.
Site& Sites::at(const ModelImpl& model, const Graph& graph, std::size_t start) {
  const std::scoped_lock lock(mutex_);
  InGraph& known = graphs_.try_emplace(&graph, model, graph).first->second;
  auto& [earlier_start, earlier] = *std::prev(known.sites.upper_bound(start));
  if (earlier_start == start) return earlier;
  std::vector<ValueId> live = earlier.live();
  for (std::size_t i = earlier_start; i < start; ++i)
    live.insert(live.end(), graph.nodes[i].writes.begin(), graph.nodes[i].writes.end());
  std::erase_if(live, [&](ValueId id) {
    const auto reader = known.last_readers.find(id);
    return reader == known.last_readers.end() || reader->second < start;
  });
  std::ranges::sort(live);
  return known.sites.try_emplace(start, std::move(live)).first->second;
}

std::uint64_t Sites::next_seed(const Node& node, std::optional<std::uint64_t> stated) {
  // Processes that were forked from one must not share their noise.
  if (!stated) return std::uint64_t{std::random_device()()} << 32 | std::random_device()();
  const std::scoped_lock lock(mutex_);
  return *stated << 32 ^ runs_[&node]++;
}

/// A site's live values, by how they enter a segment. Sequences stay outside, since a loop's may grow at every turn.
struct SegmentWalker::Inputs {
  struct Known {
    ValueId id;
    TensorSpec spec;
    std::string contents;
    bool was_read;  ///< From data, as opposed to decided by shapes.
    /// The elements that are 0 in `contents`, and come as carriers after all other arguments.
    std::vector<std::size_t> lengths;
  };

  std::string key;
  std::vector<Known> known;
  std::vector<ValueId> empty_optionals;
  std::vector<ValueId> argument_ids;
  std::vector<Tensor> arguments;
};

SegmentWalker::Inputs SegmentWalker::gather_inputs(Site& site) {
  Inputs inputs;
  std::vector<Tensor> carriers;
  for (const ValueId id : site.live()) {
    const Value& value = get(id);
    const Tensor& tensor = value.tensor;
    if (!tensor.defined()) {
      inputs.key += value.sequence ? 's' : 'e';
      if (!value.sequence) inputs.empty_optionals.push_back(id);
    } else if (is_short_constant(value) || (tensor.size() <= longest_shape_list && site.is_keyed(id))) {
      Inputs::Known& known = inputs.known.emplace_back(id, tensor.spec(), contents_of(tensor), !value.constant);
      if (value.constant && tensor.dtype() == DType::i64) {
        const Integers sizes = tensor.to_vector<std::int64_t>();
        known.lengths = site.changing_elements(id, sizes);
        for (const std::size_t i : known.lengths) {
          carriers.push_back(empty({sizes[i], 0}, DType::u8));
          std::fill_n(&known.contents[i * sizeof sizes[i]], sizeof sizes[i], '\0');
        }
      }
      inputs.key += fmt::format("k{}{}{}", to_string(known.spec), known.contents, fmt::join(known.lengths, ","));
    } else {
      inputs.key += 'a';
      inputs.argument_ids.push_back(id);
      inputs.arguments.push_back(tensor);
    }
  }
  inputs.arguments.insert(inputs.arguments.end(), carriers.begin(), carriers.end());
  return inputs;
}

SegmentedCall::Segment SegmentWalker::trace_segment(const Graph& graph, std::size_t start, Site& site,
                                                    const Inputs& inputs, const std::vector<Tensor>& arguments) const {
  Walker tracer(model());
  for (std::size_t i = 0; i < inputs.argument_ids.size(); ++i) tracer.set(inputs.argument_ids[i], {arguments[i]});
  for (const ValueId id : inputs.empty_optionals) tracer.set(id, {{}, true});
  auto carrier = arguments.begin() + std::ssize(inputs.argument_ids);
  for (const Inputs::Known& known : inputs.known) {
    Tensor tensor = holding(known.contents, known.spec);
    if (!known.lengths.empty()) {
      Sizes sizes = sizes_in(tensor);
      for (const std::size_t i : known.lengths) sizes[i] = followed_dim(*carrier++, 0);
      tensor = tensor_of(sizes, known.spec.shape);
    }
    tracer.set(known.id, {std::move(tensor), true});
    if (known.was_read) site.count(known.id, known.contents);
  }

  Ending ending{start};
  try {
    for (; ending.end < graph.nodes.size(); ++ending.end) {
      tracer.step(graph.nodes[ending.end]);
      ending.trips = tracer.trips();
    }
  } catch (const NeedsValues& need) {
    std::vector<ValueId> ids;
    for (const std::size_t argument : need.arguments) ids.push_back(inputs.argument_ids[argument]);
    if (site.key_on(ids)) throw KeyHasGrown();
  }

  std::vector<Tensor> results;
  for (std::size_t i = start; i < ending.end; ++i) {
    for (const ValueId id : graph.nodes[i].writes) {
      if (tracer.has(id)) ending.handovers.push_back(hand_over(id, tracer.get(id), results));
    }
  }
  return {std::move(results), std::make_shared<const Ending>(std::move(ending))};
}

std::size_t SegmentWalker::run_segment(const Graph& graph, std::size_t start) {
  Site& site = sites_.at(model(), graph, start);
  SegmentedCall::Segment segment;
  while (!segment.notes) {
    const Inputs inputs = gather_inputs(site);
    for (const Inputs::Known& known : inputs.known) {
      if (!known.was_read || !segmented_.explains()) continue;
      const LabelScope label{std::string(model().sources[known.id].name)};
      segmented_.note_host_step("read", "to choose the next plan", {known.spec}, {known.spec});
    }
    try {
      segment = segmented_.run_segment(&site, inputs.key, inputs.arguments, [&](const std::vector<Tensor>& arguments) {
        return trace_segment(graph, start, site, inputs, arguments);
      });
    } catch (const KeyHasGrown&) {
      continue;
    }
  }

  const auto& ending = *static_cast<const Ending*>(segment.notes.get());
  add_trips(ending.trips);
  for (std::size_t i = start; i < ending.end; ++i) release_after(graph.nodes[i]);
  auto next = segment.results.begin();
  for (const Handover& handover : ending.handovers) {
    const auto first = std::exchange(next, next + static_cast<std::ptrdiff_t>(handover.results));
    if (handover.is_sequence) {
      set(handover.id, sequence_value({first, next}, false));
    } else if (!handover.lengths.empty()) {
      Integers sizes = handover.known.tensor.to_vector<std::int64_t>();
      auto carrier = first;
      for (const std::size_t i : handover.lengths) sizes[i] = carrier++->dim(0);
      set(handover.id, {from_host(sizes, handover.known.tensor.shape()), true});
    } else {
      set(handover.id, first == next ? handover.known : Value{*first});
    }
  }
  return ending.end;
}

void SegmentWalker::run_alone(const Node& node) {
  if (segmented_.explains()) {
    std::vector<TensorSpec> inputs;
    for (const ValueId id : std::span(node.reads).first(node.inputs.size())) {
      if (const Tensor& tensor = get(id).tensor; tensor.defined()) inputs.push_back(tensor.spec());
    }
    const LabelScope label{std::string(node.label())};
    const Operator& row = *find_operator(node, node.opset);
    const char* const why = row.on_host     ? "entirely"
                            : row.is_random ? "to choose its seed"
                                            : "to decide its shapes or branches";
    segmented_.note_host_step(node.type, why, std::move(inputs), {});
  }
  step(node);
}

void SegmentWalker::run_nodes(const Graph& graph) {
  for (std::size_t position = 0; position < graph.nodes.size();) {
    const std::size_t end = run_segment(graph, position);
    if (end == position) run_alone(graph.nodes[position]);
    position = std::max(end, position + 1);
  }
}

}  // namespace rabbet::detail::onnx
