// The table of elementwise.def, as data.
#pragma once

#include <cstdint>
#include <string_view>

#include "rabbet/dtype.h"

namespace rabbet::detail {

enum class Fn : std::uint8_t {
#define RABBET_OP(name, ...) name,
#include "graph/elementwise.def"
#undef RABBET_OP
};

enum class Domain : std::uint8_t { any_type, number, real, bits, integer, truth };
enum class ResultKind : std::uint8_t { smooth, stepped, boolean };

struct FnInfo {
  std::string_view name;
  int operands;
  Domain domain;
  ResultKind result;
};

const FnInfo& info_of(Fn fn);

/// The type that `fn` converts its operands to when they promote to `common`. Throws if it takes no such type.
DType operand_type_for(Fn fn, DType common);

}  // namespace rabbet::detail
