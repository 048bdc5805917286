// Tuning results and compiled kernels, kept between processes. All of it is disposable: whatever goes wrong is a miss.
// The folder is $RABBET_CACHE_DIR (empty turns the cache off), else $XDG_CACHE_HOME/rabbet, else ~/.cache/rabbet.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace rabbet::detail::disk_cache {

/// `section` names a subfolder.
std::optional<std::string> load(std::string_view section, std::string_view key);
void store(std::string_view section, std::string_view key, std::string_view value);

}  // namespace rabbet::detail::disk_cache
