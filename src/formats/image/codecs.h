#pragma once

#include <csetjmp>
#include <cstddef>
#include <string_view>

#include "rabbet/io.h"

namespace rabbet::detail::formats {

struct StoredImage {
  Tensor pixels;        ///< u8 RGB [rows, columns, 3], as the file orders them.
  int orientation = 1;  ///< EXIF's code, 1 to 8, for how they are to be turned.
};

StoredImage decode_jpeg(std::string_view bytes, const ReadLimits& limits);
StoredImage decode_png(std::string_view bytes, const ReadLimits& limits);

/// `most_pixels` is all that a file of this length could hold, at its format's best compression.
void check_image_size(std::size_t width, std::size_t height, std::size_t most_pixels, const ReadLimits& limits);

/// From EXIF data, starting at its TIFF header. 1 if it gives no valid orientation.
int exif_orientation(std::string_view tiff);
Tensor upright(const StoredImage& image);

/// Runs calls into a C library that reports a failure by jumping to `landing`. False if it did.
/// The jump skips destructors, so `calls` must create no object that has one.
template <class Calls>
bool survives(std::jmp_buf& landing, const Calls& calls) {
  if (setjmp(landing) != 0) return false;
  calls();
  return true;
}

}  // namespace rabbet::detail::formats
