// Fits a picture to whatever an image model declares.
#include <optional>

#include "inputs.h"
#include "rabbet/elementwise.h"
#include "rabbet/views.h"
#include "terminal.h"

namespace rabbet::cli {
namespace {

bool is_channel_count(const Dimension& dim) { return dim.size == 1 || dim.size == 3; }

std::int64_t side(const Dimension& dim, const ImageFlags& flags, std::size_t axis, const Port& port) {
  if (flags.size.empty()) return dim.size.value_or(PreprocessOptions{}.height);
  if (dim.size.value_or(flags.size[axis]) == flags.size[axis]) return flags.size[axis];
  fail("--size {}x{} does not fit input '{}', which is {}", flags.size[0], flags.size[1], port.name, to_string(port));
}

}  // namespace

Tensor image_argument(const Tensor& image, const Port& port, const ImageFlags& flags) {
  const std::vector<Dimension> dims = port.dims.value_or(std::vector<Dimension>(4));
  const auto refuse = [&] {
    fail("input '{}' is {}, but an image needs floats or u8 shaped [batch,]C,H,W or [batch,]H,W,C with 1 or 3 channels",
         port.name, to_string(port));
  };
  if (dims.size() < 3 || dims.size() > 4 || (!is_floating(port.dtype) && port.dtype != DType::u8)) refuse();
  const auto axes = dims.end() - 3;

  PreprocessOptions options = flags.preprocess;
  options.channels_last = !is_channel_count(axes[0]) && is_channel_count(axes[2]);
  const Dimension& channels = axes[options.channels_last ? 2 : 0];
  if (channels.size && !is_channel_count(channels)) refuse();
  // A free axis before a fixed height and width is a batch of gray images, as Keras has MNIST.
  const bool is_gray = channels.size == 1 || (dims.size() == 3 && !channels.size && axes[1].size && axes[2].size);
  options.colors = is_gray ? Colors::gray : flags.bgr ? Colors::bgr : Colors::rgb;
  options.height = side(axes[options.channels_last ? 0 : 1], flags, 0, port);
  options.width = side(axes[options.channels_last ? 1 : 2], flags, 1, port);

  // A model that takes bytes normalises them itself.
  const bool takes_bytes = port.dtype == DType::u8;
  if (takes_bytes) {
    if (!options.mean.empty() || !options.deviation.empty())
      fail("input '{}' is u8, which takes no --mean or --std", port.name);
    options.white = 255;
    options.mean = {0};
    options.deviation = {1};
  }
  const Tensor pixels = preprocess_image(image, options);
  Tensor values = cast(takes_bytes ? round(pixels) : pixels, port.dtype);
  if (dims.size() == 3) return values;

  Shape batch = values.shape();
  batch.insert(batch.begin(), dims.front().size.value_or(1));
  return contiguous(broadcast_to(values, batch));
}

}  // namespace rabbet::cli
