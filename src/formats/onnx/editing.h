// What it takes to link a model again with other inputs, and to write it out.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "formats/onnx/graph.h"

namespace rabbet::detail::onnx {

/// A TensorProto in a model's outline.
struct TensorSite {
  std::string_view message;
  Tensor values;                ///< Undefined for an initializer that was passed over.
  const void* owner = nullptr;  ///< The name of its initializer or attribute. Null if a later one has that name.
};

/// By the address of the message.
using TensorSites = std::map<const char*, TensorSite>;

struct EditableModel {
  std::shared_ptr<const ModelImpl> model;
  Unlinked source;
  TensorSites sites;
};

EditableModel load_editable(const formats::ModelFiles& files, const std::string& name, const ReadLimits& limits);
Function compile_relinked(const ModelImpl& model, Unlinked source, CompileOptions options);

/// The names of the outermost graph's constants that the model uses as it would use parameters.
std::set<std::string_view> likely_parameters(const ModelImpl& model,
                                             const std::map<std::string_view, Tensor>& constants);

/// Writes the model's outline with the values of `sites`.
void save_model(const std::string& path, const ModelImpl& model, const TensorSites& sites,
                std::optional<bool> external_data);

}  // namespace rabbet::detail::onnx
