// The C++ face of models and images. tests/python checks operators and pixels against onnxruntime and Pillow.
#include <string>
#include <thread>

#include "formats/scratch.h"
#include "support/protobuf.h"

namespace rabbet::test {
namespace {

using namespace std::string_literals;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::HasSubstr;

using Onnx = ScratchTest;

/// y = x * w, where x is f32[batch,?,2], w holds 1 and 2, and y declares no shape.
std::string scaling_model(const std::string& more_nodes = "") {
  const auto port = [](const std::string& name, const std::string& shape) {
    return field(1, name) + field(2, field(1, field(1, 1) + shape));
  };
  const std::string dims = field(1, field(2, "batch")) + field(1, "") + field(1, field(1, 2));
  const std::string node = field(1, "x") + field(1, "w") + field(2, "y") + field(3, "scale") + field(4, "Mul");
  const std::string weight = field(1, 2) + field(2, 1) + field(8, "w") + field(9, "\0\0\x80\x3f\0\0\0\x40"s);
  const std::string graph =
      field(1, node) + more_nodes + field(5, weight) + field(11, port("x", field(2, dims))) + field(12, port("y", ""));
  return field(7, graph) + field(8, field(2, 17));
}

TEST_F(Onnx, DescribesItsPorts) {
  const Model model = load_onnx(write(scaling_model()));
  ASSERT_EQ(model.inputs().size(), 1);
  EXPECT_EQ(model.inputs().front().name, "x");
  EXPECT_EQ(to_string(model.inputs().front()), "f32[batch,?,2]");
  EXPECT_FALSE(model.outputs().at(0).dims.has_value());
}

TEST_F(Onnx, TheFunctionOutlivesTheModelAndItsFile) {
  const Function scale = compile(load_onnx(write(scaling_model())));
  std::filesystem::remove(path());
  EXPECT_THAT(scale(full({1, 1, 2}, 3)).to_vector<float>(), ElementsAre(3, 6));
  EXPECT_THAT(scale(full({2, 1, 2}, 5)).to_vector<float>(), ElementsAre(5, 10, 5, 10));
}

TEST_F(Onnx, AnUnsupportedNodeThatIsCutOffDoesNoHarm) {
  const Model model = load_onnx(write(scaling_model(field(1, field(1, "y") + field(2, "z") + field(4, "Odd")))));
  EXPECT_THAT(compile(model, {"y"}, {})(full({1, 1, 2}, 3)).to_vector<float>(), ElementsAre(3, 6));
  EXPECT_THAT([&] { compile(model, {"z"}, {}); },
              testing::ThrowsMessage<Error>(HasSubstr("unsupported operator: Odd")));
}

TEST_F(Onnx, BecomesPartOfAnotherFunction) {
  const Function scale = compile(load_onnx(write(scaling_model())));
  const Function twice = compile([&](const Tensor& x) { return scale(scale(x) + 1); });
  EXPECT_THAT(twice(full({1, 1, 2}, 3)).to_vector<float>(), ElementsAre(4, 14));
}

TEST_F(Onnx, ChecksArguments) {
  const Function scale = compile(load_onnx(write(scaling_model())));
  const Tensor x = ones({1, 1, 2});
  EXPECT_THAT(error_of([&] { scale(x, x); }), HasSubstr("takes 1 input ('x'), but got 2"));
  EXPECT_THAT(error_of([&] { scale(ones({1, 2})); }), HasSubstr("input 'x' expects f32[batch,?,2], but got f32[1,2]"));
  EXPECT_THAT(error_of([&] { scale(ones({1, 1, 1})); }), HasSubstr("but got f32[1,1,1]"));
  EXPECT_THAT(error_of([&] { scale(cast(x, DType::f64)); }), HasSubstr("but got f64[1,1,2]"));
  EXPECT_THAT(scale(x).to_vector<float>(), ElementsAre(1, 2));
}

TEST_F(Onnx, AnyDamagedByteGivesAPlanOrAnError) {
  const std::string whole = scaling_model();
  std::size_t refused = 0;
  for (std::size_t at = 0; at < whole.size(); ++at) {
    for (const int flipped : {0x01, 0x02, 0x08, 0x80, 0xff}) {
      std::string damaged = whole;
      damaged[at] = static_cast<char>(damaged[at] ^ flipped);
      try {
        compile(load_onnx(write(damaged))).predict({{{1, 1, 2}}}, "cpu");
      } catch (const Error&) {
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, whole.size());
}

/// y = Reshape(x, shape), where x is f32 and shape is i64, and both are inputs.
std::string reshaping_model() {
  const auto port = [](const std::string& name, int type) {
    return field(1, name) + field(2, field(1, field(1, type)));
  };
  const std::string node = field(1, "x") + field(1, "shape") + field(2, "y") + field(3, "fold") + field(4, "Reshape");
  const std::string graph =
      field(1, node) + field(11, port("x", 1)) + field(11, port("shape", 7)) + field(12, port("y", 1));
  return field(7, graph) + field(8, field(2, 17));
}

Tensor sizes(std::int64_t rows, std::int64_t columns) { return from_host({rows, columns}, {2}); }

TEST_F(Onnx, SegmentsFollowAnArgumentThatIsWrittenAndGiveNewTensors) {
  const Function fold = compile(load_onnx(write(reshaping_model())));
  const Tensor shape = sizes(1, 1);
  // Enough different shapes for the node to leave its plan and become a view.
  for (std::int64_t rows = 1; rows < 40; ++rows) {
    const Tensor x = ones({2 * rows});
    shape.copy_from(sizes(rows, 2));
    const Tensor y = fold(x, shape);
    x.clear();
    EXPECT_EQ(y.shape(), Shape({rows, 2}));
    EXPECT_THAT(y.to_vector<float>(), ::testing::Each(1));
  }
}

TEST_F(Onnx, ThreadsShareSegments) {
  const Function fold = compile(load_onnx(write(reshaping_model())));
  std::vector<std::jthread> threads;
  for (const std::int64_t columns : {1, 2, 3, 4}) {
    threads.emplace_back([&, columns] {
      for (std::int64_t rows = 1; rows < 20; ++rows)
        EXPECT_EQ(fold(ones({rows * columns}), sizes(rows, -1)).dim(1), columns);
    });
  }
}

TEST_F(Onnx, SegmentsWarmUpAndPinButDoNotBind) {
  const Function fold = compile(load_onnx(write(reshaping_model())));
  const std::vector<Tensor> arguments{ones({6}), sizes(2, 3)};
  fold.warm_up(arguments);
  fold.pin(fold.explain(arguments).steps.back().winner);
  EXPECT_EQ(fold.explain(arguments).steps.back().decision, Decision::pinned);
  EXPECT_THAT(error_of([&] { fold.bind(arguments, {empty({2, 3})}); }),
              HasSubstr("node 'fold' (Reshape): the values of 'shape'"));
}

TEST_F(Onnx, InsideAnotherFunctionItCannotBeCut) {
  const Function fold = compile(load_onnx(write(reshaping_model())));
  EXPECT_EQ(compile([&](const Tensor& x) { return fold(x, sizes(3, 2)); })(ones({6})).shape(), Shape({3, 2}));
  const Function outer = compile([&](const Tensor& x, const Tensor& shape) { return fold(x, shape); });
  EXPECT_THAT(error_of([&] { outer(ones({6}), sizes(3, 2)); }), HasSubstr("'shape' depend on the model's inputs"));
}

TEST(Image, PreprocessesAView) {
  const Tensor planes = from_host<std::uint8_t>({0, 255, 51, 51, 255, 255}, {3, 1, 2});
  const Tensor mixed = preprocess_image(
      permute(planes, {1, 2, 0}), {.height = 1, .width = 1, .crop = 1, .stretch = true, .mean = {0}, .deviation = {1}});
  EXPECT_THAT(mixed.to_vector<float>(), ElementsAre(FloatNear(0.5, 1e-6), FloatNear(0.2, 1e-6), FloatNear(1, 1e-6)));
}

TEST(Image, RefusesWhatIsNoImage) {
  EXPECT_THAT(error_of([] { preprocess_image(zeros({3, 8, 8})); }),
              HasSubstr("u8[rows,columns,3], but got f32[3,8,8]"));
  EXPECT_THAT(error_of([] { decode_image({}); }), HasSubstr("is empty"));
}

}  // namespace
}  // namespace rabbet::test
