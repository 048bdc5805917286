#include <gmock/gmock.h>

#include <map>

#include "plan/harness.h"
#include "rabbet/nn.h"

namespace rabbet::test {
namespace {

using namespace detail;
using testing::HasSubstr;

class Keeper final : public Provider {
 public:
  explicit Keeper(std::string_view kept) : kept_(kept) {}
  std::string_view name() const override { return "keeper"; }
  std::string version() const override { return "1"; }
  bool keeps(const Op& op, std::span<const TensorSpec> /*operands*/, const Target& /*target*/) const override {
    return name_of(op) == kept_;
  }
  Fit accepts(const Group& /*group*/, const Target& /*target*/) const override { return {}; }
  std::unique_ptr<Kernel> build(const Group& /*group*/, DeviceImpl& /*device*/,
                                const std::string& /*name*/) const override {
    return nullptr;
  }

 private:
  std::string_view kept_;
};

TEST(Composites, AreOneNodeEachUntilNobodyKeepsThem) {
  const Tensor image = ones({2, 4, 3, 3});
  const Tensor gains = ones({4});
  const std::map<std::string, std::function<Tensor(const Tensor&)>> composites{
      {"softmax", [](const Tensor& x) { return softmax(x); }},
      {"log_softmax", [](const Tensor& x) { return log_softmax(x); }},
      {"layer_norm", [](const Tensor& x) { return layer_norm(x); }},
      {"rms_norm", [](const Tensor& x) { return rms_norm(x); }},
      {"group_norm", [&](const Tensor& x) { return group_norm(x, 2, {.bias = gains}); }},
      {"batch_norm", [&](const Tensor& x) { return batch_norm(x, gains, gains); }},
      {"resize", [](const Tensor& x) { return resize(x, 6); }}};
  for (const auto& [name, body] : composites) {
    const Graph graph = traced([&](const Tensors& in) { return Tensors{body(in[0])}; }, {image}, cpu_device());
    EXPECT_EQ(std::ranges::count_if(graph.nodes, [](const Node& node) { return node.role() != Role::source; }), 1)
        << name;
    const auto steps = [&](const Keeper& keeper) {
      return steps_of(predict_plan(graph, {.providers = {&keeper}, .decompose = decompose}));
    };
    EXPECT_EQ(steps(Keeper(name)), name);
    EXPECT_THAT(steps(Keeper("")), testing::Not(HasSubstr(name)));
  }
}

// From the table of compute capabilities in the CUDA programming guide.
TEST(Targets, HaveTheirArchitecturesTraits) {
  const auto traits = [](int compute_capability) {
    const Target target = Target::gpu(compute_capability);
    return cat(target.shared_bytes_per_sm >> 10, target.has_mma_sync ? " mma" : "", target.has_wgmma ? " wgmma" : "",
               target.has_tma ? " tma" : "", target.has_clusters ? " clusters" : "", target.has_pdl ? " pdl" : "");
  };
  EXPECT_EQ(traits(75), "64");
  EXPECT_EQ(traits(80), "164 mma");
  EXPECT_EQ(traits(89), "100 mma");
  EXPECT_EQ(traits(90), "228 mma wgmma tma clusters pdl");
  EXPECT_EQ(traits(100), "228 mma tma clusters pdl");
  EXPECT_EQ(traits(120), "100 mma tma clusters pdl");
}

}  // namespace
}  // namespace rabbet::test
