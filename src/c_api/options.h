// Options by name, as text: a new one then changes no struct of the C API.
#pragma once

#include <map>
#include <string>

#include "c_api/handles.h"
#include "rabbet/io.h"
#include "rabbet/options.h"

struct RabbetOptions {
  std::map<std::string, std::string> values;

  /// Changes only those that were set, so that an engine file's own stay.
  void apply(rabbet::CompileOptions& options, rabbet::ReadLimits& limits) const;
  /// Ask once the model is loaded: an engine file's GPU needs no compiler.
  rabbet::Device device() const;
};
