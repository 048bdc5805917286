// Tuning results and compiled kernels, kept between processes. All of it is disposable: whatever goes wrong is a miss.
// The folder is $RABBET_CACHE_DIR (empty turns the cache off), else $XDG_CACHE_HOME/rabbet, else ~/.cache/rabbet.
// Past $RABBET_CACHE_LIMIT_MB, the entries that were used least recently go.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace rabbet::detail::disk_cache {

enum class Section : std::uint8_t { kernels, tuning };

std::optional<std::string> load(Section section, std::string_view key);
void store(Section section, std::string_view key, std::string_view value);

}  // namespace rabbet::detail::disk_cache
