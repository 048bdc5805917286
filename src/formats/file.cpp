#include "formats/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <filesystem>
#include <system_error>

#include "core/parallel.h"
#include "formats/failure.h"

namespace rabbet::detail::formats {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_with_errno(std::string_view action) {
  fail(action, ": ", std::generic_category().message(errno));
}

void require_regular(const struct stat& status) {
  if (S_ISDIR(status.st_mode)) fail("is a folder, not a file");
  if (!S_ISREG(status.st_mode)) fail("is not a regular file");
}

/// The file behind any links, which are to survive its replacement.
std::string replaceable_target(const std::string& path) {
  struct stat status{};
  std::error_code error;
  if (::stat(path.c_str(), &status) != 0) {
    if (errno != ENOENT) return path;
    const fs::path missing = fs::read_symlink(path, error);
    return error ? path : replaceable_target(fs::path(path).parent_path() / missing);
  }
  require_regular(status);
  const fs::path target = fs::canonical(path, error);
  return error ? path : target.string();
}

/// In the target's folder, because a rename is atomic only within one file system.
std::string draft_beside(const std::string& target) {
  static std::atomic<unsigned> drafts = 0;
  const auto now = std::chrono::system_clock::now().time_since_epoch().count();
  return fs::path(target).replace_filename(text(".rabbet-", ::getpid(), "-", drafts++, "-", now)).string();
}

InputFile::Stamp stamp_of(const Descriptor& file) {
  struct stat status{};
  if (::fstat(file.number(), &status) != 0) fail_with_errno("cannot read");
  require_regular(status);
  return {static_cast<std::size_t>(status.st_size), status.st_ino,
          status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

[[noreturn]] void fail_as_changed() { fail("changed while it was being read"); }

}  // namespace

Descriptor::Descriptor(int number, std::string_view action) : number_(number) {
  if (number < 0) fail_with_errno(action);
}

Descriptor::~Descriptor() { ::close(number_); }

// Without O_NONBLOCK, opening a pipe would wait for a writer.
InputFile::InputFile(const std::string& path)
    : file_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), "cannot open"), stamp_(stamp_of(file_)) {}

std::string InputFile::read(std::size_t offset, std::size_t most) const {
  std::string bytes(std::min(most, size() - std::min(offset, size())), '\0');
  read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void InputFile::read(std::size_t offset, std::span<std::byte> to) const {
  constexpr std::int64_t grain = 1 << 20;
  parallel_ranges(std::ssize(to), grain, [&](std::int64_t begin, std::int64_t end) {
    while (begin < end) {
      const ssize_t count = ::pread(file_.number(), &to[begin], end - begin, static_cast<off_t>(offset) + begin);
      if (count == 0) fail_as_changed();
      if (count < 0 && errno != EINTR) fail_with_errno("cannot read");
      if (count > 0) begin += count;
    }
  });
}

void InputFile::check_unchanged(const Stamp& since) const {
  if (stamp_of(file_) != since) fail_as_changed();
}

AtomicFile::AtomicFile(const std::string& path)
    : target_(replaceable_target(path)),
      draft_(draft_beside(target_)),
      file_(::open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666), "cannot write") {
  struct stat old{};
  if (::stat(target_.c_str(), &old) == 0) ::fchmod(file_.number(), old.st_mode & 0777);
}

AtomicFile::~AtomicFile() {
  if (!committed_) ::unlink(draft_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file_.number(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_with_errno("cannot write");
    if (written > 0) bytes.remove_prefix(static_cast<std::size_t>(written));
  }
}

void AtomicFile::commit() {
  if (::fsync(file_.number()) != 0 || ::rename(draft_.c_str(), target_.c_str()) != 0) fail_with_errno("cannot write");
  committed_ = true;
}

}  // namespace rabbet::detail::formats
