// Tensors as all the formats store them: dense, row-major and little-endian.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "formats/file.h"
#include "rabbet/io.h"

namespace rabbet::detail::formats {

static_assert(std::endian::native == std::endian::little, "files are read and written without swapping bytes");

/// Whether any limits would allow it.
bool is_allowed_rank(std::size_t rank);
/// Readers ask before each axis that they add, so that a damaged list of sizes takes no memory.
void check_rank(std::size_t rank, const ReadLimits& limits);

/// The size of a tensor that a file describes. Throws if its shape is impossible or past a limit.
std::size_t checked_bytes(const TensorSpec& spec, const ReadLimits& limits);

/// A read-only tensor over bytes that `owner` keeps alive, or over a copy if they cannot be used as they are.
/// They must have the size that `checked_bytes` gave.
Tensor view_tensor(std::string_view bytes, const TensorSpec& spec, std::shared_ptr<const void> owner);
/// A writable copy.
Tensor copy_tensor(std::string_view bytes, const TensorSpec& spec);

void write_tensor(AtomicFile& file, const Tensor& tensor);

/// A number of up to 8 bytes.
std::uint64_t from_little_endian(std::string_view bytes);
std::string to_little_endian(std::uint64_t number, std::size_t width);

}  // namespace rabbet::detail::formats
