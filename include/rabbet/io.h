// Tensors in files. Every reader gives CPU tensors, and every error starts with the file's path.
#pragma once

#include <cstddef>
#include <map>
#include <string>

#include "rabbet/tensor.h"

namespace rabbet {

/// A file past one of these is refused before memory is spent on it, and so is a model's call that would pass one.
struct ReadLimits {
  std::size_t max_tensor_bytes = std::size_t{64} << 30;
  std::size_t max_image_pixels = std::size_t{1} << 28;
  std::size_t max_nodes = 1'000'000;  ///< Of a model, with those of its subgraphs.
  std::size_t max_nesting = 32;       ///< Of subgraphs, and of a safetensors header.
  std::size_t max_rank = 12;  ///< Of a tensor in a file, or of a value that a model computes. It can be raised to 32.
  std::size_t max_loop_trips = 200'000;  ///< Of all the loops in one call of a model.
};

/// Any version, byte order and memory order. The result is a row-major copy.
Tensor load_npy(const std::string& path, const ReadLimits& limits = {});
/// Replaces the file in one step, so a failure leaves the old one whole. NumPy has no bf16 or FP8: cast those first.
void save_npy(const std::string& path, const Tensor& tensor);

/// The tensors are read-only copies.
std::map<std::string, Tensor> load_safetensors(const std::string& path, const ReadLimits& limits = {});
/// Replaces the file in one step, so a failure leaves the old one whole.
void save_safetensors(const std::string& path, const std::map<std::string, Tensor>& tensors);

}  // namespace rabbet
