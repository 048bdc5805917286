#pragma once

#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "rabbet/explanation.h"
#include "rabbet/options.h"
#include "rabbet/tensor.h"

namespace rabbet {

namespace detail {
class FunctionImpl;
class BindingImpl;
}  // namespace detail

/// A plan recorded for the caller's own buffers: a call is one graph launch, and allocates nothing.
class Binding {
 public:
  /// Reads the bound inputs as they are now, and overwrites the bound outputs.
  void operator()() const;

 private:
  friend class Function;
  explicit Binding(std::shared_ptr<detail::BindingImpl> impl) : impl_(std::move(impl)) {}
  std::shared_ptr<detail::BindingImpl> impl_;
};

/// A compiled function. The first call with new shapes, layouts or another device traces it and builds a plan; later
/// calls replay that. Sizes that keep changing share a plan for a range, unless the body reads them. Copies share their
/// plans, and any number of threads may call one. Called inside another `compile`, it becomes part of that graph, under
/// that function's options.
class Function {
 public:
  using Body = std::function<std::vector<Tensor>(const std::vector<Tensor>&)>;

  explicit Function(Body body, CompileOptions options = {});

  /// Another body, such as the same code with other numbers in it. The two have their options, their pins, the values
  /// of what they capture and the bound on their plans in common. Variants that differ only in numbers share one plan.
  Function variant(Body body) const;

  /// For a function with one result, or none.
  template <std::same_as<Tensor>... Tensors>
  Tensor operator()(const Tensors&... arguments) const {
    return only_result(run({arguments...}));
  }
  /// The results are new tensors: no later call changes them.
  std::vector<Tensor> run(const std::vector<Tensor>& arguments) const;

  /// Builds and tunes the plan for such arguments, without running it.
  void warm_up(const std::vector<Tensor>& arguments) const;
  /// `outputs` need the results' shapes and types, and may overlap neither the inputs nor each other. Nor may an input
  /// that the function writes to.
  Binding bind(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) const;

  /// The plan that a call would use. Builds it if there is none.
  Explanation explain(const std::vector<Tensor>& arguments) const;
  template <std::same_as<Tensor>... Tensors>
  Explanation explain(const Tensors&... arguments) const {
    return explain(std::vector<Tensor>{arguments...});
  }
  /// The same, with each step timed alone on the values that these arguments give it. They are left as they are.
  Explanation profile(const std::vector<Tensor>& arguments) const;
  /// The likely plan on "cpu" or a GPU such as "sm_90", which need not be present. Nothing is run or loaded.
  Explanation predict(const std::vector<TensorSpec>& arguments, std::string_view target) const;

  /// Whether it is proven that any `rows` neighbours along the first axis of such arguments get the results which they
  /// would get in a call of their own. With all the rows: that no row depends on another. It traces, and runs nothing.
  /// `results` are the positions of those that matter, or empty for all.
  bool can_batch(const std::vector<TensorSpec>& batch, std::int64_t rows,
                 const std::vector<std::size_t>& results = {}) const;

  /// From now on, uses this candidate from `explain` for its step, and for steps with the same id.
  void pin(const Candidate& candidate) const;

 private:
  static Tensor only_result(std::vector<Tensor> results);
  std::shared_ptr<detail::FunctionImpl> impl_;
};

namespace detail {

inline std::vector<Tensor> as_results(Tensor result) { return {std::move(result)}; }
inline std::vector<Tensor> as_results(std::vector<Tensor> results) { return results; }
void check_argument_count(std::size_t expected, std::size_t given);

template <std::size_t>
using TensorArgument = const Tensor&;

/// Finds how many tensors `body` takes by trying one more at a time.
template <class F, std::size_t... I>
Function::Body adapt(F body, std::index_sequence<I...> /*unused*/) {
  if constexpr (std::invocable<F&, TensorArgument<I>...>) {
    return [body = std::move(body)](const std::vector<Tensor>& arguments) mutable {
      check_argument_count(sizeof...(I), arguments.size());
      if constexpr (std::is_void_v<std::invoke_result_t<F&, TensorArgument<I>...>>) {
        body(arguments[I]...);
        return std::vector<Tensor>{};
      } else {
        return as_results(body(arguments[I]...));
      }
    };
  } else if constexpr (sizeof...(I) < 16) {
    return adapt(std::move(body), std::make_index_sequence<sizeof...(I) + 1>{});
  } else {
    static_assert(std::invocable<F&, const std::vector<Tensor>&>,
                  "compile needs a function of up to 16 Tensors, or of a std::vector<Tensor>");
    return
        [body = std::move(body)](const std::vector<Tensor>& arguments) mutable { return as_results(body(arguments)); };
  }
}

}  // namespace detail

/// Compiles a function of tensors that returns a Tensor, a std::vector<Tensor>, or nothing.
/// Tensors that it captures are constants: writing one makes it an error to call a plan that was built before.
/// A write that Rabbet cannot see, through a pointer or by another library, leaves the function with the old values.
template <class F>
Function compile(F body, CompileOptions options = {}) {
  return Function(detail::adapt(std::move(body), std::index_sequence<>{}), std::move(options));
}

/// A function keeps its options. For others, compile its body or its model again.
Function compile(Function function, CompileOptions options = {}) = delete;

/// Names the operations that this thread runs or records until the end of the scope, for `explain` and FiniteCheck.
class LabelScope {
 public:
  explicit LabelScope(std::string label);
  ~LabelScope();
  LabelScope(const LabelScope&) = delete;
  LabelScope& operator=(const LabelScope&) = delete;

 private:
  std::string previous_;
};

/// Until the end of the scope, the first operation on this thread that gives NaN or an infinity throws an Error that
/// names it. Compiled functions run unfused, and every operation waits: this is for finding a fault.
class FiniteCheck {
 public:
  FiniteCheck();
  ~FiniteCheck();
  FiniteCheck(const FiniteCheck&) = delete;
  FiniteCheck& operator=(const FiniteCheck&) = delete;

 private:
  bool previous_;
};

}  // namespace rabbet
