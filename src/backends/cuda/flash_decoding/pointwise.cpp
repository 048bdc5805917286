#include "backends/cuda/flash_decoding/pointwise.h"

#include "backends/cuda/flash_decoding/device/sizes.h"

namespace rabbet::detail::cuda {
namespace {

using Coordinates = std::vector<std::string>;

std::span<const NodeId> sources_of(const Node& node) {
  return node.is<Append>() ? std::span(node.operands).subspan(1, 1) : node.operands;
}

/// A node that is read twice is computed twice.
bool fits(const Graph& graph, NodeId id, int& budget) {
  const Node& node = graph[id];
  const bool is_known = node.role() == Role::source || node.role() == Role::view || node.is<Elementwise>() ||
                        node.is<Concat>() || node.is<Append>();
  --budget;
  return is_known && budget >= 0 &&
         std::ranges::all_of(sources_of(node), [&](NodeId operand) { return fits(graph, operand, budget); });
}

/// Each run of axes is mapped alone, so the source names no size that the reshape leaves as it is.
Coordinates before_reshape(const Coordinates& at, const Shape& after, const Shape& before) {
  Coordinates source(before.size(), "0");
  size_t from = 0;
  for (size_t to = 0; to < after.size(); ++to) {
    if (after[to] == 1) continue;
    while (before[from] == 1) ++from;
    std::string position = at[to];
    const size_t first = from;
    int64_t covered = before[from++];
    for (int64_t count = after[to]; count != covered;) {
      if (covered < count) {
        covered *= before[from++];
      } else {
        count *= after[++to];
        position = cat('(', position, " * ", after[to], " + ", at[to], ')');
      }
    }
    for (size_t axis = from - 1; axis > first; --axis) {
      source[axis] = cat(position, " % ", before[axis]);
      position = cat(position, " / ", before[axis]);
    }
    source[first] = position;
  }
  return source;
}

}  // namespace

bool is_pointwise(const Graph& graph, NodeId value) {
  int budget = decoding_most_nodes;
  return fits(graph, value, budget);
}

std::string PointwiseWriter::element(NodeId value, Coordinates at) const {
  const Node& node = graph_[value];
  if (node.is_immediate()) return Writer::value(value);
  at.erase(at.begin(), at.end() - std::ssize(node.shape));
  for (size_t axis = 0; axis < at.size(); ++axis) {
    if (node.shape[axis] == 1) at[axis] = "0";
  }
  return cat("node", value, "(read", at.empty() ? "" : ", ", join(at, ", "), ')');
}

void PointwiseWriter::declare(NodeId value) {
  const Node& node = graph_[value];
  if (node.is_immediate() || !declared_.insert(value).second) return;
  for (const NodeId operand : sources_of(node)) declare(operand);
  Coordinates at;
  for (size_t axis = 0; axis < node.shape.size(); ++axis) at.push_back(cat('c', axis));
  writer_.line("const auto node", value, " = [&](auto& read", at.empty() ? "" : ", Index ", join(at, ", Index "),
               ") {");
  writer_.define(value, formula(value, at));
  writer_.line("return ", Writer::value(value), ';');
  writer_.line("};");
}

std::string PointwiseWriter::formula(NodeId id, Coordinates at) {
  const Node& node = graph_[id];
  if (node.is<Input>()) {
    const std::string tensor = writer_.operand(id, node.strides);
    return at.empty() ? cat("read(", tensor, ')') : cat("read(", tensor, ".address({", join(at, ", "), "}))");
  }
  if (node.is<Elementwise>()) {
    for (const NodeId operand : std::set(node.operands.begin(), node.operands.end())) {
      if (!graph_[operand].is_immediate())
        writer_.line("const auto ", Writer::value(operand), " = ", element(operand, at), ';');
    }
    return writer_.formula(id);
  }
  if (const auto* concat = std::get_if<Concat>(&node.op)) {
    // Every part is loaded, so that no branch holds the loads up.
    const std::string place = at[concat->axis];
    std::string choice;
    int64_t start = 0;
    for (const NodeId part : node.operands) {
      const int64_t size = graph_[part].shape[concat->axis];
      at[concat->axis] = cat("min(max(", place, " - ", start, ", Index(0)), Index(", size - 1, "))");
      writer_.line("const auto part", start, " = ", element(part, at), ';');
      choice = start == 0 ? "part0" : cat(place, " >= ", start, " ? part", start, " : ", choice);
      start += size;
    }
    return choice;
  }
  if (node.is<Reshape>()) at = before_reshape(at, node.shape, graph_.operand(node, 0).shape);
  if (const auto* permute = std::get_if<Permute>(&node.op)) at = permuted(at, inverse_order(permute->order));
  if (const auto* slice = std::get_if<Slice>(&node.op))
    at[slice->axis] = cat(slice->start, " + ", slice->step, " * ", at[slice->axis]);
  return element(sources_of(node)[0], at);
}

}  // namespace rabbet::detail::cuda
