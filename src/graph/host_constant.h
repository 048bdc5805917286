#pragma once

#include <string_view>
#include <vector>

#include "core/device.h"
#include "graph/graph.h"

namespace rabbet::detail {

/// A constant's elements, where the host can read them.
class HostConstant {
 public:
  explicit HostConstant(const Node& node)
      : dtype_(node.dtype),
        bytes_(static_cast<int64_t>(size_of(node.dtype))),
        extent_(extent_of(node.shape, node.strides)) {
    const auto& constant = node.as<Constant>();
    StreamImpl& stream = constant.buffer->device().current_stream();
    constant.buffer->read_on(stream);
    first_ = constant.buffer->data() + constant.byte_offset;
    if (stream.device().is_cpu()) return;
    copy_.resize(extent_.size() * bytes_);
    stream.download(copy_.data(), first_ + extent_.begin * bytes_, copy_.size());
    first_ = copy_.data() - extent_.begin * bytes_;
  }

  /// All that its strides reach.
  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(first_ + extent_.begin * bytes_),
            static_cast<size_t>(extent_.size() * bytes_)};
  }
  Value at(int64_t offset) const { return load_value(dtype_, first_ + offset * bytes_); }

 private:
  DType dtype_;
  int64_t bytes_;
  Extent extent_;
  std::vector<std::byte> copy_;
  const std::byte* first_ = nullptr;
};

}  // namespace rabbet::detail
