// From Python's arguments to a call of the engine.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <forward_list>
#include <initializer_list>
#include <tuple>

#include "gil.h"
#include "rabbet/elementwise.h"

namespace rabbet::python {

using namespace nb::literals;
using Tensors = std::vector<Tensor>;
using Integers = std::vector<std::int64_t>;

void bind_tensor(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_tracing(nb::module_& module);
void bind_functions(nb::module_& module);
void bind_decoders(nb::module_& module);
void bind_collectives(nb::module_& module);

/// Holds the stream that a call's arguments came on, which is the current one for as long as it lives.
class Call {
 public:
  /// Shares the memory of a Tensor, a NumPy array or anything with DLPack where it can. None gives no tensor.
  Tensor take(nb::handle array);
  Tensors take_all(nb::handle arrays);
  void run_on(const Stream& stream);

 private:
  ReleasePoint release_point_;
  const Stream* stream_ = nullptr;
  std::forward_list<StreamScope> scopes_;
};

/// Whether this thread is in the body of a compiled function.
bool& is_tracing();

/// A function of rabbet._arrays.
nb::object helper(const char* name);
std::string class_of(nb::handle object);
/// "Name(field=value, ...)".
inline nb::str fields_of(nb::handle record) { return nb::str(helper("fields_of")(record)); }

Tensor wrap_numpy(nb::handle data);
Scalar to_scalar(nb::handle number);
Integers to_integers(nb::handle integers);
DType to_dtype(nb::handle dtype);
Device to_device(nb::handle device);
std::string to_path(nb::handle path);
nb::tuple to_tuple(const Integers& integers);

/// The position of `name` among `names`, which are in the order of an enumeration.
int position_of(const char* option, const std::string& name, std::initializer_list<const char*> names);
template <class Enum>
Enum choice(const char* option, const std::string& name, std::initializer_list<const char*> names) {
  return static_cast<Enum>(position_of(option, name, names));
}

/// Any object, under the name that the stubs give it. Its conversion says what is wrong with it.
#define RABBET_NAMED_OBJECT(Type, name, check)       \
  struct Type : nb::object {                         \
    NB_OBJECT_DEFAULT(Type, nb::object, name, check) \
  }
inline bool is_anything(nb::handle /*object*/) { return true; }
bool may_be_operand(nb::handle object);
RABBET_NAMED_OBJECT(ArrayLike, "rabbet._arrays.ArrayLike", is_anything);
RABBET_NAMED_OBJECT(OperandLike, "rabbet._arrays.ArrayLike", may_be_operand);
RABBET_NAMED_OBJECT(ArraysLike, "collections.abc.Sequence[rabbet._arrays.ArrayLike]", is_anything);
RABBET_NAMED_OBJECT(NumberLike, "float", is_anything);
RABBET_NAMED_OBJECT(IntegersLike, "int | collections.abc.Sequence[int]", is_anything);
RABBET_NAMED_OBJECT(DTypeLike, "rabbet._arrays.DTypeLike", is_anything);
RABBET_NAMED_OBJECT(DeviceLike, "Device | str", is_anything);
RABBET_NAMED_OBJECT(PathLike, "rabbet._arrays.PathLike", is_anything);

/// Keeps the tensor that an Operand refers to.
struct HeldOperand {
  HeldOperand(Call& call, nb::handle value);
  operator Operand() const { return tensor.defined() ? Operand(tensor) : Operand(number); }
  /// A number becomes a tensor with no axes.
  Tensor as_tensor(DType dtype, Device device) const;
  Tensor tensor;
  Scalar number = 0;
};

struct Path {
  std::string text;
};

/// What Python passes for a parameter of type T, and how that becomes one.
template <class T>
struct Parameter {
  using Python = T;
  static T take(Call& /*call*/, const T& value) { return value; }
};
#define RABBET_PARAMETER(Type, PythonType, conversion)                                        \
  template <>                                                                                 \
  struct Parameter<Type> {                                                                    \
    using Python = PythonType;                                                                \
    static auto take([[maybe_unused]] Call& call, const Python& value) { return conversion; } \
  }
RABBET_PARAMETER(Tensor, ArrayLike, call.take(value));
RABBET_PARAMETER(Tensors, ArraysLike, call.take_all(value));
RABBET_PARAMETER(Operand, OperandLike, HeldOperand(call, value));
RABBET_PARAMETER(HeldOperand, OperandLike, HeldOperand(call, value));
RABBET_PARAMETER(Scalar, NumberLike, to_scalar(value));
RABBET_PARAMETER(Integers, IntegersLike, to_integers(value));
RABBET_PARAMETER(std::optional<Integers>, IntegersLike,
                 value.is_none() ? std::nullopt : std::optional(to_integers(value)));
RABBET_PARAMETER(DType, DTypeLike, to_dtype(value));
RABBET_PARAMETER(Device, DeviceLike, to_device(value));
RABBET_PARAMETER(Path, PathLike, Path{to_path(value)});

/// Converts the arguments and calls `function` without the GIL. Functions of one signature share the code.
template <class Result, class... Arguments>
auto converting(Result (*function)(Arguments...)) {
  return [function](const typename Parameter<std::decay_t<Arguments>>::Python&... values) {
    Call call;
    const std::tuple taken{Parameter<std::decay_t<Arguments>>::take(call, values)...};
    const Unlocked unlocked;
    return std::apply(function, taken);
  };
}

using WithoutGil = nb::call_guard<Unlocked>;

}  // namespace rabbet::python
