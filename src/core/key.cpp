#include "core/key.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

namespace rabbet::detail {
namespace {

/// The SplitMix64 finaliser: a bijection in which every bit affects every other.
std::uint64_t mix(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

}  // namespace

void Key::grow(std::size_t more) { room_.resize(std::max(2 * size_ + more, room_.capacity())); }

std::string digest(std::string_view bytes) {
  std::uint64_t low = mix(bytes.size() + 1);
  std::uint64_t high = 0x9e3779b97f4a7c15;
  for (std::size_t at = 0; at < bytes.size(); at += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data() + at, std::min<std::size_t>(8, bytes.size() - at));
    low = mix(low ^ word) + high;
    high = mix(std::rotl(high, 23) + low);
  }
  std::string text;
  for (const std::uint64_t half : {high, mix(low + high)}) {
    for (int shift = 60; shift >= 0; shift -= 4) text += "0123456789abcdef"[(half >> shift) & 15];
  }
  return text;
}

}  // namespace rabbet::detail
