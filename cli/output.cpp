#include "output.h"

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>

#include "commands.h"
#include "terminal.h"

namespace rabbet::cli {

namespace fs = std::filesystem;

namespace {

/// Where a file is, or would be made.
fs::path place_of(const std::string& path) {
  std::error_code ignored;
  return fs::weakly_canonical(fs::absolute(path, ignored), ignored);
}

}  // namespace

std::vector<std::string> inputs_of(const Request& request, const Model& model, const std::string& labels) {
  std::vector<std::string> inputs = model.files();
  inputs.insert(inputs.end(), request.files.begin(), request.files.end());
  inputs.insert(inputs.end(), request.default_files.begin(), request.default_files.end());
  inputs.push_back(labels);
  return inputs;
}

void refuse_overwriting(const std::vector<std::string>& outputs, const std::vector<std::string>& inputs) {
  std::error_code ignored;
  std::vector<std::string> read;
  for (std::string word : inputs) {
    while (!fs::exists(word, ignored) && word.find('=') != std::string::npos) word.erase(0, word.find('=') + 1);
    read.push_back(word);
  }
  for (auto output = outputs.begin(); output != outputs.end(); ++output) {
    if (output->empty()) continue;
    for (const std::string& input : read) {
      if (fs::equivalent(*output, input, ignored)) fail("{}: is also an input, so it will not be overwritten", *output);
    }
    const fs::path place = place_of(*output);
    for (auto other = outputs.begin(); other != output; ++other) {
      if (fs::equivalent(*output, *other, ignored) || (!place.empty() && place == place_of(*other)))
        fail("{} and {}: two outputs cannot be one file", *other, *output);
    }
  }
}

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
