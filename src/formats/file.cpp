#include "formats/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <filesystem>
#include <system_error>

#include "core/poison.h"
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

std::size_t rest_of_page(std::size_t size) { return -size % static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

}  // namespace

Descriptor::Descriptor(int number, std::string_view action) : number_(number) {
  if (number < 0) fail_with_errno(action);
}

Descriptor::~Descriptor() { ::close(number_); }

MappedFile::MappedFile(const std::string& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), "cannot open");
  struct stat status{};
  if (::fstat(file.number(), &status) != 0) fail_with_errno("cannot read");
  require_regular(status);
  size_ = static_cast<std::size_t>(status.st_size);
  if (size_ == 0) return;
  address_ = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (address_ == MAP_FAILED) fail_with_errno("cannot map");
  poison(bytes().end(), rest_of_page(size_));
}

MappedFile::~MappedFile() {
  if (size_ == 0) return;
  unpoison(bytes().end(), rest_of_page(size_));
  ::munmap(address_, size_);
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
