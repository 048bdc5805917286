// Gradients. Inside `compile` they become part of its graph. Outside, each call traces the function and runs that once.
// They nest, and an operation that has no gradient is an error that names it.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "rabbet/compile.h"

namespace rabbet {

/// Which of a function's arguments to differentiate by. They must hold floats.
using Positions = std::vector<std::size_t>;

/// The results of `body`, and then the gradient by each of those arguments of the sum of result * cotangent.
/// A cotangent has its result's shape. Results with an undefined one, or none, do not count.
std::vector<Tensor> vjp(const Function::Body& body, const std::vector<Tensor>& arguments,
                        const std::vector<Tensor>& cotangents, const Positions& positions = {0});

/// The results of `body`, and then the gradients of the first, which has one element.
std::vector<Tensor> value_and_grad(const Function::Body& body, const std::vector<Tensor>& arguments,
                                   const Positions& positions);

/// The same as a function. `body` is anything that `compile` takes.
template <class F>
Function::Body value_and_grad(F body, Positions positions = {0}) {
  return [adapted = detail::adapt(std::move(body), std::index_sequence<>{}), positions = std::move(positions)](
             const std::vector<Tensor>& arguments) { return value_and_grad(adapted, arguments, positions); };
}

/// A function that gives the gradients alone.
template <class F>
Function::Body grad(F body, const Positions& positions = {0}) {
  return [both = value_and_grad(std::move(body), positions),
          count = static_cast<std::ptrdiff_t>(positions.size())](const std::vector<Tensor>& arguments) {
    std::vector<Tensor> results = both(arguments);
    results.erase(results.begin(), results.end() - count);
    return results;
  };
}

/// The same values, which count as constants.
Tensor stop_gradient(const Tensor& x);

}  // namespace rabbet
