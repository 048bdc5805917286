#include "formats/stored_tensor.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <span>
#include <utility>

#include "api/backends.h"
#include "api/tensor_impl.h"
#include "core/shapes.h"
#include "formats/limits.h"
#include "rabbet/views.h"

namespace rabbet::detail::formats {
namespace {

std::span<std::byte> bytes_of(const Tensor& tensor) { return {impl_of(tensor).data, byte_count(tensor.spec())}; }

/// Files may spell true as any byte but zero. Kernels expect 1.
void normalize_booleans(const Tensor& tensor) {
  if (tensor.dtype() != DType::boolean) return;
  for (std::byte& byte : bytes_of(tensor)) byte = std::min(byte, std::byte{1});
}

}  // namespace

bool is_allowed_rank(std::size_t rank) { return rank <= max_rank; }

void check_rank(std::size_t rank, const ReadLimits& limits) {
  if (!is_allowed_rank(rank)) fail("has more than {} axes, which is the most that a tensor may have", max_rank);
  if (rank > limits.max_rank) fail_past_limit("max_rank", "has more than {} axes", limits.max_rank);
}

std::size_t checked_bytes(const TensorSpec& spec, const ReadLimits& limits) {
  check_rank(spec.shape.size(), limits);
  // Empty axes are left out of the product: the strides of an empty tensor must not overflow either.
  auto bytes = static_cast<std::int64_t>(size_of(spec.dtype));
  bool is_empty = false;
  bool overflows = false;
  for (const std::int64_t size : spec.shape) {
    if (size < 0) fail("{} has a negative size", to_string(spec));
    is_empty |= size == 0;
    overflows |= __builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes);
  }
  if (overflows || (!is_empty && std::cmp_greater(bytes, limits.max_tensor_bytes)))
    fail_past_limit("max_tensor_bytes", "{} takes more than {} bytes", to_string(spec), limits.max_tensor_bytes);
  return is_empty ? 0 : static_cast<std::size_t>(bytes);
}

Tensor reserve_tensor(const TensorSpec& spec, bool read_only) {
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  const std::size_t bytes = byte_count(spec);
  DeviceImpl& cpu = cpu_device();
  if (bytes > cpu.properties().memory_bytes) throw std::bad_alloc();  // Linux may grant it, and kill the process later
  const std::align_val_t alignment{bytes >= huge_page ? huge_page : 64};
  const std::shared_ptr<void> memory(operator new(bytes, alignment),
                                     [=](void* old) { operator delete(old, alignment); });
  if (bytes >= huge_page) ::madvise(memory.get(), bytes, MADV_HUGEPAGE);  // fewer page faults as it is filled
  auto buffer = std::make_shared<Buffer>(cpu, memory, bytes, read_only);
  std::byte* data = buffer->data();
  return Access::tensor({spec.dtype, spec.shape, row_major_strides(spec.shape), &cpu, std::move(buffer), data});
}

void fill_tensor(const Tensor& tensor, const InputFile& file, std::size_t offset) {
  file.read(offset, bytes_of(tensor));
  normalize_booleans(tensor);
}

void fill_tensor(const Tensor& tensor, std::string_view bytes) {
  std::ranges::copy(std::as_bytes(std::span(bytes)), bytes_of(tensor).begin());
  normalize_booleans(tensor);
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
