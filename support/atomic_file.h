// The one way in which the library, its cache and the program replace a file. Errors leave the path to the caller.
#pragma once

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "rabbet/error.h"

namespace rabbet::detail {

/// Collects bytes in a draft beside the file, since a rename is atomic only within one file system. Only `commit`
/// touches the file itself.
class AtomicFile {
 public:
  static constexpr std::string_view draft_prefix = ".rabbet-";

  explicit AtomicFile(const std::filesystem::path& path) : target_(path) {
    namespace fs = std::filesystem;
    std::error_code error;
    const fs::file_status old = fs::status(path, error);
    if (fs::is_directory(old)) throw Error("is a folder, not a file");
    if (fs::exists(old) && !fs::is_regular_file(old)) throw Error("is not a regular file, so it cannot be replaced");
    // Links survive, even one to a file that is not there yet. A loop of them has no status.
    while (fs::status_known(old) && fs::is_symlink(target_, error))
      target_ = target_.parent_path() / fs::read_symlink(target_, error);

    static std::atomic<unsigned> drafts = 0;
    const auto now = std::chrono::system_clock::now().time_since_epoch().count();
    draft_ = target_.parent_path() / (std::string(draft_prefix) + std::to_string(::getpid()) + '-' +
                                      std::to_string(drafts++) + '-' + std::to_string(now));
    file_.reset(std::fopen(draft_.c_str(), "wxe"));
    check(file_ != nullptr);
    if (fs::exists(old)) fs::permissions(draft_, old.permissions() & fs::perms::all, error);
  }

  ~AtomicFile() {
    if (file_) std::remove(draft_.c_str());
  }

  void write(std::string_view bytes) {
    check(bytes.empty() || std::fwrite(bytes.data(), bytes.size(), 1, file_.get()) == 1);
  }

  /// What is not `durable` may be damaged by a power cut.
  void commit(bool durable = true) {
    check(std::fflush(file_.get()) == 0 && (!durable || ::fsync(::fileno(file_.get())) == 0) &&
          std::rename(draft_.c_str(), target_.c_str()) == 0);
    file_.reset();
  }

 private:
  static void check(bool worked) {
    if (!worked) throw Error("cannot write: " + std::generic_category().message(errno));
  }

  std::filesystem::path target_;
  std::filesystem::path draft_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{nullptr, std::fclose};
};

}  // namespace rabbet::detail
