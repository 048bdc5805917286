#include "output.h"

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>

#include "terminal.h"

namespace rabbet::cli {

namespace fs = std::filesystem;

Output::Output(std::string path) : path_(std::move(path)), target_(path_) {
  if (path_.empty()) return;
  std::error_code ignored;
  const fs::file_status old = fs::status(path_, ignored);
  if (fs::exists(old)) {
    if (!fs::is_regular_file(old)) fail("{}: is not a regular file, so it cannot be replaced", path_);
    target_ = fs::canonical(path_);
  }
  draft_ = fs::path(target_).replace_filename(fmt::format(".rabbet-{:08x}", std::random_device()()));
  file_.reset(std::fopen(draft_.c_str(), "wx"));
  if (!file_) fail_to_write();
  if (fs::exists(old)) fs::permissions(draft_, old.permissions(), ignored);
}

Output::~Output() {
  if (file_) std::remove(draft_.c_str());
}

void Output::write(std::string_view text) {
  if (!file_ && ::isatty(STDOUT_FILENO) != 0) {
    clear_progress();
    fmt::print("{}", printable(text));
  } else if (std::fwrite(text.data(), 1, text.size(), file_ ? file_.get() : stdout) != text.size()) {
    fail_to_write();
  }
}

void Output::commit() {
  if (!file_) return;
  if (std::fflush(file_.get()) != 0 || ::fsync(::fileno(file_.get())) != 0 ||
      std::rename(draft_.c_str(), target_.c_str()) != 0) {
    fail_to_write();
  }
  file_.reset();
}

void Output::fail_to_write() const {
  fail("{}: cannot write: {}", path_.empty() ? "standard output" : path_, std::generic_category().message(errno));
}

}  // namespace rabbet::cli
