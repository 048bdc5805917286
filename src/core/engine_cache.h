// The choices and kernels that engine files bring into the process, and the recording of those for a new file.
// They stay in memory: a file from elsewhere must not reach the disk cache.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "core/stream.h"

namespace rabbet::detail::engine_cache {

/// Values, by their section and the digest of their key, as in "kernels/0f3a...".
using Entries = std::map<std::string, std::string>;

/// They are found for as long as the result lives. `device` is the model that they were made on.
std::shared_ptr<const void> adopt(std::string device, Entries entries);
bool has_engine_for(std::string_view device);
std::optional<std::string> load(std::string_view section, std::string_view key);

/// Collects what any thread records. A second one waits for the first to end.
class Recording : Immovable {
 public:
  Recording();
  ~Recording();
  Entries entries() const;

 private:
  std::unique_lock<std::mutex> turn_;
};

/// Keeps this thread out of the recording, as while it builds candidates that may lose.
class Unrecorded : Immovable {
 public:
  Unrecorded();
  ~Unrecorded();
};

bool is_recording();
void record(std::string_view section, std::string_view key, std::string value);

}  // namespace rabbet::detail::engine_cache
