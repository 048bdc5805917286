#include "output.h"

#include <unistd.h>

#include <cerrno>
#include <filesystem>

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

template <class Work>
void Output::on_file(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    fail("{}: {}", path_, error.what());
  }
}

Output::Output(std::string path) : path_(std::move(path)) {
  if (!path_.empty()) on_file([&] { file_.emplace(path_); });
}

void Output::write(std::string_view text) {
  if (file_) {
    on_file([&] { file_->write(text); });
  } else if (::isatty(STDOUT_FILENO) != 0) {
    clear_progress();
    fmt::print("{}", printable(text));
  } else if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size()) {
    fail("standard output: cannot write: {}", std::generic_category().message(errno));
  }
}

void Output::commit() {
  if (file_) on_file([&] { file_->commit(); });
}

}  // namespace rabbet::cli
