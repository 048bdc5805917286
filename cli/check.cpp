// Folders in ONNX's test layout: model.onnx, and test_data_set_N/ with input_N.pb and output_N.pb.
#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <map>

#include "comparison.h"
#include "session.h"
#include "terminal.h"

namespace rabbet::cli {
namespace {

namespace fs = std::filesystem;

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

/// All that there are, and at least `count`.
NamedTensors read_tensors(const fs::path& data_set, std::string_view role, std::size_t count,
                          const ReadLimits& limits) {
  NamedTensors tensors;
  for (std::error_code ignored;;) {
    const fs::path path = data_set / fmt::format("{}_{}.pb", role, tensors.size());
    if (tensors.size() >= count && !fs::exists(path, ignored)) return tensors;
    tensors.push_back(load_named_onnx_tensor(path, limits));
  }
}

/// The input that each file is for: by the names in them if those fit, and otherwise by their order.
std::vector<std::string> inputs_for(const NamedTensors& given, const Model& model) {
  std::vector<std::string> required = names_of(model.inputs());
  std::vector<std::string> all = names_of(model.with_inputs(names_of(model.optional_inputs())).inputs());
  std::vector<std::string> names;
  for (const auto& named : given) names.push_back(named.first);
  const auto is_among = [](const std::vector<std::string>& list) {
    return [&list](const std::string& name) { return std::ranges::count(list, name) == 1; };
  };
  if (std::ranges::all_of(names, is_among(all)) && std::ranges::all_of(names, is_among(names)) &&
      std::ranges::all_of(required, is_among(names))) {
    return names;
  }
  if (given.size() == required.size()) return required;
  if (given.size() != all.size())
    fail("it has {} inputs whose names do not tell what they are, and the model takes {}", given.size(),
         required.size());
  return all;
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
  const Model model = load_onnx(fs::path(folder) / "model.onnx", settings.limits);
  const std::vector<Port>& ports = model.outputs();
  std::map<std::vector<std::string>, Session> sessions;
  sessions.try_emplace(names_of(model.inputs()), model, settings, device);
  double worst = 0;
  for (const fs::path& data_set : data_sets) {
    const NamedTensors given = read_tensors(data_set, "input", model.inputs().size(), settings.limits);
    const NamedTensors expected = read_tensors(data_set, "output", ports.size(), settings.limits);
    try {
      if (expected.size() > ports.size())
        fail("it has {} outputs, and the model gives {}", expected.size(), ports.size());
      const std::vector<std::string> names = inputs_for(given, model);
      const Session& session = sessions.try_emplace(names, model.with_inputs(names), settings, device).first->second;
      std::vector<Tensor> inputs;
      for (const Port& port : session.model.inputs())
        inputs.push_back(given[std::ranges::find(names, port.name) - names.begin()].second);
      const std::vector<Tensor> results = session.run(inputs);
      for (std::size_t i = 0; i < ports.size(); ++i) {
        worst = std::max(worst, compare(results[i], expected[i].second, "output '" + ports[i].name + "'",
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
