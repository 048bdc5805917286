#include <algorithm>
#include <filesystem>

#include "classes.h"
#include "inputs.h"
#include "output.h"
#include "rabbet/elementwise.h"
#include "rabbet/views.h"
#include "session.h"
#include "terminal.h"

namespace rabbet::cli {
namespace {

using Results = std::vector<Tensor>;

/// Without the rows that only filled a model's fixed batch.
Results run_sample(const Session& session, const Sample& sample) {
  Results results = session.run(sample.arguments);
  if (!sample.is_image || sample.arguments.front().rank() != 4) return results;
  for (Tensor& result : results) {
    if (result.rank() > 0 && result.dim(0) == sample.arguments.front().dim(0)) result = slice(result, 0, 0, 1);
  }
  return results;
}

void print_top(const Sample& sample, const Port& port, const Tensor& output, const RunFlags& flags,
               const std::vector<std::string>& label_lines) {
  const Tensor scores = scores_of(port.name, output);
  const auto names = flags.labels.empty() ? label_lines : class_names(label_lines, scores.dim(1), flags.labels);
  const std::string& title = sample.title.empty() ? port.name : sample.title;
  for (std::int64_t row = 0; row < scores.dim(0); ++row) {
    print_classes(scores.dim(0) == 1 ? title : fmt::format("{}[{}]", title, row), select(scores, 0, row),
                  flags.top.value_or(default_top), names);
  }
}

void print_values(const Sample& sample, const std::vector<Port>& ports, const Results& results) {
  if (!sample.title.empty()) fmt::print("{}\n", printable(sample.title));
  for (std::size_t i = 0; i < ports.size(); ++i)
    fmt::print("{}: {}\n", printable(ports[i].name), to_string(results[i]));
}

void make_folder(const std::string& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) fail("{}: cannot make the folder: {}", path, error.message());
}

std::vector<std::string> output_paths(const std::string& folder, std::size_t count) {
  std::vector<std::string> paths(count);
  for (std::size_t i = 0; i < count; ++i) paths[i] = std::filesystem::path(folder) / fmt::format("output_{}.npy", i);
  return paths;
}

/// The results of several files are joined along the first axis, in the files' order.
void save_outputs(const std::vector<Port>& ports, const std::vector<Results>& calls, const std::string& folder) {
  std::vector<Tensor> outputs;
  for (std::size_t i = 0; i < ports.size(); ++i) {
    std::vector<Tensor> parts;
    for (const Results& results : calls) parts.push_back(results[i]);
    const Tensor joined = parts.size() == 1 ? parts.front() : parts.front().rank() == 0 ? stack(parts) : concat(parts);
    const DType dtype = joined.dtype();
    const bool numpy_lacks_it = dtype == DType::bf16 || dtype == DType::f8e4m3 || dtype == DType::f8e5m2;
    outputs.push_back(numpy_lacks_it ? cast(joined, DType::f32) : joined);
  }
  const std::vector<std::string> paths = output_paths(folder, ports.size());
  for (std::size_t i = 0; i < ports.size(); ++i) {
    save_npy(paths[i], outputs[i]);
    fmt::print("{}: {} {}\n", printable(paths[i]), printable(ports[i].name), to_string(outputs[i].spec()));
  }
}

}  // namespace

int run(Request request, const RunFlags& flags) {
  const Model model = load_model_with_defaults(request);
  std::error_code ignored;
  if (request.files.size() == 1 && std::filesystem::is_directory(request.files.front(), ignored))
    return run_folder(model, request, flags);
  if (flags.batch || flags.format != TableFormat::by_name)
    throw BadUsage("--batch and --format need one folder in place of files");

  // Everything that may be wrong with the files shows before the time goes into tuning.
  const Session session(model, request.settings, devices_named(request.settings.device).front());
  const std::vector<Sample> samples = read_samples(session.model, request);
  const std::vector<std::string> label_lines =
      flags.labels.empty() ? std::vector<std::string>{} : read_lines(flags.labels);
  const bool saving = !flags.out.empty();
  if (saving) {
    make_folder(flags.out);
    refuse_overwriting(output_paths(flags.out, session.model.outputs().size()),
                       inputs_of(request, session.model, flags.labels));
  }

  std::vector<Results> calls;
  for (const Sample& sample : samples) calls.push_back(run_sample(session, sample));
  const std::vector<Port>& ports = session.model.outputs();
  if (saving) save_outputs(ports, calls, flags.out);

  for (std::size_t i = 0; i < samples.size(); ++i) {
    const bool is_classifier = samples[i].is_image && ports.size() == 1 && as_scores(calls[i].front()).defined();
    if (flags.top || !flags.labels.empty() || (is_classifier && !saving)) {
      print_top(samples[i], ports.front(), calls[i].front(), flags, label_lines);
    } else if (!saving) {
      print_values(samples[i], ports, calls[i]);
    }
  }
  return exit_done;
}

}  // namespace rabbet::cli
