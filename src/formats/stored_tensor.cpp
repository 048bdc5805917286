#include "formats/stored_tensor.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "core/shapes.h"
#include "formats/limits.h"
#include "rabbet/views.h"

namespace rabbet::detail::formats {
namespace {

/// Files may spell true as any byte but zero. Kernels expect 1.
bool has_loose_booleans(std::string_view bytes, DType dtype) {
  return dtype == DType::boolean && std::ranges::any_of(bytes, [](char byte) { return byte != 0 && byte != 1; });
}

}  // namespace

bool is_allowed_rank(std::size_t rank) { return rank <= max_rank; }

void check_rank(std::size_t rank, const ReadLimits& limits) {
  if (!is_allowed_rank(rank)) fail("has more than ", max_rank, " axes, which is the most that a tensor may have");
  if (rank > limits.max_rank) fail_past_limit("max_rank", "has more than ", limits.max_rank, " axes");
}

std::size_t checked_bytes(const TensorSpec& spec, const ReadLimits& limits) {
  check_rank(spec.shape.size(), limits);
  // Empty axes are left out of the product: the strides of an empty tensor must not overflow either.
  auto bytes = static_cast<std::int64_t>(size_of(spec.dtype));
  bool is_empty = false;
  bool overflows = false;
  for (const std::int64_t size : spec.shape) {
    if (size < 0) fail(to_string(spec), " has a negative size");
    is_empty |= size == 0;
    overflows |= __builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes);
  }
  if (overflows || (!is_empty && std::cmp_greater(bytes, limits.max_tensor_bytes))) {
    fail_past_limit("max_tensor_bytes", to_string(spec), " takes more than ", limits.max_tensor_bytes, " bytes");
  }
  return is_empty ? 0 : static_cast<std::size_t>(bytes);
}

Tensor copy_tensor(std::string_view bytes, const TensorSpec& spec) {
  std::string booleans;
  if (has_loose_booleans(bytes, spec.dtype)) {
    booleans.resize(bytes.size());
    std::ranges::transform(bytes, booleans.begin(), [](char byte) { return byte != 0; });
    bytes = booleans;
  }
  return from_bytes(std::as_bytes(std::span(bytes)), spec.shape, spec.dtype);
}

Tensor view_tensor(std::string_view bytes, const TensorSpec& spec, std::shared_ptr<const void> owner) {
  if (bytes.empty()) return copy_tensor(bytes, spec);
  const void* data = bytes.data();
  if (reinterpret_cast<std::uintptr_t>(data) % size_of(spec.dtype) != 0 || has_loose_booleans(bytes, spec.dtype)) {
    auto copy = std::make_shared<const Tensor>(copy_tensor(bytes, spec));
    data = copy->data();
    owner = std::move(copy);
  }
  return wrap(const_cast<void*>(data), spec.shape, spec.dtype, Device::cpu(),
              {.owner = std::move(owner), .read_only = true});
}

void write_tensor(AtomicFile& file, const Tensor& tensor) {
  if (tensor.size() == 0) return;
  const Tensor dense = contiguous(tensor.to(Device::cpu()));
  file.write({static_cast<const char*>(dense.data()), static_cast<std::size_t>(dense.size()) * size_of(dense.dtype())});
}

std::uint64_t from_little_endian(std::string_view bytes) {
  std::uint64_t number = 0;
  std::memcpy(&number, bytes.data(), std::min(bytes.size(), sizeof number));
  return number;
}

std::string to_little_endian(std::uint64_t number, std::size_t width) {
  return {reinterpret_cast<const char*>(&number), std::min(width, sizeof number)};
}

}  // namespace rabbet::detail::formats
