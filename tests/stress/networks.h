// Small networks that between them use each kind of kernel.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <string>

#include "support/support.h"

namespace rabbet::test {

using Network = std::function<Tensor(const Tensor&)>;

inline constexpr std::int64_t vocabulary = 50;

/// From [batch,64,8,8] to [batch,16]. Each call makes new weights with the same values, on the CPU.
Network image_network();
/// From token ids [1,length] to [1,length,128]: an embedding, a norm and attention.
Network text_network();

Tensor images(std::int64_t batch, std::uint64_t seed);
Tensor token_ids(std::int64_t length, std::uint64_t seed);

/// Whether RABBET_STRESS is "full". If not, the tests are small enough for every run.
inline bool is_full_stress() {
  const char* scale = std::getenv("RABBET_STRESS");
  return scale != nullptr && std::string(scale) == "full";
}

class Stress : public DeviceTest {};

}  // namespace rabbet::test
