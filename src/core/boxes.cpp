#include "core/boxes.h"

#include <array>
#include <cstring>

#include "core/parallel.h"

namespace rabbet::detail {
namespace {

/// Makes a dense run of elements one of fewer and wider ones.
void widen(Box& box) {
  constexpr int last = Box::rank - 1;
  const bool is_dense =
      box.to_strides[last] == box.element && (box.from == nullptr || box.from_strides[last] == box.element);
  if (!is_dense) return;
  std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(box.to) | reinterpret_cast<std::uintptr_t>(box.from) |
                        box.sizes[last] * box.element;
  for (int axis = 0; axis < last; ++axis) bits |= box.to_strides[axis] | box.from_strides[axis];
  const int wide = alignment_of(bits);
  box.sizes[last] = box.sizes[last] * box.element / wide;
  box.element = box.to_strides[last] = box.from_strides[last] = wide;
}

void copy_rows(const Box& box, int64_t begin, int64_t end) {
  const std::array words{box.word, box.word};
  const bool is_dense = box.to_strides[3] == box.element && box.from_strides[3] == box.element;
  for (int64_t row = begin; row < end; ++row) {
    const std::array<int64_t, 3> at{row / box.sizes[2] / box.sizes[1], row / box.sizes[2] % box.sizes[1],
                                    row % box.sizes[2]};
    const auto offset = [&](const auto& strides) {
      return at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2];
    };
    char* const to = box.to + offset(box.to_strides);
    if (box.from != nullptr && is_dense) {
      parallel_copy(to, box.from + offset(box.from_strides), box.sizes[3] * box.element);
      continue;
    }
    for (int64_t i = 0; i < box.sizes[3]; ++i) {
      const void* from = words.data();
      if (box.from != nullptr) from = box.from + offset(box.from_strides) + i * box.from_strides[3];
      std::memcpy(to + i * box.to_strides[3], from, box.element);
    }
  }
}

}  // namespace

void Boxes::add(Box box, const Shape& shape, const Strides& to, const Strides& from) {
  if (element_count(shape) == 0) return;
  const LoopNest nest = coalesce(shape, memory_order(shape, to), {to, from});
  const int64_t outer = std::ssize(nest.sizes) - Box::rank;
  for (int axis = 0; axis < Box::rank; ++axis) {
    const int64_t own = axis + outer;
    box.sizes[axis] = own >= 0 ? nest.sizes[own] : 1;
    box.to_strides[axis] = own >= 0 ? nest.strides[0][own] * box.element : 0;
    box.from_strides[axis] = own >= 0 ? nest.strides[1][own] * box.element : 0;
  }
  Shape index(std::max<int64_t>(outer, 0));
  do {
    Box part = box;
    for (size_t axis = 0; axis < index.size(); ++axis) {
      part.to += index[axis] * nest.strides[0][axis] * box.element;
      if (part.from != nullptr) part.from += index[axis] * nest.strides[1][axis] * box.element;
    }
    widen(part);
    boxes_.push_back(part);
  } while (next_index(index, std::span(nest.sizes).first(index.size())));
}

void Boxes::copy(const Place& to, const Place& from, const Shape& shape, size_t element) {
  add({reinterpret_cast<char*>(to.first), reinterpret_cast<const char*>(from.first), 0, static_cast<int64_t>(element)},
      shape, to.strides, from.strides);
}

void Boxes::fill_tail(const Place& to, const Shape& shape, const Shape& capacity, size_t element, std::uint8_t byte) {
  const auto bytes = static_cast<int64_t>(element);
  Shape tail = capacity;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    tail[axis] -= shape[axis];
    if (tail[axis] > 0) {
      char* const first = reinterpret_cast<char*>(to.first) + shape[axis] * to.strides[axis] * bytes;
      add({first, nullptr, 0x0101010101010101ULL * byte, bytes}, tail, to.strides, Strides(shape.size()));
    }
    tail[axis] = shape[axis];
  }
}

void Boxes::store(std::byte* to, int64_t value) {
  boxes_.push_back(
      {reinterpret_cast<char*>(to), nullptr, static_cast<std::uint64_t>(value), sizeof value, {1, 1, 1, 1}});
}

void StreamImpl::copy_boxes(std::span<const Box> boxes) {
  constexpr int64_t grain_bytes = 512 << 10;
  for (const Box& box : boxes) {
    parallel_ranges(box.sizes[0] * box.sizes[1] * box.sizes[2], grain_bytes / (box.sizes[3] * box.element),
                    [&](int64_t begin, int64_t end) { copy_rows(box, begin, end); });
  }
}

}  // namespace rabbet::detail
