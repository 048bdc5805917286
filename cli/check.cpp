// Folders in ONNX's test layout: model.onnx, and test_data_set_N/ with input_N.pb and output_N.pb.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>

#include "session.h"
#include "terminal.h"

namespace rabbet::cli {
namespace {

namespace fs = std::filesystem;

struct Tolerance {
  double relative;
  double absolute;
};

/// A sum's rounding error follows the size of its terms, not its own, so the absolute part scales with the whole
/// output.
Tolerance tolerance_for(DType dtype, Precision precision, double root_mean_square, const CheckFlags& flags) {
  Tolerance usual{1e-3, 1e-4};
  if (dtype == DType::f16 || precision != Precision::f32) usual = {1e-2, 2e-2};
  if (dtype == DType::bf16 || precision == Precision::bf16) usual = {5e-2, 1e-1};
  return {flags.rtol.value_or(usual.relative), flags.atol.value_or(usual.absolute * root_mean_square + 1e-7)};
}

/// Throws, with the first of them, if any pair of values does not `agree`.
template <class T, class Agree>
void require_agreement(const std::vector<T>& got, const std::vector<T>& expected, std::string_view name, Agree agree) {
  std::size_t wrong = 0;
  std::size_t first = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (!agree(got[i], expected[i]) && wrong++ == 0) first = i;
  }
  if (wrong == 0) return;
  fail("output '{}': {} of {} values differ; value {} is {}, not {}", name, wrong, got.size(), first, got[first],
       expected[first]);
}

/// The relative L2 error. Throws if the tensors differ by more than the tolerance.
double compare(const Tensor& result, const Tensor& reference, std::string_view name, Precision precision,
               const CheckFlags& flags) {
  if (result.spec() != reference.spec())
    fail("output '{}' is {}, not {}", name, to_string(result.spec()), to_string(reference.spec()));
  if (!is_floating(result.dtype())) {
    require_agreement(result.to_vector<std::int64_t>(), reference.to_vector<std::int64_t>(), name, std::equal_to{});
    return 0;
  }
  const std::vector<double> got = result.to_vector<double>();
  const std::vector<double> expected = reference.to_vector<double>();
  double signal = 0;
  double noise = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (!std::isfinite(expected[i])) continue;
    signal += expected[i] * expected[i];
    noise += (got[i] - expected[i]) * (got[i] - expected[i]);
  }
  const double root_mean_square = got.empty() ? 0 : std::sqrt(signal / static_cast<double>(got.size()));
  const Tolerance tolerance = tolerance_for(result.dtype(), precision, root_mean_square, flags);
  require_agreement(got, expected, name, [&](double value, double wanted) {
    if (!std::isfinite(wanted)) return value == wanted || (std::isnan(value) && std::isnan(wanted));
    return std::abs(value - wanted) <= tolerance.absolute + tolerance.relative * std::abs(wanted);
  });
  return std::sqrt(signal == 0 ? noise : noise / signal);
}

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
        worst = std::max(worst, compare(results[i], expected[i], ports[i].name, settings.compile.precision, flags));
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
  for (const std::string& folder : flags.folders) {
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
  fmt::print("{} of {} passed on {}\n", passed, flags.folders.size(), device.name());
  return passed == flags.folders.size() ? exit_done : exit_failed;
}

}  // namespace rabbet::cli
