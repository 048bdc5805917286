#include "rabbet/fine_tuning.h"

#include <algorithm>

#include "formats/onnx/editing.h"
#include "rabbet/creation.h"

namespace rabbet {

using namespace detail::onnx;

struct detail::TrainableImpl : EditableModel {
  struct Weight {
    Tensor values;
    const void* owner;  ///< See TensorSite.
  };

  explicit TrainableImpl(EditableModel editable) : EditableModel(std::move(editable)) {
    for (const auto& [name, values] : source.graph.initializers) add(name, values, name.data());
    // Most exporters keep parameters in initializers, and only tables in Constant nodes. A few have no initializers.
    std::set<std::string_view> parameters = parameters_so_far();
    for (const onnx::Node& node : source.graph.nodes) {
      if (node.full_type() != "Constant" || node.attributes.size() != 1 || node.outputs.size() != 1) continue;
      const Attribute& value = node.attributes[0];
      if (const auto* values = std::get_if<Tensor>(&value.value)) add(node.outputs[0], *values, value.name.data());
    }
    if (parameters.empty()) parameters = parameters_so_far();
    for (const std::string_view name : order) (parameters.contains(name) ? trainable : frozen).emplace_back(name);
  }

  void add(std::string_view name, const Tensor& values, const void* owner) {
    if (name.empty() || !is_floating(values.dtype()) || size_of(values.dtype()) == 1) return;
    weights[name] = {values, owner};
    order.push_back(name);
  }

  std::set<std::string_view> parameters_so_far() const {
    std::map<std::string_view, Tensor> constants;
    for (const auto& [name, weight] : weights) constants[name] = weight.values;
    return likely_parameters(*model, constants);
  }

  std::vector<Weight> find(const TrainableModel::Names& names) const {
    std::vector<Weight> found;
    std::set<std::string_view> seen;
    for (const std::string& name : names) {
      if (!weights.contains(name)) formats::fail("{}: there is no float weight '{}'", model->path, name);
      if (!seen.insert(name).second) formats::fail("{}: the weight '{}' is named twice", model->path, name);
      found.push_back(weights.at(name));
    }
    return found;
  }

  std::map<std::string_view, Weight> weights;
  std::vector<std::string_view> order;
  TrainableModel::Names trainable;
  TrainableModel::Names frozen;
};

namespace {

std::shared_ptr<const detail::TrainableImpl> read_trainable(const detail::formats::InputFile& file,
                                                            const std::string& path, const std::string& name,
                                                            const ReadLimits& limits) {
  detail::formats::ModelFiles files = detail::formats::model_files_of(file, path);
  if (files.engine) fail("is an engine file: unpack it, and train the ONNX file");
  return std::make_shared<const detail::TrainableImpl>(load_editable(files, name, limits));
}

}  // namespace

TrainableModel::TrainableModel(const std::string& path, const ReadLimits& limits)
    : impl_(within(path, [&] { return read_trainable(detail::formats::InputFile(path), path, path, limits); })) {}

TrainableModel::TrainableModel(std::span<const std::byte> bytes, const ReadLimits& limits) {
  const std::string name = "the model's bytes";
  const auto file = detail::formats::InputFile::over({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  impl_ = within(name, [&] { return read_trainable(file, "", name, limits); });
}

std::vector<Port> TrainableModel::inputs() const { return impl_->model->graph.inputs; }
std::vector<Port> TrainableModel::outputs() const { return impl_->model->graph.outputs; }
TrainableModel::Names TrainableModel::trainable() const { return impl_->trainable; }
TrainableModel::Names TrainableModel::frozen() const { return impl_->frozen; }

std::vector<Tensor> TrainableModel::weights(const Names& names, Device device) const {
  std::vector<Tensor> copies;
  for (const auto& weight : impl_->find(names))
    copies.emplace_back(empty(weight.values.shape(), weight.values.dtype(), device)).copy_from(weight.values);
  return copies;
}

std::vector<Port> TrainableModel::weight_ports(const Names& names) const {
  const auto weights = impl_->find(names);
  std::vector<Port> ports;
  for (std::size_t i = 0; i < names.size(); ++i) {
    std::vector<Dimension> dims;
    for (const std::int64_t size : weights[i].values.shape()) dims.push_back({size});
    ports.push_back({names[i], weights[i].values.dtype(), std::move(dims)});
  }
  return ports;
}

Function TrainableModel::compile(const Names& names, CompileOptions options) const {
  const std::vector<Port> ports = weight_ports(names);
  const std::set<std::string_view> given(names.begin(), names.end());
  Unlinked source = impl_->source;
  auto& graph = source.graph;
  graph.inputs.insert(graph.inputs.begin(), ports.begin(), ports.end());
  graph.declared_inputs.clear();
  std::erase_if(graph.initializers, [&](const auto& initializer) { return given.contains(initializer.first); });
  std::erase_if(graph.nodes,
                [&](const auto& node) { return node.outputs.size() == 1 && given.contains(node.outputs[0]); });
  return compile_relinked(*impl_->model, std::move(source), std::move(options));
}

void TrainableModel::save(const std::string& path, const Names& names, const std::vector<Tensor>& values,
                          const SaveOptions& options) const {
  const auto weights = impl_->find(names);
  within(path, [&] {
    if (values.size() != names.size()) fail("there are {} values for {} weights", values.size(), names.size());
    std::map<const void*, Tensor> replaced;
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (const TensorSpec spec = weights[i].values.spec(); values[i].spec() != spec)
        fail("the weight '{}' is {}, but got {}", names[i], to_string(spec), to_string(values[i].spec()));
      replaced[weights[i].owner] = values[i];
    }
    TensorSites sites = impl_->sites;
    for (auto& [address, site] : sites) {
      if (replaced.contains(site.owner)) site.values = replaced[site.owner];
    }
    save_model(path, *impl_->model, sites, options.external_data);
  });
}

}  // namespace rabbet
