#include "graph/elementwise.h"

#include <array>

#include "core/text.h"

namespace rabbet::detail {

const FnInfo& info_of(Fn fn) {
  static constexpr std::array table{
#define RABBET_OP(name, operands, domain, result, expression) \
  FnInfo{#name, operands, Domain::domain, ResultKind::result},
#include "graph/elementwise.def"
#undef RABBET_OP
  };
  return table[static_cast<std::size_t>(fn)];
}

DType operand_type_for(Fn fn, DType common) {
  const FnInfo& info = info_of(fn);
  switch (info.domain) {
    case Domain::any_type: break;
    case Domain::number:
      if (common == DType::boolean) fail(info.name, ": expects numbers, but got bool: cast first");
      break;
    case Domain::real:
      if (!is_floating(common)) return fn == Fn::divide ? DType::f64 : promote(common, DType::f16);
      break;
    case Domain::bits:
      if (is_floating(common)) fail(info.name, ": expects integers or bool, but the operands promote to ", common);
      break;
    case Domain::integer:
      if (!is_integer(common)) fail(info.name, ": expects integers, but the operands promote to ", common);
      break;
    case Domain::truth: return DType::boolean;
  }
  return common;
}

}  // namespace rabbet::detail
