// Folders in ONNX's test layout: model.onnx, and test_data_set_N/ with input_N.pb and output_N.pb.
#include <algorithm>
#include <cstdio>
#include <filesystem>

#include "comparison.h"
#include "session.h"
#include "terminal.h"

namespace rabbet::cli {
namespace {

namespace fs = std::filesystem;

std::vector<Tensor> read_tensors(const fs::path& data_set, std::string_view role, std::size_t count,
                                 const ReadLimits& limits) {
  std::vector<Tensor> tensors;
  for (std::size_t i = 0; i < count; ++i)
    tensors.push_back(load_onnx_tensor(data_set / fmt::format("{}_{}.pb", role, i), limits));
  return tensors;
}

std::vector<fs::path> find_data_sets(const std::string& folder) {
  std::vector<fs::path> data_sets;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (entry.path().filename().string().starts_with("test_data_set_")) data_sets.push_back(entry.path());
  }
  if (error == std::errc::not_a_directory) fail("it is no folder; to check a model's file, add --against");
  if (error) fail("cannot open the folder: {}", error.message());
  if (data_sets.empty()) fail("it holds no test_data_set_* folder");
  std::ranges::sort(data_sets);
  return data_sets;
}

/// The largest relative L2 error of any output. Throws at the first that is wrong.
double check_folder(const std::string& folder, const Settings& settings, Device device, const CheckFlags& flags) {
  const std::vector<fs::path> data_sets = find_data_sets(folder);
  const Session session(fs::path(folder) / "model.onnx", settings, device);
  const std::vector<Port>& ports = session.model.outputs();
  double worst = 0;
  for (const fs::path& data_set : data_sets) {
    const std::vector<Tensor> inputs = read_tensors(data_set, "input", session.model.inputs().size(), settings.limits);
    const std::vector<Tensor> expected = read_tensors(data_set, "output", ports.size(), settings.limits);
    try {
      const std::vector<Tensor> results = session.run(inputs);
      for (std::size_t i = 0; i < ports.size(); ++i) {
        worst = std::max(worst, compare(results[i], expected[i], "output '" + ports[i].name + "'",
                                        settings.compile.precision, flags));
      }
    } catch (const Error& error) {
      fail("{}: {}", data_set.filename().string(), error.what());
    }
  }
  return worst;
}

}  // namespace

int check(const Settings& settings, const CheckFlags& flags) {
  const Device device = devices_named(settings.device).front();
  std::size_t passed = 0;
  for (const std::string& folder : flags.paths) {
    try {
      const double error = check_folder(folder, settings, device, flags);
      fmt::print("PASS {} (relative L2 error {:.1e})\n", printable(folder), error);
      ++passed;
    } catch (const Error& error) {
      clear_progress();
      fmt::print("FAIL {}: {}\n", printable(folder), printable(error.what()));
    }
    std::fflush(stdout);
  }
  fmt::print("{} of {} passed on {}\n", passed, flags.paths.size(), device.name());
  return passed == flags.paths.size() ? exit_done : exit_failed;
}

}  // namespace rabbet::cli
