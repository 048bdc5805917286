#pragma once

#include <string_view>
#include <vector>

/// The C++ blocks under one heading of the manual.
struct Section {
  std::string_view title;
  bool needs_gpu;
  void (*run)();
};

/// Written by extract.cmake.
std::vector<Section> sections();
