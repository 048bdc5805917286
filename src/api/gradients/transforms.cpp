// vjp and its kin.
#include <algorithm>
#include <mutex>

#include "api/backends.h"
#include "api/call.h"
#include "api/gradients/rules.h"
#include "api/trace.h"
#include "core/lru.h"
#include "plan/builder.h"
#include "rabbet/creation.h"
#include "rabbet/gradients.h"

namespace rabbet {

using namespace detail;

namespace {

/// Gives the cotangents for a function's results.
using Seeding = std::function<Tensors(const Tensors& results)>;

void check_positions(const Tensors& arguments, const Positions& positions) {
  std::vector<bool> seen(arguments.size());
  for (const size_t i : positions) {
    if (i >= arguments.size()) fail("grad: there is no argument ", i, " among ", arguments.size());
    if (seen[i]) fail("grad: argument ", i, " is named twice");
    seen[i] = true;
    if (const DType dtype = arguments[i].dtype(); !is_floating(dtype) || is_8bit_float(dtype))
      fail("grad: argument ", i, " is ", example_spec(arguments[i]), ", which has no gradient");
  }
}

Tensors record_gradients(const Function::Body& body, const Tensors& arguments, const Positions& positions,
                         const Seeding& seed) {
  Trace& trace = *Trace::current();
  // A node of its own tells an argument from the same value met another way, such as a capture.
  Tensors given = arguments;
  Tensors primals;
  for (const size_t i : positions) given[i] = trace.detached(primals.emplace_back(trace.identity(arguments[i])));
  Tensors results = body(given);
  const Tensors gradients = backward(primals, results, seed(results));
  for (Tensor& result : results) result = trace.detached(result);
  for (size_t i = 0; i < positions.size(); ++i) {
    results.push_back(gradients[i].defined() ? trace.detached(gradients[i])
                                             : zeros(primals[i].shape(), primals[i].dtype()));
    if (header_of(given[positions[i]]).writes > 0) arguments[positions[i]].copy_from(given[positions[i]]);
  }
  return results;
}

/// Makes inputs of a graph's constants, and appends those. A loop that captures each batch then needs one plan.
void lift_constants(Graph& graph, Tensors& arguments, DeviceImpl& device) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    Node& node = graph[id];
    if (!node.is<Constant>()) continue;
    const auto& [buffer, buffer_id, version, offset] = node.as<Constant>();
    const Tensor captured =
        Access::tensor({node.dtype, node.shape, node.strides, &buffer->device(), buffer, buffer->data() + offset});
    const TensorImpl& placed = impl_of(arguments.emplace_back(captured.to(Access::device(device))));
    node = {Input{}, {}, placed.dtype, placed.shape, placed.strides, placed.alignment()};
    graph.inputs.push_back(id);
  }
}

std::shared_ptr<const Plan> plan_for_gradients(Graph graph, DeviceImpl& device) {
  struct Recent {
    std::mutex mutex;
    LruCache<std::shared_ptr<const Plan>> plans{64};
  };
  Key structure;
  add_device(structure.add(checks_finite(), graph.inputs, graph.outputs), device);
  for (const Node& node : graph.nodes) add_to_key(structure.add(node.operands, node.label), node);
  const std::string key = digest(structure.view());
  auto& recent = immortal<Recent>();
  std::unique_lock lock(recent.mutex);
  if (const auto* known = recent.plans.find(key)) return *known;
  lock.unlock();
  PlanSettings settings = eager_settings(device);
  settings.fuse = !checks_finite();
  std::shared_ptr<const Plan> plan = build_plan(std::move(graph), settings);
  lock.lock();
  return recent.plans.put(key, std::move(plan));
}

/// Records the gradients, or else traces them and runs that.
Tensors with_gradients(const Function::Body& body, Tensors arguments, const Positions& positions, const Seeding& seed) {
  check_positions(arguments, positions);
  if (Trace::current() != nullptr) return record_gradients(body, arguments, positions, seed);
  DeviceImpl& device = common_device("grad", arguments);
  Trace::Result traced = [&] {
    Trace trace(device);
    Tensors inputs;
    for (const Tensor& argument : arguments) {
      if (impl_of(argument).is_traced()) fail_outside_trace();
      inputs.push_back(trace.input(impl_of(argument)));
    }
    return trace.finish(record_gradients(body, inputs, positions, seed));
  }();
  // The body has run, and must not run again, so what overlaps a written argument gets a copy of the same layout.
  const size_t given = arguments.size();
  lift_constants(traced.graph, arguments, device);
  for (size_t i = given; i < arguments.size(); ++i) traced.late_arguments.push_back(i);
  for (const size_t i : overlapping_updates(arguments, traced.updated_arguments, traced.late_arguments)) {
    arguments[i] = clone(arguments[i]);
    Node& input = traced.graph[traced.graph.inputs[i]];
    std::tie(input.strides, input.alignment) = std::pair(arguments[i].strides(), vector_bytes);
  }
  return call(*plan_for_gradients(std::move(traced.graph), device), arguments);
}

}  // namespace

std::vector<Tensor> vjp(const Function::Body& body, const std::vector<Tensor>& arguments,
                        const std::vector<Tensor>& cotangents, const Positions& positions) {
  return with_gradients(body, arguments, positions, [&](const Tensors& results) {
    if (cotangents.size() > results.size())
      fail("vjp: there are ", cotangents.size(), " cotangents for ", results.size(), " results");
    for (size_t i = 0; i < cotangents.size(); ++i) {
      if (cotangents[i].defined() && cotangents[i].shape() != results[i].shape())
        fail("vjp: result ", i, " has shape ", results[i].shape(), ", but its cotangent has ", cotangents[i].shape());
    }
    return cotangents;
  });
}

std::vector<Tensor> value_and_grad(const Function::Body& body, const std::vector<Tensor>& arguments,
                                   const Positions& positions) {
  return with_gradients(body, arguments, positions, [](const Tensors& results) {
    if (results.empty() || !is_floating(results[0].dtype()) || results[0].size() != 1) {
      fail("grad: the function must give one float, but gave ", results.empty() ? "nothing" : cat(results[0].spec()),
           ": take its sum or mean, or use vjp");
    }
    return Tensors{ones(results[0].shape(), results[0].dtype())};
  });
}

Tensor stop_gradient(const Tensor& x) {
  Trace* trace = Trace::current();
  return trace != nullptr ? trace->stop_gradient(x) : clone(x);  // in a trace too, a write reaches only one
}

}  // namespace rabbet
