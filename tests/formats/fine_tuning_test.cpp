// The C++ face of fine-tuning. tests/python checks gradients and saved files against onnxruntime.
#include <string>

#include "formats/scratch.h"
#include "support/protobuf.h"

namespace rabbet::test {
namespace {

using namespace std::string_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

using FineTuning = ScratchTest;

/// y = x * w, where w holds 1 and 2.
std::string weighted_model() {
  const auto port = [](const std::string& name) { return field(1, name) + field(2, field(1, field(1, 1))); };
  const std::string node = field(1, "x") + field(1, "w") + field(2, "y") + field(4, "Mul");
  const std::string weight = field(1, 2) + field(2, 1) + field(8, "w") + field(9, "\0\0\x80\x3f\0\0\0\x40"s);
  return field(7, field(1, node) + field(5, weight) + field(11, port("x")) + field(12, port("y"))) +
         field(8, field(2, 17));
}

TEST_F(FineTuning, AStepIsSavedOverTheModel) {
  const TrainableModel model(write(weighted_model()));
  const TrainableModel::Names names = model.trainable();
  ASSERT_THAT(names, ElementsAre("w"));
  const Tensor w = model.weights(names)[0];
  const Tensor x = full({2}, 3);
  const Function forward = model.compile(names);
  const auto loss = [&](const Tensor& weight, const Tensor& input) { return sum(square(forward(weight, input))); };
  w.copy_from(w - 0.125 * grad(loss)({w, x})[0]);
  EXPECT_THAT(model.weights(names)[0].to_vector<float>(), ElementsAre(1, 2));

  model.save(path(), names, {w});
  EXPECT_THAT(compile(load_onnx(path()))(x).to_vector<float>(), ElementsAre(-3.75, -7.5));
  EXPECT_EQ(file_count(), 1);
}

TEST_F(FineTuning, WrongWeightsLeaveTheFile) {
  const TrainableModel model(write(weighted_model()));
  EXPECT_THAT([&] { model.save(path(), {"w"}, {}); }, ThrowsMessage<Error>(HasSubstr("0 values for 1 weights")));
  EXPECT_THAT([&] { model.compile({"w", "w"}); }, ThrowsMessage<Error>(HasSubstr("'w' is named twice")));
  EXPECT_EQ(contents(), weighted_model());
}

}  // namespace
}  // namespace rabbet::test
