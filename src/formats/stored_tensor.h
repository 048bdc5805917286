// Tensors as all the formats store them: dense, row-major and little-endian.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "atomic_file.h"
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

/// A CPU tensor that is yet to be filled. Its memory is outside the arena, so that it goes back to the system with it.
Tensor reserve_tensor(const TensorSpec& spec, bool read_only);
/// Fills such a tensor with the bytes that a file has at `offset`, or with as many in memory.
void fill_tensor(const Tensor& tensor, const InputFile& file, std::size_t offset);
void fill_tensor(const Tensor& tensor, std::string_view bytes);

void write_tensor(AtomicFile& file, const Tensor& tensor);

/// A number of up to 8 bytes.
std::uint64_t from_little_endian(std::string_view bytes);
std::string to_little_endian(std::uint64_t number, std::size_t width);

}  // namespace rabbet::detail::formats
