#include <array>
#include <cstdint>
#include <cstdio>
#include <limits>
#include <vector>

// This needs <cstdio> first.
#include <jpeglib.h>
// And this numbers its messages by the version that jpeglib.h defines.
#include <jerror.h>

#include "formats/failure.h"
#include "formats/image/codecs.h"

namespace rabbet::detail::formats {
namespace {

constexpr int exif_marker = JPEG_APP0 + 1;
constexpr std::string_view exif_prefix("Exif\0\0", 6);

/// A libjpeg decompressor that throws, and neither prints nor exits.
class JpegReader {
 public:
  JpegReader() {
    info.err = jpeg_std_error(&errors_);
    info.client_data = this;
    errors_.error_exit = give_up;
    errors_.emit_message = judge_warning;
    call([&] { jpeg_create_decompress(&info); });
  }
  ~JpegReader() { jpeg_destroy_decompress(&info); }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;

  template <class Calls>
  void call(const Calls& calls) {
    if (survives(landing_, calls)) return;
    if (errors_.msg_code == JERR_OUT_OF_MEMORY) throw std::bad_alloc();
    fail("cannot decode the JPEG: {}", message_.data());
  }

  jpeg_decompress_struct info{};

 private:
  [[noreturn]] static void give_up(j_common_ptr common) {
    auto& self = *static_cast<JpegReader*>(common->client_data);
    self.errors_.format_message(common, self.message_.data());
    std::longjmp(self.landing_, 1);
  }

  /// libjpeg only warns of lost data, and paints it gray. A model would then classify the gray.
  static void judge_warning(j_common_ptr common, int /*level*/) {
    const auto& self = *static_cast<JpegReader*>(common->client_data);
    const int code = self.errors_.msg_code;
    // A JPEG of one plain scan that lacks only its end marker is whole; if it lacks more, JWRN_HIT_MARKER follows.
    const bool may_end_unnoticed =
        self.info.progressive_mode || self.info.arith_code || self.info.comps_in_scan < self.info.num_components;
    if (code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC ||
        code == JWRN_BOGUS_PROGRESSION || (code == JWRN_JPEG_EOF && may_end_unnoticed)) {
      give_up(common);
    }
  }

  jpeg_error_mgr errors_{};
  std::jmp_buf landing_{};
  std::array<char, JMSG_LENGTH_MAX> message_{};
};

int orientation_of(const jpeg_decompress_struct& info) {
  for (jpeg_saved_marker_ptr marker = info.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (data.starts_with(exif_prefix)) return exif_orientation(data.substr(exif_prefix.size()));
  }
  return 1;
}

/// Adobe's files store each ink inverted.
void cmyk_to_rgb(const std::vector<std::uint8_t>& inks, bool inverted, std::uint8_t* rgb) {
  const auto light = [&](std::size_t i) { return inverted ? inks[i] : 255 - inks[i]; };
  for (std::size_t pixel = 0; pixel < inks.size(); pixel += 4) {
    for (std::size_t c = 0; c < 3; ++c)
      *rgb++ = static_cast<std::uint8_t>((light(pixel + c) * light(pixel + 3) + 127) / 255);
  }
}

}  // namespace

StoredImage decode_jpeg(std::string_view bytes, const ReadLimits& limits) {
  JpegReader reader;
  jpeg_decompress_struct& info = reader.info;
  reader.call([&] {
    jpeg_mem_src(&info, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_save_markers(&info, exif_marker, 0xffff);
    jpeg_read_header(&info, TRUE);
  });
  // Huffman coding spends at least a bit on each block of 64 pixels. Arithmetic coding has no such floor.
  const std::size_t most_pixels = info.arith_code ? std::numeric_limits<std::size_t>::max() : bytes.size() * 8 * 64;
  check_image_size(info.image_width, info.image_height, most_pixels, limits);

  const bool has_inks = info.jpeg_color_space == JCS_CMYK || info.jpeg_color_space == JCS_YCCK;
  info.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
  const std::size_t width = info.image_width;
  std::vector<std::uint8_t> inks(has_inks ? width * 4 : 0);
  StoredImage image{empty({info.image_height, info.image_width, 3}, DType::u8), orientation_of(info)};
  auto* pixels = static_cast<std::uint8_t*>(image.pixels.mutable_data());

  reader.call([&] {
    jpeg_start_decompress(&info);
    while (info.output_scanline < info.output_height) {
      std::uint8_t* row = pixels + info.output_scanline * width * 3;
      JSAMPROW destination = has_inks ? inks.data() : row;
      jpeg_read_scanlines(&info, &destination, 1);
      if (has_inks) cmyk_to_rgb(inks, info.saw_Adobe_marker, row);
    }
  });
  return image;
}

}  // namespace rabbet::detail::formats
