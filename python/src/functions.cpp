// Compiled functions, models, workers and custom kernels. Classes written in Python give these their public form.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/variant.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "call.h"
#include "rabbet/fine_tuning.h"
#include "rabbet/gradients.h"
#include "rabbet/kernel.h"
#include "rabbet/onnx.h"
#include "rabbet/reductions.h"
#include "rabbet/workers.h"

namespace rabbet::python {
namespace {

RABBET_NAMED_OBJECT(Callback, "collections.abc.Callable[..., object]", is_anything);

const std::initializer_list<const char*> precision_names = {"f32", "tf32", "f16", "bf16"};
const std::initializer_list<const char*> tune_names = {"off", "quick", "full"};

thread_local int callbacks = 0;  ///< Those that this thread is in.

/// Sets a variable until the end of the scope.
template <class T>
class Setting {
 public:
  Setting(T& variable, T value) : variable_(variable), previous_(std::exchange(variable, value)) {}
  ~Setting() { variable_ = previous_; }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;

 private:
  T& variable_;
  T previous_;
};

/// A Python function that the engine may call, copy and drop on any thread.
template <class Result>
auto callable(const Callback& callback) {
  return [owner = deferred_owner(callback)](auto... arguments) -> Result {
    const nb::gil_scoped_acquire gil;
    const Setting inside(callbacks, callbacks + 1);
    const nb::object result = nb::handle(static_cast<PyObject*>(owner.get()))(std::move(arguments)...);
    if constexpr (!std::is_void_v<Result>) return Call().take_all(result);
  };
}

Function::Body traced(const Callback& body) {
  return [run = callable<Tensors>(body)](const Tensors& arguments) {
    const Setting tracing(is_tracing(), true);
    return run(arguments);
  };
}

/// NumPy makes f64 and i64 unless told otherwise. Rounding a float is harmless; changing a number is not.
Tensor converted(const Tensor& values, const Port& port) {
  Tensor result = cast(values, port.dtype);
  if (is_floating(port.dtype) == is_floating(values.dtype()) && promote(values.dtype(), port.dtype) == port.dtype)
    return result;
  if (is_tracing()) {
    throw Error("compile: input '" + port.name + "' is " + to_string(port) + ", and traced " +
                to_string(values.dtype()) + " values cannot be checked to fit: cast them first");
  }
  Tensor kept = is_floating(port.dtype) ? equal(isfinite(result), isfinite(values)) : equal(result, values);
  if (port.dtype == DType::f8e4m3) kept = kept & logical_not(abs(cast(values, DType::f32)) > 464);  // it saturates
  if (all(kept).item<bool>()) return result;
  throw Error("input '" + port.name + "' is " + to_string(port) + ", which cannot hold these " +
              to_string(values.dtype()) + " values");
}

Tensors fitted_to(const std::vector<Port>& inputs, Tensors arguments) {
  for (std::size_t i = 0; i < std::min(inputs.size(), arguments.size()); ++i) {
    if (arguments[i].dtype() != inputs[i].dtype) arguments[i] = converted(arguments[i], inputs[i]);
  }
  return arguments;
}

struct Compiled {
  Function function;
  std::vector<Port> inputs;  ///< Of a model.

  Tensors fitted(Tensors arguments) const { return fitted_to(inputs, std::move(arguments)); }
};

template <auto method>
auto with_arguments(const Compiled& self, const ArraysLike& arrays) {
  Call call;
  Tensors arguments = call.take_all(arrays);
  const Unlocked unlocked;
  return (self.function.*method)(self.fitted(std::move(arguments)));
}

void bind_explanation(nb::module_& module) {
  nb::class_<Candidate>(module, "Candidate", "One way to run a step.")
      .def_ro("provider", &Candidate::provider)
      .def_ro("name", &Candidate::name)
      .def_ro("microseconds", &Candidate::microseconds)
      .def_ro("workspace_bytes", &Candidate::workspace_bytes)
      .def_ro("rejection", &Candidate::rejection)
      .def_ro("step", &Candidate::step)
      .def("__repr__", fields_of);
  nb::class_<Work>(module, "Work", "What a step has to do, whichever kernel runs it.")
      .def_ro("operations", &Work::operations)
      .def_ro("dtype", &Work::dtype)
      .def_ro("tf32", &Work::tf32)
      .def_ro("bytes", &Work::bytes)
      .def("__repr__", fields_of);
  nb::class_<Placement>(module, "Placement", "Where a value lies in a plan's block, and for how many steps.")
      .def_ro("offset", &Placement::offset)
      .def_ro("bytes", &Placement::bytes)
      .def_ro("steps", &Placement::steps)
      .def("__repr__", fields_of);
  nb::class_<Step>(module, "Step", "One launch of a plan.")
      .def_ro("id", &Step::id)
      .def_ro("operations", &Step::operations)
      .def_ro("labels", &Step::labels)
      .def_ro("inputs", &Step::inputs)
      .def_ro("outputs", &Step::outputs)
      .def_prop_ro("decision", [](const Step& self) { return to_string(self.decision); })
      .def_ro("winner", &Step::winner)
      .def_ro("others", &Step::others)
      .def_ro("declined", &Step::declined)
      .def_ro("work", &Step::work)
      .def_ro("placements", &Step::placements)
      .def_ro("runs", &Step::runs)
      .def_ro("microseconds", &Step::microseconds)
      .def("__repr__", [](nb::handle self) {
        return nb::str(helper("fields_of")(self, "operations", "labels", "outputs", "winner", "microseconds"));
      });
  nb::class_<FreeAxis>(module, "FreeAxis", "An axis whose size changes from call to call.")
      .def_ro("argument", &FreeAxis::argument)
      .def_ro("axis", &FreeAxis::axis)
      .def_ro("capacity", &FreeAxis::capacity)
      .def_ro("pinned_by", &FreeAxis::pinned_by)
      .def("__repr__", fields_of);
  nb::class_<Explanation>(module, "Explanation", "What a compiled function does for one set of argument shapes.")
      .def_ro("device", &Explanation::device)
      .def_ro("predicted", &Explanation::predicted)
      .def_ro("steps", &Explanation::steps)
      .def_ro("activation_bytes", &Explanation::activation_bytes)
      .def_ro("workspace_bytes", &Explanation::workspace_bytes)
      .def_ro("constant_bytes", &Explanation::constant_bytes)
      .def_ro("build_seconds", &Explanation::build_seconds)
      .def_ro("free_axes", &Explanation::free_axes)
      .def("__repr__", [](const Explanation& self) { return to_string(self); });
}

void build_from(const Path& model, const Path& out, const std::vector<Tensors>& examples, const CompileOptions& options,
                const ReadLimits& limits) {
  const std::vector<Port> inputs = inspect_onnx(model.text, limits).inputs();
  std::vector<Tensors> fitted;
  for (const Tensors& arguments : examples) fitted.push_back(fitted_to(inputs, arguments));
  build_engine(model.text, out.text, fitted, options, limits);
}

void bind_engines(nb::module_& module) {
  nb::class_<EngineInfo>(module, "EngineInfo", "What an engine file was built with.")
      .def_ro("release", &EngineInfo::release)
      .def_ro("device", &EngineInfo::device)
      .def_prop_ro("shapes",
                   [](const EngineInfo& self) {
                     std::vector<std::vector<nb::typed<nb::tuple, int, nb::ellipsis>>> calls;
                     for (const std::vector<Shape>& shapes : self.shapes)
                       std::ranges::transform(shapes, std::back_inserter(calls.emplace_back()), to_tuple);
                     return calls;
                   })
      .def_prop_ro("options", [](const EngineInfo& self) {
        const CompileOptions& options = self.options;
        nb::typed<nb::dict, nb::str, nb::any> words;
        words["precision"] = std::data(precision_names)[static_cast<int>(options.precision)];
        words["tune"] = std::data(tune_names)[static_cast<int>(options.tune)];
        words["workspace_limit"] =
            options.workspace_limit == SIZE_MAX ? std::nullopt : std::optional(options.workspace_limit);
        words["providers"] = options.providers;
        words["libraries"] = options.libraries;
        words["keep_f32"] = options.keep_f32;
        return words;
      });
  module.def("build_engine", converting(build_from), "model"_a, "out"_a, "examples"_a, "options"_a, "limits"_a);
  module.def("unpack_engine", converting(+[](const Path& path, const Path& folder) {
               return std::filesystem::path(unpack_engine(path.text, folder.text)).filename().string();
             }),
             "path"_a, "folder"_a);
}

void bind_model(nb::module_& module) {
  using Size = std::optional<std::variant<std::int64_t, std::string>>;
  using Sizes = nb::typed<nb::tuple, Size, nb::ellipsis>;
  nb::class_<Port>(module, "Port", "One of a model's inputs or outputs.")
      .def_ro("name", &Port::name)
      .def_ro("dtype", &Port::dtype)
      .def_prop_ro(
          "shape",
          [](const Port& self) -> std::optional<Sizes> {
            if (!self.dims) return {};
            nb::list sizes;
            for (const auto& [size, name] : *self.dims)
              sizes.append(size ? nb::cast(*size) : name.empty() ? nb::none() : nb::cast(name));
            return Sizes(nb::tuple(sizes));
          },
          "A free size is its name, or None. The whole is None if even the rank is unknown.")
      .def("__repr__", [](const Port& self) { return self.name + ": " + to_string(self); });
  nb::class_<ModelMetadata>(module, "Metadata", "What a model's file says about itself.")
      .def_ro("producer_name", &ModelMetadata::producer_name)
      .def_ro("graph_name", &ModelMetadata::graph_name)
      .def_ro("domain", &ModelMetadata::domain)
      .def_ro("description", &ModelMetadata::description)
      .def_ro("graph_description", &ModelMetadata::graph_description)
      .def_ro("version", &ModelMetadata::version)
      .def_ro("properties", &ModelMetadata::properties);
  nb::class_<Model>(module, "Graph")
      .def_static(
          "from_bytes",
          [](const nb::bytes& content, const ReadLimits& limits) {
            const std::span bytes(static_cast<const std::byte*>(content.data()), content.size());
            const Unlocked unlocked;
            return load_onnx(bytes, limits);
          },
          "content"_a, "limits"_a)
      .def_static("inspect", converting(+[](const Path& path, const ReadLimits& limits) {
                    return inspect_onnx(path.text, limits);
                  }),
                  "path"_a, "limits"_a)
      .def_prop_ro("metadata", &Model::metadata)
      .def_prop_ro("engine", [](const Model& self) { return self.engine(); })
      .def_prop_ro("files",
                   [](const Model& self) {
                     std::vector<nb::bytes> paths;
                     for (const std::string& path : self.files()) paths.emplace_back(path.c_str());
                     return paths;
                   })
      .def_static("load",
                  converting(+[](const Path& path, const ReadLimits& limits) { return load_onnx(path.text, limits); }),
                  "path"_a, "limits"_a)
      .def_prop_ro("inputs", [](const Model& self) { return self.inputs(); })
      .def_prop_ro("optional_inputs", [](const Model& self) { return self.optional_inputs(); })
      .def("with_inputs", &Model::with_inputs, "names"_a, WithoutGil())
      .def_prop_ro("outputs", [](const Model& self) { return self.outputs(); });
}

void bind_compiled(nb::module_& module) {
  nb::class_<CompileOptions>(module, "Options")
      .def(
          "__init__",
          [](CompileOptions* self, const Callback& on_progress, const DeviceLike& device, const std::string& precision,
             const std::string& tune, std::optional<std::size_t> workspace_limit,
             const std::vector<std::string>& providers, bool libraries, const std::vector<std::string>& keep_f32) {
            new (self) CompileOptions{choice<Precision>("precision", precision, precision_names),
                                      choice<Tune>("tune", tune, tune_names),
                                      device.is_none() ? std::nullopt : std::optional(to_device(device)),
                                      workspace_limit.value_or(SIZE_MAX),
                                      providers,
                                      libraries,
                                      keep_f32,
                                      callable<void>(on_progress)};
          },
          "on_progress"_a, "device"_a.none(), "precision"_a, "tune"_a, "workspace_limit"_a.none(), "providers"_a,
          "libraries"_a, "keep_f32"_a);
  nb::class_<Binding>(module, "Binding").def("run", converting(+[](const Binding& self, const Tensors& /*foreign*/) {
                                               self();
                                             }));
  using Explain = Explanation (Function::*)(const Tensors&) const;
  nb::class_<Compiled>(module, "Compiled")
      .def_static(
          "from_body",
          [](const Callback& body, const CompileOptions& options) {
            return Compiled{Function(traced(body), options), {}};
          },
          "body"_a, "options"_a)
      .def(
          "variant",
          [](const Compiled& self, const Callback& body) { return Compiled{self.function.variant(traced(body)), {}}; },
          "body"_a)
      .def_static("from_graph", converting(+[](const Model& graph, const CompileOptions& options) {
                    return Compiled{compile(graph, options), graph.inputs()};
                  }),
                  "graph"_a, "options"_a)
      .def("run", with_arguments<&Function::run>)
      .def("warm_up", with_arguments<&Function::warm_up>)
      .def("explain", with_arguments<static_cast<Explain>(&Function::explain)>)
      .def("profile", with_arguments<&Function::profile>)
      .def("bind", converting(+[](const Compiled& self, const Tensors& inputs, const Tensors& outputs) {
             return self.function.bind(inputs, outputs);
           }))
      .def("predict", converting(+[](const Compiled& self, const std::vector<TensorSpec>& specs,
                                     const std::string& target) { return self.function.predict(specs, target); }))
      .def("can_batch", converting(+[](const Compiled& self, const std::vector<TensorSpec>& given, std::int64_t rows,
                                       const std::vector<std::size_t>& results) {
             std::vector<TensorSpec> specs = given;
             for (std::size_t i = 0; i < std::min(self.inputs.size(), specs.size()); ++i)
               specs[i].dtype = self.inputs[i].dtype;
             return self.function.can_batch(specs, rows, results);
           }))
      .def("pin", converting(+[](const Compiled& self, const Candidate& candidate) { self.function.pin(candidate); }));
}

/// Outside `compile` the trace is run at once, so unlike there the body may capture any array.
void bind_fine_tuning(nb::module_& module) {
  using Names = TrainableModel::Names;
  nb::class_<TrainableModel>(module, "TrainableGraph")
      .def_static(
          "from_bytes",
          [](const nb::bytes& content, const ReadLimits& limits) {
            const std::span bytes(static_cast<const std::byte*>(content.data()), content.size());
            const Unlocked unlocked;
            return TrainableModel(bytes, limits);
          },
          "content"_a, "limits"_a)
      .def_static("load", converting(+[](const Path& path, const ReadLimits& limits) {
                    return TrainableModel(path.text, limits);
                  }))
      .def_prop_ro("inputs", &TrainableModel::inputs)
      .def_prop_ro("outputs", &TrainableModel::outputs)
      .def_prop_ro("trainable", &TrainableModel::trainable)
      .def_prop_ro("frozen", &TrainableModel::frozen)
      .def("weights", converting(+[](const TrainableModel& self, const Names& names, Device device) {
             return self.weights(names, device);
           }))
      .def("compile", converting(+[](const TrainableModel& self, const Names& names, const CompileOptions& options) {
             std::vector<Port> ports = self.weight_ports(names);
             std::ranges::move(self.inputs(), std::back_inserter(ports));
             return Compiled{self.compile(names, options), std::move(ports)};
           }))
      .def("save",
           converting(+[](const TrainableModel& self, const Path& path, const Names& names, const Tensors& values,
                          std::optional<bool> external_data) { self.save(path.text, names, values, {external_data}); }),
           "path"_a, "names"_a, "values"_a, "external_data"_a);
}

void bind_gradients(nb::module_& module) {
  module.def(
      "differentiate",
      [](const Callback& body, const ArraysLike& arrays, const Positions& positions,
         const std::optional<std::vector<ArrayLike>>& cotangents) {
        Call call;
        const Tensors arguments = call.take_all(arrays);
        Tensors seeds;
        for (const ArrayLike& cotangent : cotangents.value_or(std::vector<ArrayLike>()))
          seeds.push_back(call.take(cotangent));
        const Function::Body run = callable<Tensors>(body);
        const Unlocked unlocked;
        return cotangents ? vjp(run, arguments, seeds, positions) : value_and_grad(run, arguments, positions);
      },
      "body"_a, "arguments"_a, "positions"_a, "cotangents"_a.none());
}

/// Owns threads that may need the GIL to finish.
template <class Threads>
class Crew {
 public:
  template <class... Arguments>
  explicit Crew(const Arguments&... arguments) : threads_(new Threads(arguments...), retire) {}

  /// Hold the result, and drop it, with the GIL.
  std::shared_ptr<Threads> open() const {
    if (threads_ == nullptr) throw Error("the workers were closed");
    return threads_;
  }
  void close() { threads_.reset(); }

 private:
  static void retire(Threads* threads) {
    if (callbacks > 0) {  // this may be one of them, or hold a lock that they wait for
      std::thread([threads] { delete threads; }).detach();
    } else {
      const Unlocked unlocked;
      delete threads;
    }
  }

  std::shared_ptr<Threads> threads_;
};

void post(const Worker& worker, const Callback& task) { worker.submit(callable<void>(task)); }

using Batch = std::shared_future<Tensors>;

Tensors results_of(const Batch& batch) {
  try {
    return batch.get();
  } catch (const nb::python_error& error) {  // raising uses one up, and the batch may be asked again
    PyErr_SetObject(error.type().ptr(), error.value().ptr());
    throw nb::python_error();
  }
}

void bind_workers(nb::module_& module) {
  nb::class_<Batch>(module, "Batch")
      .def(
          "wait",
          [](const Batch& self, double seconds) {
            return self.wait_for(std::chrono::duration<double>(seconds)) == std::future_status::ready;
          },
          WithoutGil())
      .def("results", results_of);
  nb::class_<Crew<Worker>>(module, "Worker")
      .def(nb::init<Device, int>())
      .def("post", [](const Crew<Worker>& self, const Callback& task) { post(*self.open(), task); })
      .def("close", &Crew<Worker>::close);
  using Group = Crew<DeviceGroup>;
  const auto on_group = []<class Work>(Work work) {
    return [work](const Group& self, const Compiled& compiled, const ArraysLike& arrays) {
      Call call;
      const auto group = self.open();
      const Tensors arguments = call.take_all(arrays);
      const Unlocked unlocked;
      return work(*group, compiled.function, compiled.fitted(arguments));
    };
  };
  nb::class_<Group>(module, "DeviceGroup")
      .def(nb::init<const std::vector<Device>&>())
      .def("run", on_group([](const DeviceGroup& group, const Function& function, const Tensors& arguments) {
             return group.run(function, arguments);
           }))
      .def("submit", on_group([](const DeviceGroup& group, const Function& function, const Tensors& arguments) {
             return group.submit(function, arguments).share();
           }))
      .def("close", &Group::close);
}

KernelArgument kernel_argument(Call& call, nb::handle argument) {
  if (nb::isinstance<TensorSpec>(argument)) return nb::cast<TensorSpec>(argument);
  if (nb::isinstance<InOut>(argument)) return nb::cast<InOut>(argument);
  if (!nb::isinstance<nb::bytes>(argument)) return call.take(argument);
  const auto bytes = nb::borrow<nb::bytes>(argument);
  const auto as = [&](auto bits) {
    std::memcpy(&bits, bytes.data(), sizeof bits);
    return KernelArgument(bits);
  };
  if (bytes.size() == 1) return as(std::uint8_t{});
  if (bytes.size() == 2) return as(std::uint16_t{});
  if (bytes.size() == 4) return as(std::uint32_t{});
  if (bytes.size() == 8) return as(std::uint64_t{});
  throw Error("launch: a value must have 1, 2, 4 or 8 bytes");
}

void bind_kernels(nb::module_& module) {
  using Dimensions = std::array<std::uint32_t, 3>;
  nb::class_<InOut>(module, "InOut", "Marks a tensor that a kernel reads and changes.")
      .def(nb::init<Tensor>(), "tensor"_a);
  nb::class_<Module>(module, "Module")
      .def_static("from_source", converting(Module::from_source))
      .def_static("from_ptx", converting(Module::from_ptx))
      .def_static("from_cubin",
                  [](const nb::bytes& cubin, Device device) {
                    const std::span bytes(static_cast<const std::byte*>(cubin.data()), cubin.size());
                    const Unlocked unlocked;
                    return Module::from_cubin(bytes, device);
                  })
      .def("has_function", [](const Module& self, const std::string& name) { return self.has_function(name); })
      .def("launch", [](const Module& self, const std::string& name, Dimensions grid, Dimensions block,
                        std::size_t shared_bytes, const std::vector<nb::object>& objects) {
        Call call;
        std::vector<KernelArgument> arguments;
        arguments.reserve(objects.size());
        for (const nb::object& object : objects) arguments.push_back(kernel_argument(call, object));
        const Unlocked unlocked;
        return self.launch(name, {grid, block, shared_bytes}, arguments);
      });
}

}  // namespace

void bind_functions(nb::module_& module) {
  bind_explanation(module);
  bind_model(module);
  bind_compiled(module);
  bind_fine_tuning(module);
  bind_gradients(module);
  bind_engines(module);
  bind_decoders(module);
  bind_workers(module);
  bind_kernels(module);
}

}  // namespace rabbet::python
