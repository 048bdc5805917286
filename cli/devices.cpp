#include "commands.h"
#include "terminal.h"

namespace rabbet::cli {

int devices() {
  fmt::print("rabbet {}\n\ndevices\n", version());
  for (const Device device : Device::all()) {
    const DeviceProperties& properties = device.properties();
    const std::string processors =
        device.kind() == DeviceKind::cuda
            ? fmt::format("sm_{}, {} multiprocessors", properties.compute_capability, properties.processors)
            : fmt::format("{} threads", properties.processors);
    fmt::print("  {:<10} {}, {}, {}\n", device.name(), properties.model, processors, in_units(properties.memory_bytes));
  }
  fmt::print("\nback ends\n");
  for (const BackendStatus& backend : backends()) {
    fmt::print("  {:<10} {:<4} {}\n", backend.name, backend.available ? "on" : "off", backend.detail);
  }
  return exit_done;
}

}  // namespace rabbet::cli
