// Instructions that compute one lane's result from that lane's registers.
#include <algorithm>
#include <cfenv>
#include <cmath>

#include "machine.h"

namespace simulator {
namespace {

/// Computes all 32 lanes, which vectorises, and keeps the active ones.
template <class Formula>
Handler lanewise(const Statement& s, Formula formula) {
  return [formula, to = s.reg(0), a = s.reg(1), b = s.reg(2), c = s.reg(3)](Warp& w, Mask lanes) {
    Lanes* r = w.registers;
    Lanes results;
    for (int i = 0; i < 32; ++i) results[i] = formula(r[a][i], r[b][i], r[c][i]);
    if (lanes == ~0U) return void(r[to] = results);
    for_lanes(w, lanes, [&] { w[to] = results[w.lane]; });
  };
}

constexpr std::array rounding_modes{FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};

Handler with_rounding(int mode, Handler handler) {
  if (mode <= 0 || !handler) return handler;
  return [=](Warp& w, Mask lanes) {
    std::fesetround(rounding_modes[mode]);
    handler(w, lanes);
    std::fesetround(FE_TONEAREST);
  };
}

/// The modifiers that act on a floating-point instruction's operands and result.
struct Finish {
  explicit Finish(Statement& s) : flushes(s.take("ftz")), saturates(s.take("sat")), rectifies(s.take("relu")) {}

  double flush(Type type, double x) const {
    const double least = type.bits == 64 ? 0 : type.kind == 'f' && type.bits == 16 ? 0x1p-14 : 0x1p-126;
    return flushes && std::abs(x) < least ? std::copysign(0.0, x) : x;
  }
  double operator()(Type type, double x) const {
    if (saturates) return x > 0 ? std::min(x, 1.0) : 0;
    return rectifies && x <= 0 ? 0 : flush(type, x);
  }

  bool flushes, saturates, rectifies;
};

Handler any_float(Statement& s, Finish finish, double (*formula)(double, double, double)) {
  return lanewise(s, [=, type = s.types[0]](u64 a, u64 b, u64 c) {
    u64 result = 0;
    for (int at = 0; at < type.bits * type.count; at += type.bits) {
      const auto in = [&](u64 bits) { return finish.flush(type, to_double(type, bits >> at)); };
      result |= from_double(type, finish(type, formula(in(a), in(b), in(c)))) << at;
    }
    return result;
  });
}

/// Plain f32 has a loop of its own, since most time goes there.
template <class Formula>
Handler floating(Statement& s, Formula formula) {
  const Finish finish(s);
  if (s.types[0].bits != 32 || finish.flushes || finish.saturates) return any_float(s, finish, formula);
  return lanewise(s, [=](u64 a, u64 b, u64 c) {
    const float result = formula(as_f32(a), as_f32(b), as_f32(c));
    return result != result ? 0x7fffffff : bits_of(result);
  });
}

template <class T>
T minimum(T a, T b) {
  return a != a || b < a || (a == b && std::signbit(b)) ? b : a;
}

#define FORMULA(expression) \
  []([[maybe_unused]] auto a, [[maybe_unused]] auto b, [[maybe_unused]] auto c) { return expression; }

Handler float_arithmetic(Statement& s) {
  const std::string& name = s.name;
  s.ignore({"approx", "full"});  // exact, which is within any approximation's error
  if (name == "add") return floating(s, FORMULA(a + b));
  if (name == "sub") return floating(s, FORMULA(a - b));
  if (name == "mul") return floating(s, FORMULA(a * b));
  if (name == "div") return floating(s, FORMULA(a / b));
  if (name == "fma" || name == "mad") return floating(s, FORMULA(std::fma(a, b, c)));
  if (name == "min" && s.take("NaN")) return floating(s, FORMULA(a != a || b != b ? a + b : minimum(a, b)));
  if (name == "max" && s.take("NaN")) return floating(s, FORMULA(a != a || b != b ? a + b : -minimum(-a, -b)));
  if (name == "min") return floating(s, FORMULA(minimum(a, b)));
  if (name == "max") return floating(s, FORMULA(-minimum(-a, -b)));
  if (name == "neg") return floating(s, FORMULA(-a));
  if (name == "abs") return floating(s, FORMULA(std::abs(a)));
  static const std::map<std::string_view, double (*)(double, double, double)> others{
      {"copysign", FORMULA(std::copysign(b, a))},
      {"rcp", FORMULA(1 / a)},
      {"sqrt", FORMULA(std::sqrt(a))},
      {"rsqrt", FORMULA(1 / std::sqrt(a))},
      {"ex2", FORMULA(std::exp2(a))},
      {"lg2", FORMULA(std::log2(a))},
      {"sin", FORMULA(std::sin(a))},
      {"cos", FORMULA(std::cos(a))},
      {"tanh", FORMULA(std::tanh(a))}};
  return others.contains(name) ? any_float(s, Finish(s), others.at(name)) : Handler();
}

u64 permute(u64 a, u64 b, u64 selectors) {
  u64 result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const u8 byte = (b << 32 | u32(a)) >> 8 * (selectors & 7);
    result |= u64((selectors & 8) == 0 ? byte : byte >= 128 ? 255 : 0) << 8 * i;
  }
  return result;
}

u64 dot_of_bytes(u64 a, Type a_byte, u64 b, Type b_byte) {
  u64 sum = 0;
  for (int shift = 0; shift < 32; shift += 8) sum += a_byte.extend(a >> shift) * b_byte.extend(b >> shift);
  return sum;
}

u64 low_bits(u64 count) { return count >= 64 ? ~0ULL : (1ULL << count) - 1; }

#define INTEGER(expression) \
  lanewise(s, [=]([[maybe_unused]] u64 a, [[maybe_unused]] u64 b, [[maybe_unused]] u64 c) -> u64 { return expression; })

Handler integer_arithmetic(Statement& s) {
  const std::string& name = s.name;
  const Type t = s.types[0];
  const bool is_signed = t.kind == 's';
  const u64 bits = t.bits;
  const auto exact = [=](u64 x) { return is_signed ? __int128_t{i64(t.extend(x))} : __int128_t{t.extend(x)}; };
  const auto less = [=, flip = u64{is_signed} << 63](u64 a, u64 b) {
    return (t.extend(a) ^ flip) < (t.extend(b) ^ flip);
  };

  const bool multiplies = name == "mul" || name == "mad";  // mul has no third operand, so it adds zero
  const bool sets_carry = s.take("cc"), uses_carry = name == "addc" || name == "subc" || name == "madc";
  if (sets_carry || uses_carry) {
    const int half = s.choose({"lo", "hi"});
    return per_lane(
        [=, subtracts = name.starts_with("sub"), to = s.reg(0), a = s.reg(1), b = s.reg(2), c = s.reg(3)](Warp& w) {
          const u64 x = half < 0 ? w[a] : u64(exact(w[a]) * exact(w[b]) >> half * bits);
          const __uint128_t y = __uint128_t{w[half < 0 ? b : c] & t.mask()} + (uses_carry ? w[carry] : 0);
          const __uint128_t total = subtracts ? (x & t.mask()) - y : (x & t.mask()) + y;
          w[to] = total;
          if (sets_carry) w[carry] = total >> bits & 1;
        });
  }
  if (multiplies && s.choose({"lo", "wide"}) >= 0) return INTEGER(t.extend(a) * t.extend(b) + c);
  if (multiplies && s.take("hi")) return INTEGER((exact(a) * exact(b) >> bits) + c);
  if (name == "add") return INTEGER(a + b);
  if (name == "sub") return INTEGER(a - b);
  if (name == "div") return INTEGER(exact(b) == 0 ? -1 : exact(a) / exact(b));
  if (name == "rem") return INTEGER(exact(b) == 0 ? -1 : exact(a) % exact(b));
  if (name == "neg") return INTEGER(-a);
  if (name == "abs") return INTEGER(less(a, 0) ? -a : a);
  if (name == "min") return INTEGER(less(a, b) ? a : b);
  if (name == "max") return INTEGER(less(a, b) ? b : a);
  if (name == "and") return INTEGER(a & b);
  if (name == "or") return INTEGER(a | b);
  if (name == "xor") return INTEGER(a ^ b);
  if (name == "not") return INTEGER(~a);
  if (name == "shl") return INTEGER(u32(b) >= bits ? 0 : a << (b & 63));
  if (name == "shr" && is_signed) return INTEGER(i64(t.extend(a)) >> std::min(u32(b), 63U));
  if (name == "shr") return INTEGER(u32(b) >= bits ? 0 : t.extend(a) >> (b & 63));
  if (name == "popc") return INTEGER(std::popcount(t.extend(a)));
  if (name == "clz") return INTEGER(bits - std::bit_width(t.extend(a)));
  if (name == "bfind" && !is_signed) {
    const bool as_shift = s.take("shiftamt");
    return INTEGER(t.extend(a) == 0 ? -1
                   : as_shift       ? bits - std::bit_width(t.extend(a))
                                    : std::bit_width(t.extend(a)) - 1);
  }
  if (name == "dp4a") {
    const char second = s.types[1].kind;
    return INTEGER(dot_of_bytes(a, {t.kind, 8}, b, {second, 8}) + c);
  }
  if (name == "prmt") return INTEGER(permute(a, b, c));
  if (name == "shf") {
    const bool left = s.choose({"l", "r"}) == 0, wraps = s.choose({"wrap", "clamp"}) == 0;
    const auto count = [=](u32 c) { return wraps ? c % 32 : std::min(c, 32U); };
    return INTEGER((b << 32 | u32(a)) >> (left ? 32 - count(c) : count(c)));
  }
  if (name == "bfe") {
    return INTEGER(u8(c) == 0 ? 0
                              : (Type{t.kind, std::min<int>(u8(c), 64)}.extend(exact(a) >> std::min<int>(u8(b), 64))));
  }
  if (name != "bfi" && name != "lop3" && name != "brev") return {};
  return per_lane([=, to = s.reg(0), a = s.reg(1), b = s.reg(2), c = s.reg(3), d = s.reg(4)](Warp& w) {
    u64 result = 0;
    if (name == "bfi") {
      const u64 field = low_bits(u8(w[c]) + u8(w[d])) & ~low_bits(u8(w[c]));
      result = (w[b] & ~field) | (w[a] << (w[c] & 63) & field);
    }
    for (int i = 0; name == "lop3" && i < 8; ++i) {
      if ((w[d] >> i & 1) != 0)
        result |= ((i & 4) != 0 ? w[a] : ~w[a]) & ((i & 2) != 0 ? w[b] : ~w[b]) & ((i & 1) != 0 ? w[c] : ~w[c]);
    }
    for (u64 i = 0; name == "brev" && i < bits; ++i) result |= (w[a] >> i & 1) << (bits - 1 - i);
    w[to] = result;
  });
}

Handler compare(Statement& s) {
  // For each comparison, the outcomes that make it true: less 1, equal 2, greater 4, unordered 8.
  int outcomes =
      1 + s.choose({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
  if (outcomes == 0) outcomes = std::array{0, 1, 3, 4, 6}[1 + s.choose({"lo", "ls", "hi", "hs"})];
  const Type t = s.types[0];
  if (t.count != 1 || s.operands[0].regs.size() != 1) return {};
  const auto holds = [=](auto a, auto b) { return (outcomes & (a < b ? 1 : a == b ? 2 : a > b ? 4 : 8)) != 0; };
  if (t.kind == 's') return INTEGER(holds(i64(t.extend(a)), i64(t.extend(b))));
  if (!t.is_float()) return INTEGER(holds(t.extend(a), t.extend(b)));
  const Finish finish(s);
  if (t.bits == 32 && !finish.flushes) return INTEGER(holds(as_f32(a), as_f32(b)));
  return INTEGER(holds(finish.flush(t, to_double(t, a)), finish.flush(t, to_double(t, b))));
}

/// To the nearest by search, so that it shares nothing with the engine's.
u64 saturated_e4m3(double value) {
  if (value != value) return 0x7f;
  constexpr Type type{'E', 8};
  u64 code = 0;
  for (; code < 0x7e; ++code) {
    const double middle = (to_double(type, code) + to_double(type, code + 1)) / 2;
    if (std::abs(value) < middle || (std::abs(value) == middle && code % 2 == 0)) break;
  }
  return code | (std::signbit(value) ? 0x80 : 0);
}

Handler pack(Statement& s) {
  const Type to = s.types[0], from = s.types.at(1);
  if (!s.take("sat") || to.bits != 8) return {};
  const auto byte = [=, least = i64{to.kind == 's' ? -128 : 0}](u64 bits) {
    return u64{u8(std::clamp<i64>(from.extend(bits), least, least + 255))};
  };
  return INTEGER(c << 16 | byte(a) << 8 | byte(b));
}

Handler convert(Statement& s) {
  const Type to = s.types[0], from = s.types.at(1);
  if (to.kind == 'E' && s.take("rn") && s.take("satfinite"))
    return INTEGER(saturated_e4m3(as_f32(a)) << 8 | saturated_e4m3(as_f32(b)));
  if (from.kind == 'E' && s.take("rn"))
    return INTEGER(from_double(to, to_double(from, a >> 8)) << 16 | from_double(to, to_double(from, a)));
  if (to.kind == 'T') return s.take("rna") ? INTEGER(rounded_to_tf32(a)) : Handler();
  if (!to.is_float() && !from.is_float()) return INTEGER(to.extend(from.extend(a)));
  if (to.is_float() && to.bits == 32 && from.is_float() && from.bits == 16)
    return INTEGER(bits_of(widen(a, from.kind == 'B')));
  const int to_whole = s.choose({"rni", "rzi", "rmi", "rpi"}), mode = s.choose({"rn", "rz", "rm", "rp"});
  const Finish finish(s);
  const auto one = [=](u64 bits) -> u64 {
    if (!from.is_float()) {
      const long double whole = from.kind == 's' ? static_cast<long double>(i64(from.extend(bits))) : from.extend(bits);
      return from_double(to, to.bits == 32 ? float(whole) : double(whole));
    }
    double x = finish.flush(from, to_double(from, bits));
    if (to_whole >= 0) x = std::nearbyint(x);
    if (to.is_float()) return from_double(to, finish(to, x));
    if (x != x) return to.bits == 64 || from.bits == 64 ? to.extend(1ULL << (to.bits - 1)) : 0;
    const long double highest = to.mask() >> (to.kind == 's' ? 1 : 0);
    const auto whole = std::clamp<long double>(x, to.kind == 's' ? -highest - 1 : 0, highest);
    return whole < 0 ? i64(whole) : u64(whole);
  };
  return with_rounding(std::max(to_whole, mode), INTEGER(to.count == 2 ? one(a) << 16 | one(b) : one(a)));
}

Handler move(Statement& s) {
  const std::vector<Reg> to = s.operands[0].regs, from = s.operands[1].regs;
  if (to.size() == from.size()) {
    const u64 offset = s.operands[1].offset;
    return INTEGER(a + offset);
  }
  const int width = s.types[0].bits / std::max(to.size(), from.size());
  return per_lane([=](Warp& w) {
    u64 whole = from.size() == 1 ? w[from[0]] : 0;
    for (size_t i = 0; i < from.size(); ++i) whole |= (w[from[i]] & low_bits(width)) << i * width;
    for (size_t i = 0; i < to.size(); ++i) w[to[i]] = whole >> i * width;
  });
}

}  // namespace

const std::array<float, 1 << 16> every_half = [] {
  std::array<float, 1 << 16> values;
  for (int bits = 0; bits < 1 << 15; ++bits) {
    const int exponent = bits >> 10, significand = bits % 1024 + (exponent != 0 ? 1024 : 0);
    values[bits] = exponent < 31    ? std::ldexp(significand, std::max(exponent, 1) - 25)
                   : bits == 0x7c00 ? INFINITY
                                    : NAN;
    values[bits + (1 << 15)] = -values[bits];
  }
  return values;
}();

double to_double(Type type, u64 bits) {
  if (type.kind == 'E') return bits % 128 == 127 ? NAN : 256 * every_half[(bits & 0x80) << 8 | bits % 128 << 7];
  return type.bits == 64 ? std::bit_cast<double>(bits) : type.bits == 32 ? as_f32(bits) : widen(bits, type.kind == 'B');
}

u64 from_double(Type type, double value) {
  if (type.bits == 64) return std::bit_cast<u64>(value);
  if (value != value) return low_bits(type.bits - 1);
  if (type.bits == 32) return bits_of(static_cast<float>(value));
  // Scaled so that the last place is 1, the value rounds in the current mode.
  const int fraction_bits = type.kind == 'B' ? 7 : 10, bias = type.kind == 'B' ? 127 : 15;
  const u64 sign = std::signbit(value) ? 0x8000 : 0, infinity = (2 * bias + 1) << fraction_bits;
  if (std::isinf(value)) return sign | infinity;
  const int exponent = std::max(int(std::bit_cast<u64>(value) >> 52 & 0x7ff) - 1023, 1 - bias);
  const auto scale = std::bit_cast<double>(u64(1023 + fraction_bits - exponent) << 52);
  const u64 magnitude = (u64(exponent + bias - 1) << fraction_bits) + u64(std::abs(std::rint(value * scale)));
  if (magnitude < infinity) return sign | magnitude;
  const bool rounds_inward = std::abs(std::rint(std::copysign(0.75, value))) == 0;
  return sign | (infinity - rounds_inward);
}

Handler decode_arithmetic(Statement& s) {
  if (s.types.empty() || s.operands.size() < 2) return {};
  if (s.name == "mov") return move(s);
  if (s.name == "cvt") return s.take("pack") ? pack(s) : s.types.size() == 2 ? convert(s) : Handler();
  if (s.name == "setp") return compare(s);
  if (s.name == "selp") return INTEGER((c & 1) != 0 ? a : b);
  if (!s.types[0].is_float()) return integer_arithmetic(s);
  const int mode = s.choose({"rn", "rz", "rm", "rp"});
  return with_rounding(mode, float_arithmetic(s));
}

}  // namespace simulator
