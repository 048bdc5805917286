#include "ops/operands.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "core/dtypes.h"
#include "core/shapes.h"
#include "core/text.h"

namespace rabbet::test {

using namespace detail;

namespace {

constexpr std::byte poison{0xff};
constexpr int64_t guard_elements = 256;
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
constexpr double infinity = std::numeric_limits<double>::infinity();

/// The first three are the spikes.
std::vector<Value> special_values(DType dtype) {
  std::vector<Value> values;
  if (is_floating(dtype)) {
    const double largest = dtype == DType::f16 ? 65504 : 0x1.fep127;
    for (const double value :
         {not_a_number, infinity, -infinity, 0.0,  -0.0,  1.0,   -1.0,   0.5,     -0.5,    1.5,     2.5,
          -2.5,         2.0,      3.0,       20.0, -20.0, 200.0, -200.0, 0x1p-20, largest, -largest}) {
      values.push_back(to_value(value, dtype));
    }
    return values;
  }
  const int64_t low = lowest_value(dtype).whole;
  const int64_t high = highest_value(dtype).whole;
  const auto bits = static_cast<int64_t>(8 * size_of(dtype));
  constexpr int64_t past_f64 = int64_t{1} << 53;
  for (const int64_t value :
       Shape{low, high, high - 1, low + 1, 0, 1, -1, 2, -2, 3, -3, 7, bits - 1, bits, past_f64, past_f64 + 1}) {
    values.push_back(to_value(value, dtype));
  }
  return values;
}

Value draw(const Values& values, DType dtype, std::mt19937_64& random) {
  const double unit = static_cast<double>(random() >> 11) * 0x1p-53;
  if (dtype == DType::boolean) return {.whole = unit < 0.5 ? 1 : 0};
  const bool whole = values.kind == Values::Kind::whole;
  if (is_floating(dtype) && !whole) return {.real = values.low + unit * (values.high - values.low)};
  const double scale = whole ? 1 : 4;
  const double low = std::max(scale * values.low, to_double(lowest_value(dtype), dtype));
  return to_value(std::floor(low + unit * (scale * values.high + 1 - low)), dtype);
}

/// Calls `visit` with each row-major position and its place in memory, both in bytes.
template <class F>
void for_each_element(const Tensor& tensor, const F& visit) {
  const Shape& shape = tensor.shape();
  const Strides& strides = tensor.strides();
  const auto element = static_cast<int64_t>(size_of(tensor.dtype()));
  const int64_t count = tensor.size();
  const int64_t run = tensor.is_contiguous() ? count : 1;
  Shape index(shape.size());
  int64_t offset = 0;
  for (int64_t position = 0; position < count; position += run) {
    visit(position * element, offset * element, run * element);
    for (size_t axis = shape.size(); axis-- > 0;) {
      offset += strides[axis];
      if (++index[axis] < shape[axis]) break;
      offset -= strides[axis] * shape[axis];
      index[axis] = 0;
    }
  }
}

Axes order_in_memory(size_t rank, Layout layout) {
  Axes order = layout == Layout::nhwc ? channels_last_order(rank) : row_major_order(rank);
  if (layout == Layout::transposed && rank > 1) std::swap(order[rank - 2], order[rank - 1]);
  return order;
}

/// The shape of the row-major block that the view is cut from.
Shape stored_shape(const Shape& shape, Layout layout) {
  Shape stored = permuted(shape, order_in_memory(shape.size(), layout));
  if (shape.empty()) return stored;
  if (layout == Layout::stepped) stored.back() *= 2;
  if (layout == Layout::pitched) stored.back() += 8;
  if (layout == Layout::broadcast) stored.front() = 1;
  return stored;
}

Tensor view_in(const Tensor& buffer, const Shape& shape, Layout layout) {
  const Shape stored = stored_shape(shape, layout);
  const int64_t start = guard_elements + (layout == Layout::misaligned ? 1 : 0);
  Tensor block = reshape(slice(buffer, 0, start, start + element_count(stored)), stored);
  if (shape.empty()) return block;
  switch (layout) {
    case Layout::stepped: return slice(block, -1, {}, {}, 2);
    case Layout::pitched: return slice(block, -1, 0, shape.back());
    case Layout::flipped: return flip(shape.size() > 1 ? flip(block, 0) : block, -1);
    case Layout::broadcast: return broadcast_to(block, shape);
    default: return permute(block, inverse_order(order_in_memory(shape.size(), layout)));
  }
}

const std::byte* address_of(const Tensor& tensor) { return static_cast<const std::byte*>(tensor.data()); }

}  // namespace

std::string to_string(Layout layout) {
  constexpr std::array names{"row-major", "channels-last", "transposed", "stepped",
                             "pitched",   "flipped",       "broadcast",  "misaligned"};
  return names.at(static_cast<size_t>(layout));
}

Array values_of(const Argument& argument, size_t position) {
  using enum Values::Kind;
  const DType dtype = argument.spec.dtype;
  const Values::Kind kind = argument.values.kind;
  const std::vector<Value> specials = special_values(dtype);
  const size_t choices = specials.size();
  const size_t element = size_of(dtype);
  const size_t count = element_count(argument.spec.shape);
  const size_t distinct = element_count(
      argument.layout == Layout::broadcast ? stored_shape(argument.spec.shape, argument.layout) : argument.spec.shape);
  std::mt19937_64 random(position + 1);
  Array array{argument.spec, std::vector<std::byte>(count * element)};
  std::byte* bytes = array.bytes.data();
  for (size_t i = 0; i < count; ++i) {
    Value value = draw(argument.values, dtype, random);
    if (kind == special && i < choices * choices) {
      value = specials[(position == 0 ? i : position == 1 ? i / choices : random()) % choices];
    }
    if (kind == spiked && i % 41 == 17) value = specials[random() % 3];
    if (kind == one_nan && i + 1 == count) value = specials[0];
    if (i >= distinct) value = load_value(dtype, bytes + (i - distinct) * element);
    store_value(dtype, value, bytes + i * element);
  }
  return array;
}

Array download(const Tensor& tensor) {
  const Tensor host = tensor.to(Device::cpu());
  const std::byte* first = address_of(host);
  Array array{host.spec(), std::vector<std::byte>(byte_count(host.spec()))};
  for_each_element(host, [&](int64_t position, int64_t place, int64_t bytes) {
    std::memcpy(&array.bytes[position], first + place, bytes);
  });
  return array;
}

Guarded::Guarded(const Array& values, Layout layout, Device device) {
  const auto& [shape, dtype] = values.spec;
  const TensorSpec whole{{element_count(stored_shape(shape, layout)) + 2 * guard_elements}, dtype};
  const Tensor host = empty(whole.shape, dtype);
  auto* start = static_cast<std::byte*>(host.mutable_data());
  std::memset(start, std::to_integer<int>(poison), byte_count(whole));
  const Tensor view = view_in(host, shape, layout);
  first_byte_ = address_of(view) - start;
  if (!values.bytes.empty()) {
    for_each_element(view, [&](int64_t position, int64_t place, int64_t bytes) {
      std::memcpy(start + first_byte_ + place, &values.bytes[position], bytes);
    });
  }
  buffer_ = host.to(device);
  view_ = view_in(buffer_, shape, layout);
}

Array Guarded::read() const {
  std::vector<std::byte> all = download(buffer_).bytes;
  std::byte* first = all.data() + first_byte_;
  Array array{view_.spec(), std::vector<std::byte>(byte_count(view_.spec()))};
  for_each_element(view_, [&](int64_t position, int64_t place, int64_t bytes) {
    std::memcpy(&array.bytes[position], first + place, bytes);
  });
  for_each_element(view_, [&](int64_t /*position*/, int64_t place, int64_t bytes) {
    std::memset(first + place, std::to_integer<int>(poison), bytes);
  });
  if (all[0] == poison && std::memcmp(all.data(), all.data() + 1, all.size() - 1) == 0) return array;
  const auto stray = std::ranges::find_if(all, [](std::byte byte) { return byte != poison; });
  fail("it wrote outside ", view_.spec(), " with strides ", view_.strides(), ", at byte ", &*stray - first);
}

}  // namespace rabbet::test
