#include <algorithm>
#include <ostream>

#include "api/tensor_impl.h"
#include "api/trace.h"

namespace rabbet {

using namespace detail;

namespace {

constexpr int64_t edge_items = 3;
constexpr int64_t most_items_in_full = 1000;

class Printer {
 public:
  explicit Printer(const Tensor& tensor) : cut_(tensor.rank()) {
    // Only what is shown leaves the device.
    Tensor shown = tensor;
    for (int64_t axis = 0; axis < tensor.rank(); ++axis) {
      cut_[axis] = tensor.size() > most_items_in_full && tensor.dim(axis) > 2 * edge_items;
      if (cut_[axis]) shown = concat({slice(shown, axis, 0, edge_items), slice(shown, axis, -edge_items, {})}, axis);
    }
    shape_ = shown.shape();
    std::vector<std::byte> bytes(byte_count(shown.spec()));
    shown.to_bytes(bytes);
    for (size_t at = 0; at < bytes.size(); at += size_of(tensor.dtype())) {
      items_.push_back(item_text(load_value(tensor.dtype(), &bytes[at]), tensor.dtype()));
      width_ = std::max(width_, items_.back().size());
    }
  }

  std::string text(size_t axis = 0) {
    if (axis == shape_.size()) {
      const std::string& item = items_[next_++];
      return std::string(width_ - item.size(), ' ') + item;
    }
    const size_t inner_axes = shape_.size() - axis - 1;
    const std::string gap =
        inner_axes == 0 ? ", "
                        : cat(',', std::string(std::min<size_t>(inner_axes, 2), '\n'), std::string(axis + 1, ' '));
    std::vector<std::string> parts;
    for (int64_t i = 0; i < shape_[axis]; ++i) {
      if (cut_[axis] && i == edge_items) parts.emplace_back("...");
      parts.push_back(text(axis + 1));
    }
    return cat('[', join(parts, gap), ']');
  }

 private:
  static std::string item_text(Value value, DType dtype) {
    if (dtype == DType::boolean) return value.whole != 0 ? "true" : "false";
    if (is_floating(dtype)) return value.real != value.real ? "nan" : format_number(value.real);
    return dtype == DType::u64 ? cat(static_cast<std::uint64_t>(value.whole)) : cat(value.whole);
  }

  std::vector<bool> cut_;
  Shape shape_;
  std::vector<std::string> items_;
  size_t width_ = 0;
  size_t next_ = 0;
};

}  // namespace

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "undefined tensor";
  if (impl_of(tensor).is_traced()) return cat(tensor.spec(), ", traced");
  const Trace::Pause pause;
  const std::string values = tensor.size() == 0 ? "[]" : Printer(tensor).text();
  return cat(tensor.spec(), " on ", tensor.device().name(), tensor.rank() > 1 && tensor.size() > 0 ? ":\n" : ": ",
             values);
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) { return out << to_string(tensor); }

}  // namespace rabbet
