// Sequences and optionals. They only hold tensors, so no plan ever sees them.

#include "formats/onnx/operators/common.h"
#include "formats/onnx/walker.h"

namespace rabbet::detail::onnx {
namespace {

Outputs as_sequence(const Call& call, Sequence items) { return sequence_value(std::move(items), call.all_constant()); }

/// From the front. `past_the_end` allows the place after the last item, and is the default if it does.
std::int64_t position_in(Call& call, std::size_t index, bool past_the_end) {
  const std::int64_t length = std::ssize(call.sequence(0));
  const std::int64_t last = past_the_end ? length : length - 1;
  const std::int64_t position = call.has_input(index) ? input_integer(call, index) : last;
  if (position < -length || position > last) fail("position {} is out of range for a sequence of {}", position, length);
  return position < 0 ? position + length : position;
}

Outputs trace_empty(Call& call) {
  call.ignore("dtype");
  return as_sequence(call, {});
}

Outputs trace_construct(Call& call) { return as_sequence(call, call.inputs()); }

Outputs trace_insert(Call& call) {
  Sequence items = call.sequence(0);
  items.insert(items.begin() + position_in(call, 2, true), call.input(1));
  return as_sequence(call, std::move(items));
}

Outputs trace_erase(Call& call) {
  Sequence items = call.sequence(0);
  items.erase(items.begin() + position_in(call, 1, false));
  return as_sequence(call, std::move(items));
}

Outputs trace_at(Call& call) {
  if (!call.has_input(1)) fail("input 1 is missing");
  return call.sequence(0)[position_in(call, 1, false)];
}

Outputs trace_length(Call& call) { return from_host({std::int64_t{std::ssize(call.sequence(0))}}, {}); }

Outputs trace_split_to_sequence(Call& call) {
  const Tensor& x = call.input(0);
  const std::int64_t axis = call.integer("axis", 0);
  const bool keeps_axis = call.flag("keepdims", true) || call.has_input(1);
  Integers sizes = call.has_input(1) ? call.input_integers(1) : Integers{1};
  if (!call.has_input(1) || call.input(1).rank() == 0) {
    const std::int64_t part = sizes.front();
    if (part < 1) fail("its parts must have a size of at least 1, not {}", part);
    call.walker().expect_unrolled(x.dim(axis) / part, 1);
    sizes.assign(x.dim(axis) / part, part);
    if (x.dim(axis) % part != 0) sizes.push_back(x.dim(axis) % part);
  }
  Sequence parts = split(x, sizes, axis);
  if (!keeps_axis) {
    for (Tensor& part : parts) part = squeeze(part, axis);
  }
  return as_sequence(call, std::move(parts));
}

Outputs trace_concat_from_sequence(Call& call) {
  const auto axis = call.require<std::int64_t>("axis");
  return call.flag("new_axis") ? stack(call.sequence(0), axis) : concat(call.sequence(0), axis);
}

Outputs trace_optional(Call& call) {
  call.ignore("type");
  return call.value(0);
}

Outputs trace_has_element(Call& call) { return from_host({call.value(0).is_present()}, {}); }

Outputs trace_get_element(Call& call) {
  if (!call.value(0).is_present()) fail("the optional is empty");
  return call.value(0);
}

Outputs trace_identity(Call& call) {
  if (call.input_count() == 0) fail("input 0 is missing");
  return call.value(0);
}

constexpr Operator sequence_table[] = {
    {"ConcatFromSequence", 11, trace_concat_from_sequence},
    {"Identity", 7, trace_identity},
    {"Optional", 15, trace_optional},
    {"OptionalGetElement", 15, trace_get_element},
    {.type = "OptionalHasElement", .since = 15, .trace = trace_has_element, .reads_values = false},
    {"SequenceAt", 11, trace_at},
    {"SequenceConstruct", 11, trace_construct},
    {"SequenceEmpty", 11, trace_empty},
    {"SequenceErase", 11, trace_erase},
    {"SequenceInsert", 11, trace_insert},
    {.type = "SequenceLength", .since = 11, .trace = trace_length, .reads_values = false},
    {"SplitToSequence", 11, trace_split_to_sequence},
};

}  // namespace

Operators sequence_operators() { return sequence_table; }

}  // namespace rabbet::detail::onnx
