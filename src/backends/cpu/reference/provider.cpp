// Runs a group through the evaluator: slow, and right by definition.
#include "backends/cpu/cpu.h"
#include "core/parallel.h"
#include "graph/evaluator.h"

namespace rabbet::detail::cpu {
namespace {

class ReferenceKernel final : public Kernel {
 public:
  explicit ReferenceKernel(Group group) : group_(std::move(group)) {}

  void launch(const Launch& launch) const override {
    std::vector<int64_t> sizes;
    for (const NodeId id : group_.graph.inputs) sizes.push_back(static_cast<int64_t>(size_of(group_.graph[id].dtype)));
    const auto read = [&](size_t input, int64_t offset) {
      return load_value(group_.input(input).dtype,
                        static_cast<const char*>(launch.inputs[input]) + offset * sizes[input]);
    };
    for (size_t i = 0; i < launch.outputs.size(); ++i) {
      const Node& output = group_.output(i);
      const auto element_bytes = static_cast<int64_t>(size_of(output.dtype));
      parallel_ranges(output.size(), 4096, [&](int64_t begin, int64_t end) {
        Evaluator evaluator(group_, read);
        Evaluator::Index index = Evaluator::index_at(begin, output.shape);
        for (int64_t position = begin; position < end; ++position, next_index(index, output.shape)) {
          char* to =
              static_cast<char*>(launch.outputs[i]) + Evaluator::offset_of(index, output.strides) * element_bytes;
          store_value(output.dtype, evaluator.at(group_.graph.outputs[i], index), to);
        }
      });
    }
  }

 private:
  Group group_;
};

class ReferenceProvider final : public Provider {
 public:
  std::string_view name() const override { return "reference"; }
  std::string version() const override { return rabbet::version(); }
  bool knows_quantized(const Op& /*op*/) const override { return true; }

  Fit accepts(const Group& group, const Target& /*target*/) const override {
    if (group.has_several_results()) return Fit::declined();
    return {Fit::last_resort};
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& /*device*/,
                                const std::string& /*candidate*/) const override {
    return std::make_unique<ReferenceKernel>(group);
  }
};

}  // namespace

const Provider& reference_provider() { return immortal<ReferenceProvider>(); }

}  // namespace rabbet::detail::cpu
