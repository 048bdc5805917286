#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/box.h"
#include "core/shapes.h"
#include "core/stream.h"

namespace rabbet::detail {

/// Copies and fills that need no plan, and so take any new shape at once. None may overlap another.
class Boxes {
 public:
  /// Strides are in elements.
  struct Place {
    std::byte* first;
    const Strides& strides;
  };

  void copy(const Place& to, const Place& from, const Shape& shape, size_t element);
  /// Sets each byte of `capacity` that lies outside `shape`.
  void fill_tail(const Place& to, const Shape& shape, const Shape& capacity, size_t element, std::uint8_t byte);
  void store(std::byte* to, int64_t value);

  void run(StreamImpl& stream) const {
    if (!boxes_.empty()) stream.copy_boxes(boxes_);
  }

 private:
  void add(Box box, const Shape& shape, const Strides& to, const Strides& from);

  std::vector<Box> boxes_;
};

}  // namespace rabbet::detail
