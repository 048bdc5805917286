#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "atomic_file.h"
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

  void write(std::string_view text);
  void commit();

 private:
  template <class Work>
  void on_file(const Work& work);

  std::string path_;
  std::optional<detail::AtomicFile> file_;
};

}  // namespace rabbet::cli
