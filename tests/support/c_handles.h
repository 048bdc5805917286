// Owners for the C API's handles, and a model to try them on.
#pragma once

#include <memory>

#include "rabbet/c_api.h"
#include "support/protobuf.h"
#include "support/support.h"

namespace rabbet::test::c {

struct Free {
  void operator()(RabbetStatus* status) const { rabbet_status_free(status); }
  void operator()(RabbetOptions* options) const { rabbet_options_free(options); }
  void operator()(RabbetStream* stream) const { rabbet_stream_free(stream); }
  void operator()(RabbetTensor* tensor) const { rabbet_tensor_free(tensor); }
  void operator()(RabbetModel* model) const { rabbet_model_free(model); }
};

template <class T>
using Owned = std::unique_ptr<T, Free>;

/// Empty on success.
inline std::string message_of(RabbetStatus* status) { return rabbet_status_message(Owned<RabbetStatus>(status).get()); }

template <class T, class Call, class... Arguments>
Owned<T> make(Call call, Arguments... arguments) {
  T* made = nullptr;
  if (RabbetStatus* status = call(arguments..., &made)) throw Error(message_of(status));
  return Owned<T>(made);
}

inline Owned<RabbetOptions> options_of(std::initializer_list<std::pair<const char*, std::string>> settings) {
  auto options = make<RabbetOptions>(rabbet_options_create);
  for (const auto& [name, value] : settings)
    EXPECT_EQ(message_of(rabbet_options_set(options.get(), name, value.c_str())), "");
  return options;
}

inline Owned<RabbetTensor> tensor_with(const std::vector<float>& values, const Shape& shape) {
  return make<RabbetTensor>(rabbet_tensor_create, values.data(), RABBET_F32, static_cast<int>(shape.size()),
                            shape.data());
}

inline std::vector<float> read(const Owned<RabbetTensor>& tensor, size_t count, const RabbetStream* stream = nullptr) {
  std::vector<float> values(count);
  EXPECT_EQ(message_of(rabbet_tensor_read(tensor.get(), stream, values.data(), count * sizeof(float))), "");
  return values;
}

/// y = operation(x, w), where x is f32[batch,2], w holds 1 and 2, and y declares no shape.
inline std::string model_bytes(const std::string& operation = "Mul", const std::string& attribute = "") {
  const auto port = [](const std::string& name, const std::string& shape) {
    return field(1, name) + field(2, field(1, field(1, 1) + shape));
  };
  const std::string dims = field(1, field(2, "batch")) + field(1, field(1, 2));
  const std::string node = field(1, "x") + field(1, "w") + field(2, "y") + field(4, operation) + attribute;
  const std::string weight = field(1, 2) + field(2, 1) + field(8, "w") + field(9, {"\0\0\x80\x3f\0\0\0\x40", 8});
  return field(8, field(2, 17)) +
         field(7, field(1, node) + field(5, weight) + field(11, port("x", field(2, dims))) + field(12, port("y", "")));
}

inline Owned<RabbetModel> model_on(Device device) {
  const std::string bytes = model_bytes();
  return make<RabbetModel>(rabbet_model_load_bytes, bytes.data(), bytes.size(),
                           options_of({{"device", device.name()}, {"tune", "off"}}).get());
}

inline Owned<RabbetTensor> run(const Owned<RabbetModel>& model, const Owned<RabbetTensor>& input,
                               const RabbetStream* stream = nullptr) {
  RabbetTensor* const inputs[] = {input.get()};
  RabbetTensor* output = nullptr;
  if (RabbetStatus* status = rabbet_model_run(model.get(), inputs, 1, stream, &output, 1))
    throw Error(message_of(status));
  return Owned<RabbetTensor>(output);
}

}  // namespace rabbet::test::c
