#include "backends/cuda/cudnn/engines.h"

#include <algorithm>
#include <charconv>
#include <map>

namespace rabbet::detail::cuda {
namespace {

constexpr size_t most_suggestions = 128;
constexpr size_t most_notes = 32;  // a newer cuDNN may have more notes, and more knobs, than these headers
constexpr size_t most_knobs = 64;

bool changes_the_numbers(cudnnBackendNumericalNote_t note, bool exact_f32) {
  switch (note) {
    case CUDNN_NUMERICAL_NOTE_TENSOR_CORE:
    case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS: return exact_f32;
    case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC:
    case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION:
    // These two spread one NaN or infinity over a whole tile.
    case CUDNN_NUMERICAL_NOTE_FFT:
    case CUDNN_NUMERICAL_NOTE_WINOGRAD: return true;
    default: return false;
  }
}

std::string name_of(const Descriptor& engine, const Descriptor& config) {
  std::map<int, int64_t> knobs;
  for (const Descriptor& knob :
       config.read_descriptors(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, most_knobs)) {
    knobs[knob.read<cudnnBackendKnobType_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE)] =
        knob.read<int64_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE);
  }
  std::string name = cat("eng", engine.read<int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX));
  for (const auto& [knob, value] : knobs) name += cat("_k", knob, '=', value);
  return name;
}

/// Removes a prefix and the number after it.
int64_t take_number(std::string_view& text, std::string_view prefix) {
  int64_t number = 0;
  if (text.starts_with(prefix)) {
    const auto [end, error] = std::from_chars(text.begin() + prefix.size(), text.end(), number);
    text = {end, text.end()};
    if (error == std::errc()) return number;
  }
  fail("the name is not that of a cuDNN engine");
}

}  // namespace

std::vector<std::string> suggested_engines(const Descriptor& graph, cudnnBackendHeurMode_t mode, bool exact_f32,
                                           size_t most) {
  Descriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristic.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph).set(CUDNN_ATTR_ENGINEHEUR_MODE, mode).finalize();
  std::vector<std::string> names;
  for (const Descriptor& config : heuristic.read_descriptors(CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                                             CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, most_suggestions)) {
    if (names.size() == most) break;
    const Descriptor engine =
        config.read_descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
    const auto notes = engine.read_all<cudnnBackendNumericalNote_t>(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, most_notes);
    if (std::ranges::none_of(notes, [&](auto note) { return changes_the_numbers(note, exact_f32); }))
      names.push_back(name_of(engine, config));
  }
  return names;
}

Descriptor execution_plan(const Descriptor& graph, const std::string& engine, cudnnHandle_t handle) {
  std::string_view rest = engine;
  Descriptor config(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  config.set(CUDNN_ATTR_ENGINECFG_ENGINE, Descriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR)
                                              .set(CUDNN_ATTR_ENGINE_OPERATION_GRAPH, graph)
                                              .set(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, take_number(rest, "eng"))
                                              .finalize());
  std::vector<Descriptor> knobs;
  while (!rest.empty()) {
    const auto knob = static_cast<cudnnBackendKnobType_t>(take_number(rest, "_k"));
    knobs.emplace_back(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR)
        .set(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, knob)
        .set(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, take_number(rest, "="))
        .finalize();
  }
  if (!knobs.empty()) config.set(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, knobs);
  return Descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
      .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, handle)
      .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config.finalize())
      .finalize();
}

}  // namespace rabbet::detail::cuda
