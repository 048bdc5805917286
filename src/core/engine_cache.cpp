#include "core/engine_cache.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "core/key.h"
#include "core/text.h"

namespace rabbet::detail::engine_cache {
namespace {

struct Adopted {
  std::string device;
  Entries entries;
};

struct Engines {
  std::mutex mutex;
  std::vector<std::weak_ptr<const Adopted>> adopted;  ///< The newest first.
  std::mutex turn_to_record;
  std::atomic<bool> is_recording = false;
  Entries recorded;

  std::vector<std::shared_ptr<const Adopted>> alive() {
    const std::scoped_lock lock(mutex);
    std::vector<std::shared_ptr<const Adopted>> all;
    for (const auto& one : adopted) all.push_back(one.lock());
    std::erase(all, nullptr);
    return all;
  }
};

thread_local int unrecorded_scopes = 0;

std::string entry_name(std::string_view section, std::string_view key) { return cat(section, '/', digest(key)); }

}  // namespace

std::shared_ptr<const void> adopt(std::string device, Entries entries) {
  auto made = std::make_shared<const Adopted>(Adopted{std::move(device), std::move(entries)});
  auto& engines = immortal<Engines>();
  const std::scoped_lock lock(engines.mutex);
  std::erase_if(engines.adopted, [](const auto& one) { return one.expired(); });
  engines.adopted.insert(engines.adopted.begin(), made);
  return made;
}

bool has_engine_for(std::string_view device) {
  return std::ranges::any_of(immortal<Engines>().alive(), [&](const auto& one) { return one->device == device; });
}

std::optional<std::string> load(std::string_view section, std::string_view key) {
  for (const auto& engine : immortal<Engines>().alive()) {
    if (const auto found = engine->entries.find(entry_name(section, key)); found != engine->entries.end())
      return found->second;
  }
  return std::nullopt;
}

Recording::Recording() : turn_(immortal<Engines>().turn_to_record) { immortal<Engines>().is_recording = true; }

Recording::~Recording() {
  auto& engines = immortal<Engines>();
  const std::scoped_lock lock(engines.mutex);
  engines.is_recording = false;
  engines.recorded.clear();
}

Entries Recording::entries() const {
  const std::scoped_lock lock(immortal<Engines>().mutex);
  return immortal<Engines>().recorded;
}

Unrecorded::Unrecorded() { ++unrecorded_scopes; }
Unrecorded::~Unrecorded() { --unrecorded_scopes; }

bool is_recording() { return immortal<Engines>().is_recording && unrecorded_scopes == 0; }

void record(std::string_view section, std::string_view key, std::string value) {
  auto& engines = immortal<Engines>();
  const std::scoped_lock lock(engines.mutex);
  if (engines.is_recording) engines.recorded[entry_name(section, key)] = std::move(value);
}

}  // namespace rabbet::detail::engine_cache
