#pragma once

#include <cstdio>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "rabbet/onnx.h"

namespace rabbet::cli {

struct Request;

/// The model's own files, those that it is given, and `labels`.
std::vector<std::string> inputs_of(const Request& request, const Model& model, const std::string& labels = "");
/// Fails if two outputs are one file, or if one is a [NAME=]FILE of `inputs`. Empty paths do not count.
void refuse_overwriting(const std::vector<std::string>& outputs, const std::vector<std::string>& inputs);

/// Text for standard output, or for a file that `commit` replaces in one step. Until then it is in a draft beside it.
class Output {
 public:
  /// An empty path is standard output.
  explicit Output(std::string path);
  ~Output();
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;

  void write(std::string_view text);
  void commit();

 private:
  [[noreturn]] void fail_to_write() const;

  std::string path_;
  std::string target_;  ///< The file behind any links.
  std::string draft_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{nullptr, std::fclose};
};

}  // namespace rabbet::cli
