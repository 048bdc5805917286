// Crosses the library's boundary with templates, threads, a file and an exception.
#include <rabbet/rabbet.h>

#include <iostream>

namespace rb = rabbet;

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const rb::Tensor x = rb::from_host<float>({1, 2, 3, 4, 5, 6, 7, 8, 9}, {1, 1, 3, 3});
  const rb::Function block = rb::compile([&](const rb::Tensor& in) { return rb::conv(in, x, {.padding = 1}); });
  const rb::DeviceGroup group({rb::Device::best()});
  for (const float value : group.run(block, {x})[0].to_vector<float>()) std::cout << value << ' ';
  std::cout << '\n' << rb::to_string(rb::load_image(argv[1]).dtype()) << ' ' << x.shape().size() << '\n';
  try {
    rb::empty({1LL << 46});
  } catch (const rb::OutOfMemory&) {
    std::cout << "caught\n";
  }
}
