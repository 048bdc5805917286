// Names the shape in a picture with an ONNX model. Start it in the root of the checkout.
#include <rabbet/rabbet.h>

#include <array>
#include <iostream>

namespace rb = rabbet;

int main() try {
  const auto model = rb::compile(rb::load_onnx("examples/classifier/model.onnx"), {.device = rb::Device::best()});
  const auto photo = rb::load_image("examples/classifier/images/heart.jpg");
  const auto batch = rb::unsqueeze(rb::preprocess_image(photo, {.height = 56, .width = 56}), 0);
  const auto odds = rb::softmax(model(batch));

  const std::array names{"circle", "crescent", "cross", "heart", "ring", "square", "star", "triangle"};
  const std::string name = names.at(rb::argmax(odds).item<int>());
  std::cout << name << ", with probability " << rb::max(odds).item<float>() << '\n';
  return name == "heart" ? 0 : 1;
} catch (const rb::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
