// Quantised weights of float products stay packed, however they are spelled, and the values stay the eager ones.
#include "plan/harness.h"
#include "support/quantized_weights.h"

namespace rabbet::test {
namespace {

using namespace detail;

/// Takes every group whole. It multiplies up to 8 rows by packed weights, and unpacks them for more.
class Packer final : public Provider {
 public:
  explicit Packer(bool unpacks) : unpacks_(unpacks) {}
  std::string_view name() const override { return "packer"; }
  std::string version() const override { return "1"; }
  bool keeps(const Op& op, std::span<const TensorSpec> operands, const Target& /*target*/) const override {
    if (std::holds_alternative<Unpack>(op)) return unpacks_;
    return std::holds_alternative<PackedMatMul>(op) && operands[0].shape.end()[-2] <= 8;
  }
  bool knows_quantized(const Op& /*op*/) const override { return true; }
  Fit accepts(const Group& /*group*/, const Target& /*target*/) const override { return {}; }
  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& name) const override {
    return cpu::reference_provider().build(group, device, name);
  }

 private:
  bool unpacks_;
};

const Packer packer(true);
const Packer few_rows_only(false);

using Layer = std::function<Tensor(const Tensor&)>;

PlanSettings settings_for(const Provider& provider, Precision precision = Precision::f32) {
  PlanSettings settings{&cpu::device(), {}, {&provider}, decompose, {precision, Tune::off}};
  settings.persistent = true;
  return settings;
}

Function::Body body_of(const Layer& layer) {
  return [layer](const Tensors& x) { return Tensors{layer(x[0])}; };
}

Explanation check(const Layer& layer, const Shape& rows, Precision precision = Precision::f32,
                  const Provider& provider = packer) {
  const Tensor x = normal(rows, 99);
  const auto plan = plan_of(body_of(layer), {x}, settings_for(provider, precision));
  EXPECT_LE(relative_error(call(*plan, Tensors{x})[0], layer(x)), precision == Precision::f32 ? 1e-5 : 4e-3);
  return plan->explanation();
}

/// The shape of the codes, and whether there are zeros.
using Stored = std::pair<Shape, bool>;
Stored stored_by(const Layer& layer, const Shape& rows) {
  const Explanation explanation = check(layer, rows);
  if (steps_of(explanation) != "packed_matmul") return {};
  return {explanation.steps[0].inputs[1].shape, explanation.steps[0].inputs.size() == 4};
}

TEST(KeepPacked, TakesEveryWidthAndRaggedBlocks) {
  for (const int64_t bits : {2, 4, 8}) {
    for (const std::optional<DType> zeros : {std::optional<DType>(), {DType::u8}, {DType::f32}}) {
      for (const int64_t k : {96, 75}) {
        EXPECT_EQ(stored_by(QuantizedWeights(k, 5, {bits, 32, zeros}), {2, 3, k}),
                  Stored({5, 3, 4 * bits}, zeros.has_value()));
      }
    }
  }
  EXPECT_EQ(stored_by(QuantizedWeights(96, 5, {.block = 48}), {1, 96}), Stored({5, 6, 8}, false));
  EXPECT_EQ(stored_by(QuantizedWeights(20, 1, {.block = 128}), {1, 20}), Stored({1, 1, 16}, false));
}

TEST(KeepPacked, ReadsTheStoredBytesWhereTheyLie) {
  for (const int64_t bits : {2, 4, 8}) {
    const QuantizedWeights weights(75, 5, {.bits = bits});
    const PlanSettings settings = settings_for(packer);
    const Graph graph = optimize(traced(body_of(weights), {normal({1, 75}, 1)}, cpu::device()), {}, settings.options,
                                 settings.hooks(), {});
    const Node& product = graph[graph.outputs[0]];
    ASSERT_TRUE(product.is<PackedMatMul>());
    for (const size_t i : {1, 2}) EXPECT_TRUE(graph[graph.root_of(product.operands[i])].is<Constant>()) << bits;
  }
}

TEST(KeepPacked, TakesScalesByTensorAndByColumnInBothOrientations) {
  for (const DType dtype : {DType::i8, DType::u8}) {
    const Tensor codes = random_bytes({70, 6}, 1, dtype);
    const Tensor turned = random_bytes({6, 70}, 2, dtype);
    const Tensor scales = uniform({6}, 3);
    const Tensor zeros = random_bytes({6}, 4, dtype);
    const Tensor one = full({}, 0.25);
    EXPECT_EQ(stored_by([&](const Tensor& x) { return matmul(x, dequantized(codes, one, {})); }, {2, 70}),
              Stored({6, 3, 32}, dtype == DType::u8));
    EXPECT_EQ(stored_by([&](const Tensor& x) { return matmul(x, dequantized(codes, scales, zeros)); }, {2, 70}),
              Stored({6, 3, 32}, true));
    const auto by_rows = [&](const Tensor& x) {
      return matmul(x, transpose(dequantized(turned, unsqueeze(scales, 1), unsqueeze(zeros, 1))));
    };
    EXPECT_EQ(stored_by(by_rows, {2, 70}), Stored({6, 3, 32}, true));
  }
}

TEST(KeepPacked, TakesSignedBlocksAlongTheFirstAxis) {
  const Tensor codes = random_bytes({40, 3}, 1, DType::i8);
  const Tensor scales = uniform({3, 6}, 2);
  const Tensor narrow_zeros = random_bytes({3, 3}, 3, DType::i8);
  const Tensor wide_zeros = random_bytes({3, 6}, 4, DType::i8);
  for (const int form : {0, 1, 2}) {
    const auto layer = [&](const Tensor& x) {
      const Tensor zeros = form == 0 ? Tensor() : form == 1 ? unpacked(narrow_zeros, 4) : wide_zeros;
      return matmul(x, dequantized(unpacked(codes, 4), scales, zeros, 0, 16));
    };
    EXPECT_EQ(stored_by(layer, {2, 40}), Stored({6, 3, 8}, form != 0));
  }
}

TEST(KeepPacked, LeavesScalesThatChangeTooOften) {
  const Tensor codes = random_bytes({32, 6}, 1);
  const Tensor scales = uniform({32, 1}, 2);
  EXPECT_EQ(steps_of(check([&](const Tensor& x) { return matmul(x, dequantized(codes, scales, {})); }, {2, 32})),
            "matmul");
  const QuantizedWeights weights(96, 6, {});
  EXPECT_EQ(steps_of(check([&](const Tensor& x) { return matmul(x, slice(weights.matrix(), 0, 8, 72)); }, {2, 64})),
            "matmul");
}

TEST(KeepPacked, SeesThroughMergedProductsAndFoldedScales) {
  const QuantizedWeights gate(64, 16, {}, 1);
  const QuantizedWeights up(64, 16, {.zeros = DType::u8, .scales = DType::f16}, 5);
  const Tensor gain = uniform({16}, 9) + 0.5;
  const auto layer = [&](const Tensor& x) { return silu(gate(x) * gain) * (up(x) / 4); };
  EXPECT_EQ(steps_of(check(layer, {2, 64})), "packed_matmul, silu+multiply");
  EXPECT_EQ(check(layer, {2, 64}, Precision::f16).steps[1].outputs[0].dtype, DType::f16);
}

TEST(KeepPacked, MergesALargeGateAsItDoesASmallOne) {
  const QuantizedWeights gate(32, 2048, {}, 1);
  const QuantizedWeights up(32, 2048, {}, 5);
  const auto layer = [&](const Tensor& x) { return silu(gate(x)) * up(x); };
  const auto plan = plan_of(body_of(layer), {normal({1024, 32}, 1)}, settings_for(packer));
  EXPECT_EQ(steps_of(plan->explanation()), "unpack, matmul, silu+multiply");
}

TEST(KeepPacked, PartsMergedProductsOfDifferentFormats) {
  const QuantizedWeights narrow(64, 16, {}, 1);
  const QuantizedWeights wide(64, 16, {.bits = 8}, 5);
  const Tensor plain = normal({64, 16}, 9);
  const auto layer = [&](const Tensor& x) {
    const Tensors parts{narrow(x), wide(x), matmul(x, plain)};
    return parts[0] * parts[1] * parts[2];
  };
  EXPECT_THAT(steps_of(check(layer, {2, 64})), testing::StartsWith("packed_matmul, packed_matmul, matmul"));
}

TEST(KeepPacked, UnpacksForManyRowsIntoMemoryThatIsReused) {
  std::vector<QuantizedWeights> layers;
  for (const int seed : {1, 4, 7, 10}) layers.emplace_back(128, 128, QuantizedWeights::Format{}, seed);
  const auto network = [&](Tensor x) {
    for (const QuantizedWeights& layer : layers) x = layer(x);
    return x;
  };
  const Explanation explanation = check(network, {9, 128});
  EXPECT_EQ(steps_of(explanation), "unpack, matmul, unpack, matmul, unpack, matmul, unpack, matmul");
  EXPECT_LT(explanation.activation_bytes, sizeof(float) * 2 * 128 * 128);
  EXPECT_EQ(steps_of(check(layers[0], {9, 128}, Precision::f32, few_rows_only)), "matmul");
}

}  // namespace
}  // namespace rabbet::test
