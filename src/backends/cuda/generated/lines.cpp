// Sets up the kernels that work along one axis: device/scan.cuh and device/sort.cuh.
#include <algorithm>
#include <bit>
#include <cstdlib>

#include "backends/cuda/generated/generate.h"

namespace rabbet::detail::cuda {
namespace {

/// The lines of a group's input and output.
struct Lines {
  const Group& group;
  const Node& in;
  const Node& out;
  int64_t axis;
  int64_t length;
  int64_t count;
  LoopNest others;

  Lines(const Group& of, int64_t along)
      : group(of), in(of.input(0)), out(of.output(0)), axis(along), length(in.shape[along]), count(in.size() / length) {
    Axes order = memory_order(in.shape, in.strides);
    std::erase(order, axis);
    others = coalesce(in.shape, order, {in.strides, out.strides});
  }

  /// With the members that both kernels have.
  std::string declare(Writer& writer, const std::string& type, Writer::Members members) const {
    members.insert(members.end(), {{"lines", writer.space(others.sizes)},
                                   {"in", writer.operand(group.graph.inputs[0], others.strides[0])},
                                   {"out", writer.operand(group.graph.outputs[0], others.strides[1])},
                                   {"in_step", writer.integer(in.strides[axis])},
                                   {"out_step", writer.integer(out.strides[axis])},
                                   {"length", writer.integer(length)}});
    return writer.object(type, "kernel", members);
  }
};

}  // namespace

KernelSpec generate_scan(const Group& group, int processors) {
  const Lines lines(group, group.anchor()->as<Scan>().axis);
  const bool by_threads = lines.length <= 32 || (std::abs(lines.in.strides[lines.axis]) != 1 && lines.count >= 4096);
  const int64_t wanted_parts = by_threads ? 1 : ceil_div(int64_t{16} * processors, lines.count);
  const int64_t part_length = round_up(ceil_div(lines.length, wanted_parts), int64_t{4} * scan_tile);
  const int64_t parts = ceil_div(lines.length, part_length);

  Writer writer(group);
  const std::string scan =
      lines.declare(writer, instance("Scan", lines.in.dtype, lines.out.dtype, lines.others.sizes.size()),
                    {{"totals_only", writer.patched("i64", ParamPatch::grid_value)},
                     {"part_length", writer.integer(part_length)},
                     {"part_totals", writer.workspace(parts > 1 ? lines.count * parts * sizeof(double) : 0)}});
  writer.line(scan, by_threads ? ".by_threads();" : ".by_blocks();");

  std::vector<KernelSpec::Grid> launches;
  if (parts > 1) launches.push_back({lines.count, parts, scan_threads, 0, {1}});
  launches.push_back({by_threads ? ceil_div(lines.count, scan_threads) : lines.count, parts, scan_threads, 0, {0}});
  return writer.finish({"generated/device/scan.cuh"}, {scan_threads}, std::move(launches));
}

KernelSpec generate_sort(const Group& group) {
  const auto& op = group.anchor()->as<ArgSort>();
  const Lines lines(group, op.axis);
  if (lines.length >= int64_t{1} << 32) fail("the axis has 2^32 elements or more");
  const auto padded_bits = static_cast<int64_t>(std::bit_width(static_cast<std::uint64_t>(lines.length - 1)));
  const int64_t padded = int64_t{1} << padded_bits;

  Writer writer(group);
  const size_t entry_bytes = 2 * std::max<size_t>(size_of(lines.in.dtype), 4);
  const std::string sort =
      lines.declare(writer, instance("Sort", lines.in.dtype, lines.others.sizes.size(), op.descending),
                    {{"run", writer.patched("i64", ParamPatch::grid_value, 0)},
                     {"distance", writer.patched("i64", ParamPatch::grid_value, 1)},
                     {"padded_bits", writer.integer(padded_bits)},
                     {"entries", writer.workspace(padded > sort_tile ? lines.count * padded * entry_bytes : 0)}});
  writer.line(sort, "();");

  const int64_t blocks = ceil_div(lines.count * padded, sort_tile);
  std::vector<KernelSpec::Grid> launches{{blocks, 1, sort_threads, 0, {0, 0}}};
  for (int64_t run = int64_t{2} * sort_tile; run <= padded; run *= 2) {
    for (int64_t distance = run / 2; distance >= sort_tile / 2; distance /= 2)
      launches.push_back({blocks, 1, sort_threads, 0, {run, distance}});
  }
  return writer.finish({"generated/device/sort.cuh"}, {sort_threads}, std::move(launches));
}

}  // namespace rabbet::detail::cuda
