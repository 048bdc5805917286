#include "inputs.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <random>

#include "listing.h"
#include "rabbet/creation.h"
#include "rabbet/elementwise.h"
#include "rabbet/reductions.h"
#include "rabbet/views.h"
#include "terminal.h"

namespace rabbet::cli {
namespace {

using Ports = std::vector<Port>;

std::string listing(const Ports& ports) {
  std::string text;
  for (const Port& port : ports) text += fmt::format("{}'{}' {}", text.empty() ? "" : ", ", port.name, to_string(port));
  return ports.empty() ? "the model has no inputs" : "the model takes " + text;
}

template <class T>
struct Named {
  std::string name;
  T value;
};

/// Gives each port what names it, and then the unnamed values in order to the ports that are still free.
template <class T>
std::vector<std::optional<T>> assign(const std::vector<Named<T>>& given, const Ports& ports, std::vector<bool>& taken,
                                     std::string_view what) {
  std::vector<std::optional<T>> bound(ports.size());
  const auto give = [&](std::size_t index, const T& value) {
    if (taken[index]) fail("input '{}' is given twice", ports[index].name);
    taken[index] = true;
    bound[index] = value;
  };
  for (const auto& [name, value] : given) {
    if (name.empty()) continue;
    const auto port = std::ranges::find(ports, name, &Port::name);
    if (port == ports.end()) fail("there is no input '{}': {}", name, listing(ports));
    give(port - ports.begin(), value);
  }
  for (const auto& [name, value] : given) {
    if (!name.empty()) continue;
    const auto free = std::find(taken.begin(), taken.end(), false);
    if (free == taken.end()) fail("too many {}: {}", what, listing(ports));
    give(free - taken.begin(), value);
  }
  return bound;
}

/// Both names and paths may hold '=', so what exists decides where a word is cut.
Named<std::string> split_file(const std::string& word, const Ports& ports) {
  for (const Port& port : ports) {
    if (word.starts_with(port.name + "=")) return {port.name, word.substr(port.name.size() + 1)};
  }
  const std::size_t equals = word.find('=');
  std::error_code ignored;
  if (equals == std::string::npos || std::filesystem::exists(word, ignored) ||
      !std::filesystem::exists(word.substr(equals + 1), ignored)) {
    return {"", word};
  }
  return {word.substr(0, equals), word.substr(equals + 1)};
}

std::vector<Named<std::string>> split_files(const Request& request, const Ports& ports) {
  std::vector<Named<std::string>> files;
  for (const std::string& word : request.files) files.push_back(split_file(word, ports));
  return files;
}

enum class FileKind : std::uint8_t { npy, onnx_tensor, image };

/// By the contents where they tell. The extension picks the reader for the rest, which then says what is wrong.
FileKind kind_of(const std::string& path, const Port& port) {
  std::array<char, 6> start{};
  std::error_code ignored;
  if (std::filesystem::is_regular_file(path, ignored))
    std::ifstream(path, std::ios::binary).read(start.data(), start.size());
  const std::string_view signature(start.data(), start.size());
  if (signature == "\x93NUMPY") return FileKind::npy;
  if (signature.starts_with("\xff\xd8\xff") || signature.starts_with("\x89PNG")) return FileKind::image;

  const std::string extension = extension_of(path);
  if (extension == ".pb") return FileKind::onnx_tensor;
  const bool may_be_image = !extension.starts_with(".np") && (!port.dims || port.dims->size() >= 3);
  return may_be_image ? FileKind::image : FileKind::npy;
}

/// NumPy writes f64 and i64 unless told otherwise. Rounding a float is harmless; changing a number is not.
Tensor converted(const Tensor& values, const Port& port, const std::string& path) {
  if (values.dtype() == port.dtype) return values;
  Tensor result = cast(values, port.dtype);
  Tensor kept = is_floating(port.dtype) ? equal(isfinite(result), isfinite(values)) : equal(result, values);
  if (port.dtype == DType::f8e4m3) kept = kept & logical_not(abs(cast(values, DType::f32)) > 464);  // it saturates
  if (all(kept).item<bool>()) return result;
  fail("{}: holds {} values that do not fit input '{}', which is {}", path, to_string(values.dtype()), port.name,
       to_string(port));
}

void check_shape(const Shape& shape, const Port& port, std::string_view source) {
  const auto fits = [](const Dimension& dim, std::int64_t size) { return dim.size.value_or(size) == size; };
  if (!port.dims || std::ranges::equal(*port.dims, shape, fits)) return;
  fail("{}: input '{}' expects {}, but got {}", source, port.name, to_string(port), to_string(shape));
}

/// The sizes that known shapes give to names such as "batch".
using Symbols = std::map<std::string, std::int64_t>;

Shape declared_shape(const Port& port, const Symbols& symbols) {
  const auto ask = [&] {
    fail("input '{0}' is {1}: give its sizes with --shape {0}=AxBx...", port.name, to_string(port));
  };
  if (!port.dims) ask();
  Shape shape;
  for (const Dimension& dim : *port.dims) {
    const auto symbol = symbols.find(dim.name);
    if (!dim.size && symbol == symbols.end() && !shape.empty()) ask();
    shape.push_back(dim.size.value_or(symbol == symbols.end() ? 1 : symbol->second));
  }
  return shape;
}

struct Inputs {
  std::vector<TensorSpec> specs;
  std::vector<Tensor> values;  ///< Undefined for an input without a file.
};

Inputs resolve(const Model& model, Request request) {
  const Ports& ports = model.inputs();
  if (const auto& engine = model.engine();
      engine && !engine->shapes.empty() && request.shapes.empty() && request.files.empty())
    request.shapes = in_order(engine->shapes.front());
  std::vector<Named<Shape>> named;
  std::vector<Named<Shape>> unnamed;
  for (const NamedShape& flag : request.shapes)
    (flag.name.empty() ? unnamed : named).push_back({flag.name, flag.shape});
  std::vector<bool> taken(ports.size());
  auto shapes = assign(named, ports, taken, "shapes");
  const auto files = assign(split_files(request, ports), ports, taken, "files");
  std::ranges::transform(assign(unnamed, ports, taken, "shapes"), shapes, shapes.begin(),
                         [](const auto& by_place, const auto& by_name) { return by_place ? by_place : by_name; });

  Inputs inputs{{}, std::vector<Tensor>(ports.size())};
  Symbols symbols;
  for (std::size_t i = 0; i < ports.size(); ++i) {
    if (files[i]) {
      inputs.values[i] = read_file(*files[i], ports[i], request).arguments.front();
      shapes[i] = inputs.values[i].shape();
    }
    if (!shapes[i] || !ports[i].dims) continue;
    check_shape(*shapes[i], ports[i], "--shape");
    for (std::size_t axis = 0; axis < shapes[i]->size(); ++axis)
      symbols.emplace((*ports[i].dims)[axis].name, (*shapes[i])[axis]);
  }
  symbols.erase("");
  for (std::size_t i = 0; i < ports.size(); ++i) {
    inputs.specs.push_back({shapes[i] ? *shapes[i] : declared_shape(ports[i], symbols), ports[i].dtype});
  }
  return inputs;
}

/// Bytes are pixels. Other integers are ids, masks or lengths, for which only 1 is valid in any model.
Tensor random_values(const TensorSpec& spec, std::mt19937& generator) {
  if (!is_floating(spec.dtype) && spec.dtype != DType::u8) return ones(spec.shape, spec.dtype);
  const Tensor values = empty(spec.shape);
  auto* first = static_cast<float*>(values.mutable_data());
  std::normal_distribution<float> distribution(spec.dtype == DType::u8 ? 128 : 0, spec.dtype == DType::u8 ? 50 : 1);
  std::generate_n(first, values.size(), [&] { return distribution(generator); });
  return cast(values, spec.dtype);
}

}  // namespace

Model load_model(const Request& request) {
  const Model model = load_onnx(request.model, request.settings.limits);
  std::vector<std::string> named;
  for (const Port& port : model.optional_inputs()) {
    const auto names_it = [&](const std::string& word) { return word.starts_with(port.name + "="); };
    if (std::ranges::any_of(request.files, names_it) ||
        std::ranges::count(request.shapes, port.name, &NamedShape::name) > 0)
      named.push_back(port.name);
  }
  return model.with_inputs(named);
}

Model load_model_with_defaults(Request& request) {
  const Model model = load_onnx(request.model, request.settings.limits);
  std::map<std::string, Tensor> defaults;
  for (const Port& port : model.optional_inputs()) {
    const auto names_it = [&](const std::string& word) { return word.starts_with(port.name + "="); };
    const auto word = std::ranges::find_if(request.files, names_it);
    if (word == request.files.end()) continue;
    defaults[port.name] = read_file(word->substr(port.name.size() + 1), port, request).arguments.front();
    request.default_files.push_back(*word);
    if (std::erase_if(request.files, names_it) > 1) fail("input '{}' is given twice", port.name);
  }
  return model.with_defaults(defaults);
}

Sample read_file(const std::string& path, const Port& port, const Request& request, BatchAxis batch_axis) {
  const ReadLimits& limits = request.settings.limits;
  const FileKind kind = kind_of(path, port);
  if (kind == FileKind::image) return {path, {image_argument(load_image(path, limits), port, request.images)}, true};
  Tensor values = kind == FileKind::npy ? load_npy(path, limits) : load_onnx_tensor(path, limits);
  const bool lacks_batch = port.dims && std::ssize(*port.dims) == values.rank() + 1;
  if (batch_axis == BatchAxis::optional && lacks_batch && port.dims->front().size.value_or(1) == 1)
    values = unsqueeze(values, 0);
  check_shape(values.shape(), port, path);
  return {path, {converted(values, port, path)}};
}

std::vector<Sample> read_samples(const Model& model, const Request& request) {
  const Ports& ports = model.inputs();
  const std::vector<Named<std::string>> files = split_files(request, ports);
  if (ports.size() == 1 && !files.empty()) {
    std::vector<Sample> samples;
    for (const auto& [name, path] : files) {
      if (!name.empty() && name != ports.front().name) fail("there is no input '{}': {}", name, listing(ports));
      samples.push_back(read_file(path, ports.front(), request));
    }
    return samples;
  }

  std::vector<bool> taken(ports.size());
  const auto paths = assign(files, ports, taken, "files");
  Sample sample;
  for (std::size_t i = 0; i < ports.size(); ++i) {
    if (!paths[i]) fail("no file for input '{}': {}", ports[i].name, listing(ports));
    sample.arguments.push_back(read_file(*paths[i], ports[i], request).arguments.front());
  }
  return {sample};
}

std::vector<NamedShape> in_order(const std::vector<Shape>& shapes) {
  std::vector<NamedShape> unnamed;
  for (const Shape& shape : shapes) unnamed.push_back({"", shape});
  return unnamed;
}

std::vector<TensorSpec> input_specs(const Model& model, const Request& request) {
  return resolve(model, request).specs;
}

std::vector<Tensor> files_or_random(const Model& model, const Request& request) {
  Inputs inputs = resolve(model, request);
  std::mt19937 generator(0);
  for (std::size_t i = 0; i < inputs.values.size(); ++i) {
    if (!inputs.values[i].defined()) inputs.values[i] = random_values(inputs.specs[i], generator);
  }
  return inputs.values;
}

}  // namespace rabbet::cli
