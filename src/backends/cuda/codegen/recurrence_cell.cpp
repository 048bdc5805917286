#include "backends/cuda/codegen/recurrence_cell.h"

#include <limits>

#include "backends/cuda/codegen/device/recurrence_params.h"
#include "graph/recurrence.h"

namespace rabbet::detail::cuda {

void write_recurrence(Writer& writer, const Group& group) {
  const Node& node = *group.anchor();
  const auto& op = node.as<Recurrence>();
  const RecurrenceSizes sizes(group);
  if (std::max(node.shape[0], sizes.batch) >= std::numeric_limits<int>::max()) fail("a size does not fit in 32 bits");
  const DType type = compute_type(node.dtype);
  auto& params = writer.param<RecurrenceParams<>>(instance("RecurrenceParams", node.dtype, type), "recurrence");
  writer.bind(params.inputs, node.operands[0]);
  writer.bind(params.weights, node.operands[1]);
  writer.bind(params.states, node.operands[2]);
  writer.bind(params.lengths, node.operands[3]);
  writer.bind(params.result, group.anchor_id());
  std::tie(params.steps, params.batch, params.directions, params.size, params.backward) =
      std::tie(sizes.steps, sizes.batch, sizes.directions, sizes.size, op.backward);

  const Graph& cell = op.cell->graph;
  const Writer formulas(*op.cell);
  writer.line("const auto cell = [](const auto& numbers) {");
  for (NodeId id = 0; id < cell.size(); ++id) {
    const auto* literal = std::get_if<Literal>(&cell[id].op);
    writer.line("const ", cell[id].dtype, ' ', Writer::value(id), " = ",
                cell[id].is<Input>() ? cat("numbers[", id, ']')
                : literal != nullptr
                    ? cat("bits_as<Immediate<", cell[id].dtype, ">>(", literal->word.bits, "ull).value")
                    : formulas.formula(id),
                ';');
  }
  std::vector<std::string> states(cell.outputs.size());
  std::ranges::transform(cell.outputs, states.begin(), Writer::value);
  writer.line("return ", instance("Array", type, sizes.states), '{', join(states, ", "), "};");
  writer.line("};");
}

}  // namespace rabbet::detail::cuda
