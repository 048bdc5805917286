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
  if (file < 0) fail_with_errno("cannot open");
  struct stat status{};
  if (::fstat(file, &status) != 0) fail_with_errno("cannot read");
  if (S_ISDIR(status.st_mode)) fail("is a folder, not a file");
  if (!S_ISREG(status.st_mode)) fail("is not a regular file");
  return {static_cast<std::size_t>(status.st_size), status.st_ino,
          status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

[[noreturn]] void fail_as_changed() { fail("changed while it was being read"); }

}  // namespace

InputFile::Descriptor::~Descriptor() { ::close(number); }

// Without O_NONBLOCK, opening a pipe would wait for a writer.
InputFile::InputFile(const std::string& path)
    : file_{::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)}, stamp_(stamp_of(file_.number)) {}

std::string InputFile::read(std::size_t offset, std::size_t most) const {
  std::string bytes(std::min(most, size() - std::min(offset, size())), '\0');
  read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void InputFile::read(std::size_t offset, std::span<std::byte> to) const {
  constexpr std::int64_t grain = 1 << 20;
  parallel_ranges(std::ssize(to), grain, [&](std::int64_t begin, std::int64_t end) {
    while (begin < end) {
      const ssize_t count = ::pread(file_.number, &to[begin], end - begin, static_cast<off_t>(offset) + begin);
      if (count == 0) fail_as_changed();
      if (count < 0 && errno != EINTR) fail_with_errno("cannot read");
      if (count > 0) begin += count;
    }
  });
}

void InputFile::check_unchanged(const Stamp& since) const {
  if (stamp_of(file_.number) != since) fail_as_changed();
}

}  // namespace rabbet::detail::formats
