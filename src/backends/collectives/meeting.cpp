#include "backends/collectives/meeting.h"

#include <net/if.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <iterator>
#include <thread>

#include "atomic_file.h"
#include "core/text.h"

namespace rabbet::detail {
namespace {

std::chrono::milliseconds checked_timeout(double seconds) {
  if (std::isnan(seconds) || seconds <= 0 || seconds > 1e6)
    fail("Communicator: the timeout must be above 0 and at most 1000000 seconds, not ", seconds);
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

/// It lists the folder, since NFS remembers for up to a minute that a name was missing.
bool is_listed(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::directory_iterator entry(path.parent_path(), error);
  for (; !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
    if (entry->path().filename() == path.filename()) return true;
  }
  if (error) fail("Communicator: cannot read the folder ", path.parent_path().string(), ": ", error.message());
  return false;
}

}  // namespace

Meeting::Meeting(int own_rank, int ranks, std::filesystem::path folder, DeviceKind kind,
                 const CommunicatorOptions& options)
    : rank(own_rank),
      size(ranks),
      interface(options.interface),
      timeout(checked_timeout(options.timeout_seconds)),
      folder_(std::move(folder)) {
  if (size < 1 || rank < 0 || rank >= size) fail("Communicator: there is no rank ", rank, " in a group of ", size);
  if (if_nametoindex(interface.c_str()) == 0) fail("Communicator: there is no network interface '", interface, "'");
  if (size == 1) return;
  if (folder_.empty()) fail("Communicator: ", size, " ranks need a folder to meet in");
  const std::string own = cat(size, kind == DeviceKind::cpu ? " ranks on the CPU" : " ranks on GPUs");
  put(cat("rank-", rank), own);
  for (int other = 0; other < size; ++other) {
    if (const std::string theirs = get(cat("rank-", other)); theirs != own)
      fail("Communicator: rank ", rank, " expects ", own, ", but rank ", other, " expects ", theirs);
  }
}

void Meeting::put(const std::string& key, const std::string& value) {
  const std::filesystem::path path = path_of(key);
  if (is_listed(path)) {
    fail("Communicator: ", path.string(), " is there already: two processes are rank ", rank,
         ", or an earlier meeting failed. Use an empty folder");
  }
  try {
    AtomicFile file(path);
    file.write(value);
    file.commit(false);
  } catch (const Error& error) {
    fail("Communicator: ", path.string(), ": ", error.what());
  }
  written_.push_back(path);
}

std::string Meeting::get(const std::string& key) const {
  const std::filesystem::path path = path_of(key);
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  for (int pause = 1; !is_listed(path); pause = std::min(2 * pause, 100)) {
    if (std::chrono::steady_clock::now() > deadline) {
      fail("Communicator: a rank did not come within ", std::chrono::duration<double>(timeout).count(),
           " s: there is no ", path.string());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(pause));
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("Communicator: cannot read ", path.string());
  return {std::istreambuf_iterator<char>(file), {}};
}

void Meeting::leave() {
  std::error_code ignored;
  for (const std::filesystem::path& path : written_) std::filesystem::remove(path, ignored);
}

}  // namespace rabbet::detail
