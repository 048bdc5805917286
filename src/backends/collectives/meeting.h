// How ranks find each other: through small files in a folder, so that no server has to listen at a known port.
#pragma once

#include <chrono>
#include <filesystem>
#include <string>
#include <vector>

#include "core/device.h"
#include "rabbet/collectives.h"

namespace rabbet::detail {

class Meeting : Immovable {
 public:
  /// Returns when all have come, and agree on their number and their kind of device. Nobody gives an address before
  /// that, so one that a failed meeting left is never used: every rank finds its own old file first.
  Meeting(int own_rank, int ranks, std::filesystem::path folder, DeviceKind kind, const CommunicatorOptions& options);

  void put(const std::string& key, const std::string& value);
  /// Waits for it.
  std::string get(const std::string& key) const;
  /// Removes this rank's files, which every other must have read.
  void leave();

  const int rank;
  const int size;
  const std::string interface;
  const std::chrono::milliseconds timeout;

 private:
  std::filesystem::path path_of(const std::string& key) const { return folder_ / ("rabbet-" + key); }

  std::filesystem::path folder_;
  std::vector<std::filesystem::path> written_;
};

}  // namespace rabbet::detail
