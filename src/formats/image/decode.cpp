#include "formats/file.h"
#include "formats/image/codecs.h"
#include "formats/limits.h"
#include "formats/signature.h"
#include "rabbet/image.h"

namespace rabbet::detail::formats {
namespace {

/// Throws if it is no PNG either.
bool is_jpeg(std::string_view start) {
  if (start.starts_with(jpeg_signature) || start.starts_with(png_signature)) return start.starts_with(jpeg_signature);
  fail_if_recognised(start, "a JPEG or PNG image");
  fail("is not a JPEG or PNG image");
}

Tensor decode(std::string_view bytes, const ReadLimits& limits) {
  return upright(is_jpeg(bytes) ? decode_jpeg(bytes, limits) : decode_png(bytes, limits));
}

}  // namespace

void check_image_size(std::size_t width, std::size_t height, std::size_t most_pixels, const ReadLimits& limits) {
  if (width * height > limits.max_image_pixels)
    fail_past_limit("max_image_pixels", "has {}x{} pixels, more than {}", width, height, limits.max_image_pixels);
  if (width * height > most_pixels) fail("is cut short: it is too small to hold {}x{} pixels", width, height);
}

}  // namespace rabbet::detail::formats

namespace rabbet {

using namespace detail::formats;

Tensor load_image(const std::string& path, const ReadLimits& limits) {
  return within(path, [&] {
    const InputFile file(path);
    is_jpeg(file.read(0, signature_bytes));  // a file of another kind may be huge
    const std::string bytes = file.read(0, file.size());
    file.check_unchanged();
    return decode(bytes, limits);
  });
}

Tensor decode_image(std::span<const std::byte> bytes, const ReadLimits& limits) {
  return within("decode_image",
                [&] { return decode({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, limits); });
}

}  // namespace rabbet
