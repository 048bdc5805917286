// Cameras store pixels as the sensor saw them, and note in EXIF which way was up.
#include <cstdint>
#include <cstring>
#include <utility>

#include "formats/image/codecs.h"

namespace rabbet::detail::formats {

int exif_orientation(std::string_view tiff) {
  const bool big_endian = tiff.starts_with("MM");
  if (!big_endian && !tiff.starts_with("II")) return 1;
  // Damaged EXIF is common and harms no pixel, so whatever lies past the end reads as zero.
  const auto number = [&](std::size_t offset, std::size_t width) {
    std::size_t value = 0;
    if (offset + width > tiff.size()) return value;
    for (std::size_t i = 0; i < width; ++i)
      value = value << 8 | static_cast<std::uint8_t>(tiff[offset + (big_endian ? i : width - 1 - i)]);
    return value;
  };

  constexpr std::size_t entry_bytes = 12;
  constexpr std::size_t orientation_tag = 0x112;
  constexpr std::size_t long_type = 4;
  const std::size_t directory = number(4, 4);
  for (std::size_t i = 0; i < number(directory, 2); ++i) {
    const std::size_t entry = directory + 2 + i * entry_bytes;
    if (number(entry, 2) != orientation_tag) continue;
    const std::size_t code = number(entry + 8, number(entry + 2, 2) == long_type ? 4 : 2);
    return code >= 1 && code <= 8 ? static_cast<int>(code) : 1;
  }
  return 1;
}

Tensor upright(const StoredImage& image) {
  const int code = image.orientation;
  if (code == 1) return image.pixels;

  struct Walk {
    std::int64_t count;
    std::int64_t step;
  };
  Walk down{image.pixels.dim(0), image.pixels.dim(1) * 3};
  Walk across{image.pixels.dim(1), 3};
  const auto* origin = static_cast<const std::uint8_t*>(image.pixels.data());
  const auto reverse = [&](Walk& walk) {
    origin += (walk.count - 1) * walk.step;
    walk.step = -walk.step;
  };
  if (code == 2 || code == 3 || code == 7 || code == 8) reverse(across);
  if (code == 3 || code == 4 || code == 6 || code == 7) reverse(down);
  if (code >= 5) std::swap(down, across);

  Tensor result = empty({down.count, across.count, 3}, DType::u8);
  auto* pixel = static_cast<std::uint8_t*>(result.mutable_data());
  for (std::int64_t y = 0; y < down.count; ++y) {
    for (std::int64_t x = 0; x < across.count; ++x, pixel += 3)
      std::memcpy(pixel, origin + y * down.step + x * across.step, 3);
  }
  return result;
}

}  // namespace rabbet::detail::formats
