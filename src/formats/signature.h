// Telling files apart by their first bytes, so that the wrong kind of file is refused by its name.
#pragma once

#include <cstddef>
#include <string_view>

namespace rabbet::detail::formats {

constexpr std::string_view npy_signature = "\x93NUMPY";
constexpr std::string_view jpeg_signature = "\xff\xd8\xff";
constexpr std::string_view png_signature = "\x89PNG\r\n\x1a\n";
constexpr std::string_view lfs_signature = "version https://git-lfs";

/// Enough of a file for any signature.
constexpr std::size_t signature_bytes = 32;

/// For bytes that failed to read as `expected` ("an ONNX model"): throws if they are some other well-known thing.
void fail_if_recognised(std::string_view bytes, std::string_view expected);

}  // namespace rabbet::detail::formats
