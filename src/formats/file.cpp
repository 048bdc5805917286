#include "formats/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "core/parallel.h"
#include "formats/failure.h"

namespace rabbet::detail::formats {
namespace {

[[noreturn]] void fail_with_errno(std::string_view action) {
  fail("{}: {}", action, std::generic_category().message(errno));
}

InputFile::Stamp stamp_of(int file) {
  struct stat status{};
  if (::fstat(file, &status) != 0) fail_with_errno("cannot read");
  if (S_ISDIR(status.st_mode)) fail("is a folder, not a file");
  if (!S_ISREG(status.st_mode)) fail("is not a regular file");
  return {static_cast<std::size_t>(status.st_size), status.st_ino,
          status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

[[noreturn]] void fail_as_changed() { fail("changed while it was being read"); }

}  // namespace

struct InputFile::Descriptor {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  explicit Descriptor(const std::string& path) : number(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (number < 0) fail_with_errno("cannot open");
  }
  ~Descriptor() { ::close(number); }
  Descriptor(const Descriptor&) = delete;

  int number;
};

InputFile::InputFile(const std::string& path)
    : path_(path), file_(std::make_shared<Descriptor>(path)), stamp_(stamp_of(file_->number)), size_(stamp_.size) {}

InputFile InputFile::over(std::string_view bytes) {
  InputFile file;
  file.memory_ = bytes.data();
  file.stamp_.size = file.size_ = bytes.size();
  return file;
}

InputFile InputFile::part(std::size_t offset, std::size_t size) const {
  InputFile part = *this;
  part.begin_ += offset;
  part.size_ = size;
  return part;
}

InputFile InputFile::closed_between_uses() const {
  InputFile closed = *this;
  if (size_ == stamp_.size) closed.file_.reset();  // parts share one descriptor anyway
  return closed;
}

std::shared_ptr<const InputFile::Descriptor> InputFile::descriptor() const {
  return file_ || path_.empty() ? file_ : std::make_shared<Descriptor>(path_);
}

std::string InputFile::read(std::size_t offset, std::size_t most) const {
  std::string bytes(std::min(most, size() - std::min(offset, size())), '\0');
  if (!bytes.empty()) read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void InputFile::read(std::size_t offset, std::span<std::byte> to) const {
  constexpr std::int64_t grain = 1 << 20;
  if (offset > size_ || to.size() > size_ - offset) fail_as_changed();
  if (to.empty()) return;
  offset += begin_;
  const std::shared_ptr<const Descriptor> file = descriptor();
  if (!file) return parallel_copy(to.data(), memory_ + offset, to.size());
  parallel_ranges(std::ssize(to), grain, [&](std::int64_t begin, std::int64_t end) {
    while (begin < end) {
      const ssize_t count = ::pread(file->number, &to[begin], end - begin, static_cast<off_t>(offset) + begin);
      if (count == 0) fail_as_changed();
      if (count < 0 && errno != EINTR) fail_with_errno("cannot read");
      if (count > 0) begin += count;
    }
  });
}

void InputFile::check_unchanged(const Stamp& since) const {
  if (const auto file = descriptor(); file && stamp_of(file->number) != since) fail_as_changed();
}

}  // namespace rabbet::detail::formats
