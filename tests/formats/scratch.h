#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

#include "support/support.h"

namespace rabbet::test {

/// A test with a folder of its own.
class ScratchTest : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(::mkdtemp(folder_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::string path(const std::string& name = "file") const { return folder_ + "/" + name; }
  std::ptrdiff_t file_count() const { return std::distance(std::filesystem::directory_iterator(folder_), {}); }

  std::string write(const std::string& contents) const {
    std::filesystem::remove(path());
    std::ofstream(path(), std::ios::binary) << contents;
    return path();
  }

  std::string contents() const {
    std::ifstream file(path(), std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
  }

 private:
  std::string folder_ = std::filesystem::temp_directory_path() / "rabbet-test-XXXXXX";
};

}  // namespace rabbet::test
