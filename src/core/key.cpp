#include "core/key.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>

namespace rabbet::detail {

void Key::grow(std::size_t more) { room_.resize(std::max(2 * size_ + more, room_.capacity())); }
std::uint64_t Key::hash() const { return XXH3_64bits(room_.data(), size_); }

std::string digest(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace rabbet::detail
