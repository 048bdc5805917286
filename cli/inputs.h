// From the files and shapes on the command line to a model's arguments.
#pragma once

#include <string>
#include <vector>

#include "commands.h"
#include "rabbet/onnx.h"

namespace rabbet::cli {

/// The model, with each optional input that a file or a shape names.
Model load_model(const Request& request);
/// The model, with the files that name an optional input as its defaults, so that they serve every other file.
/// They move to the request's `default_files`.
Model load_model_with_defaults(Request& request);

/// The arguments of one call, on the CPU.
struct Sample {
  std::string title;  ///< Its file, if it has just one.
  std::vector<Tensor> arguments;
  bool is_image = false;  ///< One picture. If the model fixes its batch size, the other rows are copies.
};

/// Whether an array may leave out the input's first axis, if that can have size 1.
enum class BatchAxis : bool { required, optional };

Sample read_file(const std::string& path, const Port& port, const Request& request,
                 BatchAxis batch_axis = BatchAxis::required);

/// One sample, or one for each file if the model has a single input. Every input needs a file.
std::vector<Sample> read_samples(const Model& model, const Request& request);

std::vector<NamedShape> in_order(const std::vector<Shape>& shapes);

/// Each input's type and shape: as given, or an engine file's first, or else as declared, with a free batch size taken
/// as 1.
std::vector<TensorSpec> input_specs(const Model& model, const Request& request);
/// The given files, and for the other inputs seeded random values with the shapes that `input_specs` would choose.
std::vector<Tensor> files_or_random(const Model& model, const Request& request);

/// An image file as the argument for `port`, whose shape decides its size, channels and layout.
Tensor image_argument(const Tensor& image, const Port& port, const ImageFlags& flags);

}  // namespace rabbet::cli
