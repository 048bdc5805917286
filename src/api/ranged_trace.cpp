#include "api/ranged_trace.h"

#include <algorithm>
#include <bit>
#include <set>

#include "core/faulting_stream.h"

namespace rabbet::detail {
namespace {

constexpr int64_t largest_exact_bucket = 8;
constexpr int64_t most_step_rows = 4;
constexpr int64_t smallest_cache = 256;

/// Four to an octave, so at most 1.25 times apart, with the powers of two among them.
int64_t bucket_of(int64_t length) {
  if (length <= largest_exact_bucket) return length;
  return round_up(length, static_cast<int64_t>(std::bit_floor(static_cast<std::uint64_t>(length - 1)) / 4));
}

/// A step's attention stops at the length, so room to spare costs it only memory.
int64_t cache_bucket_of(int64_t rows) {
  return std::max(static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(rows))), smallest_cache);
}

/// Whether the caches are attention's keys and values. A layer that took them as its input would work on the spare
/// rows.
bool only_attention_multiplies(const Graph& graph, std::span<const CacheLink> caches) {
  std::vector<bool> is_cached(graph.nodes.size());
  for (const CacheLink& cache : caches) is_cached[graph.outputs[cache.result]] = true;
  bool is_attended_to = false;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (std::ranges::none_of(node.operands, [&](NodeId operand) -> bool { return is_cached[operand]; })) continue;
    const bool multiplies = node.is<MatMul>() || node.is<Attention>();
    if (node.is<Conv>() || node.is<Pool>() || (multiplies && is_cached[node.operands[0]])) return false;
    is_attended_to = is_attended_to || multiplies;
    is_cached[id] = !multiplies && !node.is<Reduce>();
  }
  return is_attended_to;
}

std::string place_in_trace() { return current_label().empty() ? "the function" : cat('\'', current_label(), '\''); }

}  // namespace

RangedTrace::RangedTrace(const std::vector<Tensor>& arguments, const AxisKinds& kinds, bool speculates)
    : id_(next_moment()), speculates_(speculates) {
  std::map<std::pair<AxisKind, int64_t>, size_t> symbols;
  Lengths examples;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Shape& shape = header_of(arguments[i]).shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const AxisKind kind = kinds[i][axis];
      if (kind == AxisKind::fixed || shape[axis] < (kind == AxisKind::cache ? 1 : 2)) continue;
      if (!symbols.try_emplace({kind, shape[axis]}, examples.size()).second) continue;
      examples.push_back(shape[axis]);
      sources_.push_back({i, axis});
    }
  }
  symbols_ = std::make_shared<Symbols>(std::move(examples), place_in_trace);
  for (size_t i = 0; i < arguments.size(); ++i) {
    Sizes& sizes = arguments_.emplace_back(as_sizes(header_of(arguments[i]).shape));
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      if (const auto symbol = symbols.find({kinds[i][axis], sizes[axis].example()}); symbol != symbols.end())
        sizes[axis] = symbols_->size_of(symbol->second);
    }
  }
}

void RangedTrace::guard_sum(const std::array<LengthHints::Axis, 3>& axes) {
  Sizes sizes;
  for (const LengthHints::Axis& one : axes) {
    if (one.argument >= arguments_.size() || one.axis >= arguments_[one.argument].size()) return;
    sizes.push_back(arguments_[one.argument][one.axis]);
  }
  std::ignore = sizes[0] == sizes[1] + sizes[2];
}

void RangedTrace::finish(std::optional<SizedGraph> graph, bool has_assumption) {
  symbols_->freeze();
  has_assumption_ = has_assumption;
  for (size_t symbol = 0; symbol < sources_.size(); ++symbol) {
    if (symbols_->is_free(symbol)) free_.push_back(symbol);
  }
  if (!graph || free_.empty()) return;
  graph_ = std::make_unique<SizedGraph>(*std::move(graph));
  caches_ = find_caches(*graph_);
  attends_ = only_attention_multiplies(graph_->graph, caches_);
  std::set<Polynomial> seen;
  for (const Sizes& shape : graph_->shapes) {
    std::ranges::copy_if(shape, std::back_inserter(extents_),
                         [&](const Size& size) { return size.varies() && seen.insert(size.polynomial()).second; });
  }
  if (caches_.empty()) return;
  const auto& [argument, result, axis] = caches_[0];
  const Polynomial rows = arguments_[argument][axis].polynomial();
  appended_ = result_shape(result)[axis].polynomial() - rows;
  const auto is_plain = [&](const auto& term) { return term.first.empty() || term.first.back() < sources_.size(); };
  for (const size_t symbol : free_) {
    if (rows == Polynomial(1, {symbol}) && std::ranges::all_of(appended_.terms(), is_plain)) cache_symbol_ = symbol;
  }
}

std::optional<RangedTrace::Match> RangedTrace::match(const std::vector<Tensor>& arguments) const {
  Lengths lengths;
  for (const auto& [argument, axis] : sources_) {
    // A trace of its own drops the work that one row does not need.
    lengths.push_back(header_of(arguments[argument]).shape[axis]);
    if (lengths.back() < 2 && cache_symbol_ != lengths.size() - 1 &&
        lengths.back() != arguments_[argument][axis].example())
      return std::nullopt;
  }
  std::optional<Symbols::Numbers> values = symbols_->evaluate(lengths);
  if (!values) return std::nullopt;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto value_of = [&](const Size& size) { return size.at(*values); };
    if (!std::ranges::equal(header_of(arguments[i]).shape, arguments_[i], {}, {}, value_of)) return std::nullopt;
  }
  return Match{std::move(lengths), *std::move(values)};
}

bool RangedTrace::pays(const Match& match, const Target& target) const {
  if (!graph_ || attends_) return true;
  if (!target.is_gpu() && has_large_convolutions(match)) return false;
  if (!caches_.empty()) return true;
  const auto stays_small = [&](size_t symbol) {
    const auto& [argument, axis] = sources_[symbol];
    return std::max(match.lengths[symbol], arguments_[argument][axis].example()) <= largest_exact_bucket;
  };
  if (std::ranges::all_of(free_, stays_small)) return false;
  // Planning a node takes about as long as copying this much.
  const double bytes_a_node = target.is_gpu() ? 0x1p25 : 0x1p18;
  const Graph& graph = graph_->graph;
  double bytes = 0;
  for (const std::vector<NodeId>* ids : {&graph.inputs, &graph.outputs}) {
    for (const NodeId id : *ids) {
      auto own = static_cast<double>(any_varies(graph_->shapes[id]) ? size_of(graph[id].dtype) : 0);
      for (const Size& size : graph_->shapes[id]) own *= static_cast<double>(size.at(match.values));
      bytes += own;
    }
  }
  return bytes < bytes_a_node * graph.size();
}

/// Padding and hiding their borders would take a CPU longer than to trace and plan the whole graph.
bool RangedTrace::has_large_convolutions(const Match& match) const {
  constexpr double products_a_node = 2e6;
  double surplus = -products_a_node * graph_->graph.size();
  for (NodeId id = 0; id < graph_->graph.size(); ++id) {
    const Node& node = graph_->graph[id];
    if (!node.is<Conv>() || !any_varies(graph_->shapes[id])) continue;
    const Node& filter = graph_->graph.operand(node, 1);
    double products = static_cast<double>(filter.size()) / static_cast<double>(std::max<int64_t>(node.shape[1], 1));
    for (const Size& size : graph_->shapes[id]) products *= static_cast<double>(size.at(match.values));
    surplus += products;
  }
  return surplus > 0;
}

int64_t RangedTrace::appended_rows(const Lengths& lengths) const { return appended_.at(lengths).value_or(0); }

bool RangedTrace::is_step(const Lengths& lengths) const {
  return cache_symbol_ && attends_ && appended_rows(lengths) <= most_step_rows;
}

RangedTrace::Lengths RangedTrace::buckets(Lengths lengths) const {
  const int64_t rows = is_step(lengths) ? appended_rows(lengths) : 0;
  for (const size_t symbol : free_) {
    int64_t& length = lengths[symbol];
    length = rows > 0 && symbol == cache_symbol_ ? cache_bucket_of(length + rows) - rows : bucket_of(length);
  }
  return symbols_->completed(std::move(lengths));
}

RangedTrace::Lengths RangedTrace::capacity(Lengths lengths) const {
  constexpr int64_t most_tries = 1024;
  const Lengths ends = buckets(lengths);
  for (const size_t symbol : free_) {
    const auto take = [&](int64_t length) {
      Lengths tried = lengths;
      tried[symbol] = length;
      tried = symbols_->completed(std::move(tried));
      const bool passes = symbols_->evaluate(tried).has_value();
      if (passes) lengths = std::move(tried);
      return passes;
    };
    // A remainder is met within a few steps, and a limit further down by bisection.
    int64_t high = ends[symbol];
    while (high > lengths[symbol] && high > ends[symbol] - most_tries && !take(high)) --high;
    while (high > lengths[symbol]) {
      if (const int64_t middle = high - (high - lengths[symbol]) / 2; !take(middle)) high = middle - 1;
    }
  }
  return lengths;
}

bool RangedTrace::fits(const Symbols::Numbers& values, const Symbols::Numbers& capacity) const {
  return std::ranges::all_of(extents_, [&](const Size& size) { return size.at(values) <= size.at(capacity); });
}

std::vector<FreeAxis> RangedTrace::free_axes(const Lengths& capacity, const std::string& why) const {
  std::vector<FreeAxis> axes;
  for (size_t symbol = 0; symbol < sources_.size(); ++symbol) {
    const std::string pinned_by = symbols_->is_free(symbol) ? why : symbols_->pinned_by(symbol);
    if (symbols_->is_free(symbol) || !pinned_by.empty())
      axes.push_back(
          {sources_[symbol].argument, static_cast<int64_t>(sources_[symbol].axis), capacity[symbol], pinned_by});
  }
  return axes;
}

}  // namespace rabbet::detail
