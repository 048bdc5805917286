#include "formats/signature.h"

#include "formats/failure.h"

namespace rabbet::detail::formats {
namespace {

struct Signature {
  std::size_t offset;
  std::string_view bytes;
  std::string_view kind;
};

constexpr Signature signatures[] = {
    {0, npy_signature, "a .npy file"},   {0, jpeg_signature, "a JPEG image"},
    {0, png_signature, "a PNG image"},   {0, "GIF8", "a GIF image"},
    {8, "WEBP", "a WebP image"},         {4, "ftyphei", "a HEIC image"},
    {4, "ftypavif", "an AVIF image"},    {0, "PK\x03\x04", "a zip archive (as .npz files and PyTorch checkpoints are)"},
    {0, "\x1f\x8b", "a gzip archive"},   {0, "\x89HDF", "an HDF5 file"},
    {0, "GGUF", "a GGUF model"},         {4, "TFL3", "a TensorFlow Lite model"},
    {0, "<!DOCTYPE html", "a web page"}, {0, "<!doctype html", "a web page"},
    {0, "<html", "a web page"},
};

}  // namespace

void fail_if_recognised(std::string_view bytes, std::string_view expected) {
  if (bytes.empty()) fail("is empty, not {}", expected);
  if (bytes.starts_with(lfs_signature))
    fail("is a Git LFS pointer, not {}; `git lfs pull` fetches the real file", expected);
  for (const Signature& signature : signatures) {
    if (bytes.size() > signature.offset && bytes.substr(signature.offset).starts_with(signature.bytes))
      fail("is {}, not {}", signature.kind, expected);
  }
}

}  // namespace rabbet::detail::formats
