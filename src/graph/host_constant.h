#pragma once

#include <vector>

#include "core/device.h"
#include "graph/graph.h"

namespace rabbet::detail {

/// A constant's elements, where the host can read them.
class HostConstant {
 public:
  explicit HostConstant(const Node& node) : dtype_(node.dtype), bytes_(static_cast<int64_t>(size_of(node.dtype))) {
    const auto& constant = node.as<Constant>();
    StreamImpl& stream = constant.buffer->device().current_stream();
    constant.buffer->read_on(stream);
    first_ = constant.buffer->data() + constant.byte_offset;
    if (stream.device().is_cpu()) return;
    const Extent extent = extent_of(node.shape, node.strides);
    copy_.resize(extent.size() * bytes_);
    stream.download(copy_.data(), first_ + extent.begin * bytes_, copy_.size());
    first_ = copy_.data() - extent.begin * bytes_;
  }

  const std::byte* first() const { return first_; }
  Value at(int64_t offset) const { return load_value(dtype_, first_ + offset * bytes_); }

 private:
  DType dtype_;
  int64_t bytes_;
  std::vector<std::byte> copy_;
  const std::byte* first_ = nullptr;
};

}  // namespace rabbet::detail
