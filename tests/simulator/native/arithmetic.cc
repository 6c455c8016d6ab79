// What the instructions that touch only one lane's registers compute.
//
// An approximate instruction, such as ex2.approx, gives the correctly rounded value here.

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>

#include "ptx.h"

#define LANE [=]([[maybe_unused]] u64 a, [[maybe_unused]] u64 b, [[maybe_unused]] u64 c, [[maybe_unused]] u64 d) -> u64

u64 extend(u64 bits, Type type) {
  int spare = 64 - type.bits * type.count;
  return type.kind == 's' ? u64(i64(bits << spare) >> spare) : bits << spare >> spare;
}

double to_double(u64 bits, Type type) {
  if (type.bits == 64) return std::bit_cast<double>(bits);
  if (type.bits == 32) return std::bit_cast<float>(u32(bits));
  if (type.kind == 'h') return std::bit_cast<float>(u32(bits << 16));
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  double size = std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return bits & 0x8000 ? -size : size;
}

// It follows the current rounding mode. A NaN of up to 32 bits is canonical, as on the hardware.
u64 from_double(double value, Type type) {
  if (type.bits == 64) return std::bit_cast<u64>(value);
  if (std::isnan(value)) return (u64(1) << (type.bits - 1)) - 1;
  if (type.bits == 32) return std::bit_cast<u32>(float(value));
  int places = type.kind == 'h' ? 7 : 10, least = type.kind == 'h' ? -126 : -14;
  u64 sign = std::signbit(value) ? 0x8000 : 0, infinity = 0x7fff >> places << places;
  if (std::isinf(value) || value == 0) return sign | (value == 0 ? 0 : infinity);
  int exponent = std::max(std::ilogb(value), least);
  u64 steps = std::abs(std::nearbyint(std::ldexp(value, places - exponent)));
  int mode = std::fegetround();
  bool may_overflow = mode == FE_TONEAREST || mode == (sign ? FE_DOWNWARD : FE_UPWARD);
  return sign | std::min((u64(exponent - least) << places) + steps, infinity - !may_overflow);
}

namespace {

using i128 = __int128;

[[noreturn]] void refuse(const Instruction& x) {
  throw Fault{kInvalidPtx, "this instruction is not simulated: " + x.text};
}

template <typename Value>
Value chosen(const Instruction& x, const std::string& key, const std::map<std::string, Value>& table) {
  if (!table.count(key)) refuse(x);
  return table.at(key);
}

i128 integer(u64 bits, Type type) {
  return type.kind == 's' ? i128(i64(extend(bits, type))) : i128(extend(bits, type));
}

u64 saturated(i128 value, Type type) {
  i128 count = i128(1) << type.bits, least = type.kind == 's' ? -count / 2 : 0;
  return std::clamp(value, least, least + count - 1);
}

u64 flushed(u64 bits, Type type, bool flushes) {
  return flushes && type.bits == 32 && !(bits & 0x7f800000) ? bits & 0x80000000 : bits;
}

Function with_rounding(const Instruction& x, Function function) {
  for (auto pair : {std::pair{"rz", FE_TOWARDZERO}, {"rm", FE_DOWNWARD}, {"rp", FE_UPWARD}}) {
    if (!x.has(pair.first) && !x.has(pair.first + std::string("i"))) continue;
    return LANE {
      std::fesetround(pair.second);
      u64 result = function(a, b, c, d);
      std::fesetround(FE_TONEAREST);
      return result;
    };
  }
  return function;
}

double unit_clamped(double value) { return value > 0 ? std::min(value, 1.0) : 0; }

// -0 is less than +0, and a NaN loses unless the instruction says otherwise.
double extreme(double a, double b, bool is_max, bool keeps_nan) {
  if (std::isnan(a) || std::isnan(b)) return keeps_nan ? NAN : std::isnan(a) ? b : a;
  return (a < b || (a == b && std::signbit(a))) == is_max ? b : a;
}

Function on_floats(const Instruction& x, Type pair) {
  using Real = std::function<double(double, double, double)>;
#define REAL(value) [=]([[maybe_unused]] double a, [[maybe_unused]] double b, [[maybe_unused]] double c) -> double { return value; }
  Type type{pair.kind, pair.bits};
  bool keeps_nan = x.has("NaN"), flushes = x.has("ftz"), saturates = x.has("sat");
  Real fused = REAL(type.bits == 32 ? std::fmaf(a, b, c) : std::fma(a, b, c));
  Real real = chosen<Real>(x, x.name, {
      {"add", REAL(a + b)},
      {"sub", REAL(a - b)},
      {"mul", REAL(a * b)},
      {"div", REAL(a / b)},
      {"fma", fused},
      {"mad", fused},
      {"neg", REAL(-a)},
      {"abs", REAL(std::abs(a))},
      {"copysign", REAL(std::copysign(b, a))},
      {"min", REAL(extreme(a, b, false, keeps_nan))},
      {"max", REAL(extreme(a, b, true, keeps_nan))},
      {"rcp", REAL(1 / a)},
      {"sqrt", REAL(std::sqrt(a))},
      {"rsqrt", REAL(1 / std::sqrt(a))},
      {"ex2", REAL(std::exp2(a))},
      {"lg2", REAL(std::log2(a))},
  });
  auto one = [=](u64 a, u64 b, u64 c) {
    auto read = [&](u64 bits) { return to_double(flushed(bits, type, flushes), type); };
    double value = real(read(a), read(b), read(c));
    return flushed(from_double(saturates ? unit_clamped(value) : value, type), type, flushes);
  };
  if (pair.count == 1) return with_rounding(x, LANE { return one(a, b, c); });
  int half = type.bits;
  return with_rounding(x, LANE { return one(a, b, c) | one(a >> half, b >> half, c >> half) << half; });
}

Function comparison(const Instruction& x, Type type) {
  enum { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };
  std::string name = x.modifiers.at(0);
  int accepted = name.size() == 3 && name[2] == 'u' ? kUnordered : 0;
  accepted |= chosen<int>(x, accepted ? name.substr(0, 2) : name, {
      {"eq", kEqual}, {"ne", kLess | kGreater}, {"lt", kLess}, {"le", kLess | kEqual},
      {"gt", kGreater}, {"ge", kGreater | kEqual}, {"lo", kLess}, {"ls", kLess | kEqual},
      {"hi", kGreater}, {"hs", kGreater | kEqual}, {"num", kUnordered - 1}, {"nan", kUnordered},
  });
  auto order = [](auto a, auto b) { return a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered; };
  if (!type.is_float()) return LANE { return !!(accepted & order(integer(a, type), integer(b, type))); };
  bool flushes = x.has("ftz");
  Type one{type.kind, type.bits};
  auto read = [=](u64 bits) { return to_double(flushed(bits, one, flushes), one); };
  return LANE { return !!(accepted & order(read(a), read(b))); };
}

// A comparison may go on to combine its result with a predicate.
Function combined(const Instruction& x, Function compare) {
  if (x.operands.size() == 3) return compare;
  int table = chosen<int>(x, x.modifiers.at(1), {{"and", 0b1000}, {"or", 0b1110}, {"xor", 0b0110}});
  bool is_negated = x.operands[3].is_negated;
  if (x.operands[0].registers.size() > 1) refuse(x);
  return LANE { return table >> (2 * compare(a, b, 0, 0) + ((c & 1) ^ is_negated)) & 1; };
}

Function conversion(const Instruction& x, Type to, Type from) {
  if (x.types.size() != 2 || from.count > 1 || x.has("relu") || x.has("satfinite")) refuse(x);
  bool saturates = x.has("sat"), flushes = x.has("ftz");
  if (!from.is_float() && !to.is_float()) {
    return LANE { return extend(saturates ? saturated(integer(a, from), to) : extend(a, from), to); };
  }
  if (!from.is_float()) {
    return with_rounding(x, LANE {
      long double exact = integer(a, from);
      return from_double(to.bits == 32 ? float(exact) : double(exact), to);
    });
  }
  bool is_whole = x.has("rni") || x.has("rzi") || x.has("rmi") || x.has("rpi");
  auto one = [=](u64 bits) -> u64 {
    double value = to_double(flushed(bits, from, flushes), from);
    if (is_whole) value = std::nearbyint(value);
    if (to.is_float()) return from_double(saturates ? unit_clamped(value) : value, {to.kind, to.bits});
    if (std::isnan(value)) return from.bits == 64 || to.bits == 64 ? u64(1) << (to.bits - 1) : 0;
    return saturated(i128(std::clamp(value, -1e30, 1e30)), to);
  };
  return with_rounding(x, LANE { return to.count == 2 ? one(a) << 16 | one(b) : one(a); });
}

u64 permuted(u64 a, u64 b, u64 selectors) {
  u64 bytes = u32(a) | b << 32, result = 0;
  for (int n = 0; n < 4; n++, selectors >>= 4) {
    u8 byte = bytes >> 8 * (selectors & 7);
    result |= u64(selectors & 8 ? (byte >> 7) * 255 : byte) << 8 * n;
  }
  return result;
}

u64 low_bits(u64 count) { return count >= 64 ? ~u64(0) : (u64(1) << count) - 1; }

Function on_integers(const Instruction& x, Type type) {
  auto of = [=](u64 bits) { return integer(bits, type); };
  u32 bits = type.bits;
  int dropped = x.has("hi") ? bits : 0;
  bool is_left = x.has("l"), wraps = x.has("wrap"), gives_shift = x.has("shiftamt");
  Type result{type.kind, x.has("wide") ? 2 * type.bits : type.bits};
  if (type.count > 1 || x.has("cc") || x.has("sat") || (x.name == "prmt" && !x.modifiers.empty())) refuse(x);
  auto product = [=](u64 a, u64 b) { return u64((unsigned __int128)of(a) * of(b) >> dropped); };
  Function function = chosen<Function>(x, x.name, {
      {"add", LANE { return a + b; }},
      {"sub", LANE { return a - b; }},
      {"mul", LANE { return product(a, b); }},
      {"mad", LANE { return product(a, b) + c; }},
      {"div", LANE { return of(b) ? of(a) / of(b) : -1; }},
      {"rem", LANE { return of(b) ? of(a) % of(b) : -1; }},
      {"neg", LANE { return -a; }},
      {"abs", LANE { return of(a) < 0 ? -a : a; }},
      {"min", LANE { return std::min(of(a), of(b)); }},
      {"max", LANE { return std::max(of(a), of(b)); }},
      {"and", LANE { return a & b; }},
      {"or", LANE { return a | b; }},
      {"xor", LANE { return a ^ b; }},
      {"not", LANE { return ~a; }},
      {"shl", LANE { return u32(b) < bits ? a << u32(b) : 0; }},
      {"shr", LANE { return of(a) >> std::min(u32(b), bits); }},
      {"shf", LANE {
         u64 both = u32(a) | b << 32, count = wraps ? c & 31 : std::min(u32(c), 32u);
         return is_left ? both << count >> 32 : both >> count;
       }},
      {"prmt", LANE { return permuted(a, b, c); }},
      {"popc", LANE { return std::popcount(u64(of(a))); }},
      {"clz", LANE { return bits - std::bit_width(u64(of(a))); }},
      {"bfind", LANE {
         int width = std::bit_width(u64(of(a) < 0 ? ~of(a) : of(a)));
         return gives_shift && width ? bits - width : width - 1;
       }},
      {"bfe", LANE {
         u64 field = of(a) >> std::min<u32>(u8(b), bits);
         return u8(c) ? extend(field, {type.kind, std::min<int>(u8(c), 64)}) : 0;
       }},
      {"bfi", LANE {
         u64 mask = u8(c) < bits ? low_bits(u8(d)) << u8(c) : 0;
         return (b & ~mask) | (a << (c & 63) & mask);
       }},
      {"lop3", LANE {
         u64 total = 0;
         for (int n = 0; n < 8; n++) {
           if (d >> n & 1) total |= (n & 4 ? a : ~a) & (n & 2 ? b : ~b) & (n & 1 ? c : ~c);
         }
         return total;
       }},
  });
  return LANE { return extend(function(a, b, c, d), result); };
}

}  // namespace

Function arithmetic(const Instruction& x) {
  if (x.types.empty()) refuse(x);
  Type type = x.types[0];
  if (x.name == "mov") return LANE { return extend(a, type); };
  if (x.name == "selp") return LANE { return c & 1 ? a : b; };
  if (x.name == "setp") return combined(x, comparison(x, type));
  if (x.name == "cvt") return conversion(x, type, x.types.at(1));
  return type.is_float() ? on_floats(x, type) : on_integers(x, type);
}
