#include "formats/file.h"
#include "formats/image/codecs.h"
#include "formats/limits.h"
#include "formats/signature.h"
#include "rabbet/image.h"

namespace rabbet::detail::formats {
namespace {

Tensor decode(std::string_view bytes, const ReadLimits& limits) {
  if (bytes.starts_with(jpeg_signature)) return upright(decode_jpeg(bytes, limits));
  if (bytes.starts_with(png_signature)) return upright(decode_png(bytes, limits));
  fail_if_recognised(bytes, "a JPEG or PNG image");
  fail("is not a JPEG or PNG image");
}

}  // namespace

void check_image_size(std::size_t width, std::size_t height, std::size_t most_pixels, const ReadLimits& limits) {
  if (width * height > limits.max_image_pixels) {
    fail_past_limit("max_image_pixels", "has ", width, "x", height, " pixels, more than ", limits.max_image_pixels);
  }
  if (width * height > most_pixels) fail("is cut short: it is too small to hold ", width, "x", height, " pixels");
}

}  // namespace rabbet::detail::formats

namespace rabbet {

using namespace detail::formats;

Tensor load_image(const std::string& path, const ReadLimits& limits) {
  return within(path, [&] { return decode(MappedFile(path).bytes(), limits); });
}

Tensor decode_image(std::span<const std::byte> bytes, const ReadLimits& limits) {
  return within("decode_image",
                [&] { return decode({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, limits); });
}

}  // namespace rabbet
