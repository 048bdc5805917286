#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <string>

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  // A run starts from a cold cache of its own, unless it is given one.
  std::string scratch = std::filesystem::temp_directory_path() / "rabbet-tests-XXXXXX";
  if (mkdtemp(scratch.data()) == nullptr) return 1;
  setenv("RABBET_CACHE_DIR", scratch.c_str(), /*overwrite=*/0);
  const int status = RUN_ALL_TESTS();
  std::filesystem::remove_all(scratch);
  return status;
}
