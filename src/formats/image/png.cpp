#include <png.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstring>

#include "formats/failure.h"
#include "formats/image/codecs.h"

namespace rabbet::detail::formats {
namespace {

constexpr std::size_t best_deflate_ratio = 1032;

/// A libpng reader over bytes in memory that throws, and neither prints nor aborts.
class PngReader {
 public:
  explicit PngReader(std::string_view bytes) : rest_(bytes) {
    png = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, give_up, [](png_structp, png_const_charp) {});
    info = png_create_info_struct(png);
    if (info == nullptr) {
      png_destroy_read_struct(&png, nullptr, nullptr);
      throw std::bad_alloc();
    }
    png_set_read_fn(png, this, feed);
  }
  ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;

  template <class Calls>
  bool attempt(const Calls& calls) {
    return survives(landing_, calls);
  }

  template <class Calls>
  void call(const Calls& calls) {
    if (!attempt(calls)) fail("cannot decode the PNG: {}", message_.data());
  }

  png_structp png = nullptr;
  png_infop info = nullptr;

 private:
  [[noreturn]] static void give_up(png_structp source, png_const_charp message) {
    auto& self = *static_cast<PngReader*>(png_get_error_ptr(source));
    std::snprintf(self.message_.data(), self.message_.size(), "%s", message);
    std::longjmp(self.landing_, 1);
  }

  static void feed(png_structp source, png_bytep destination, std::size_t count) {
    std::string_view& rest = static_cast<PngReader*>(png_get_io_ptr(source))->rest_;
    if (count > rest.size()) png_error(source, "the file is cut short");
    std::memcpy(destination, rest.data(), count);
    rest.remove_prefix(count);
  }

  std::string_view rest_;
  std::jmp_buf landing_{};
  std::array<char, 200> message_{};
};

}  // namespace

StoredImage decode_png(std::string_view bytes, const ReadLimits& limits) {
  PngReader reader(bytes);
  png_structp png = reader.png;
  png_infop info = reader.info;
  reader.call([&] {
    // Text and colour profiles are not used, and may unpack to any size.
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT, reinterpret_cast<png_const_bytep>("eXIf"), 1);
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // max_image_pixels is the only limit
    png_read_info(png, info);
  });
  const png_uint_32 width = png_get_image_width(png, info);
  const png_uint_32 height = png_get_image_height(png, info);
  const std::size_t pixel_bits = std::size_t{png_get_bit_depth(png, info)} * png_get_channels(png, info);
  check_image_size(width, height, bytes.size() * best_deflate_ratio * 8 / pixel_bits, limits);

  StoredImage image{empty({height, width, 3}, DType::u8)};
  auto* pixels = static_cast<std::uint8_t*>(image.pixels.mutable_data());
  reader.call([&] {
    png_set_expand(png);
    png_set_scale_16(png);
    png_set_strip_alpha(png);
    png_set_gray_to_rgb(png);
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    for (int pass = 0; pass < passes; ++pass) {
      for (std::size_t y = 0; y < height; ++y) png_read_row(png, pixels + y * width * 3, nullptr);
    }
  });

  // EXIF may follow the pixels. Those are whole by now, so damage from here on is no loss.
  reader.attempt([&] { png_read_end(png, info); });
  png_uint_32 exif_size = 0;
  png_bytep exif = nullptr;
  if (png_get_eXIf_1(png, info, &exif_size, &exif) != 0)
    image.orientation = exif_orientation({reinterpret_cast<const char*>(exif), exif_size});
  return image;
}

}  // namespace rabbet::detail::formats
