// IEEE float64 in integers, for OpenCL devices that lack it. Narrower kernels need it for options and for long sums.
// Results are rounded to nearest even, but fma rounds twice, and numbers below 2^-1022 count as 0.
#define OUTLINE __attribute__((noinline))
#define F64_SIGN 0x8000000000000000UL
#define F64_INF 0x7ff0000000000000UL
#define F64_NAN 0x7ff8000000000000UL
#define F64_UNIT 0x0010000000000000UL

ulong float64_fabs(ulong a) { return a & ~F64_SIGN; }
bool f64_is_nan(ulong a) { return float64_fabs(a) > F64_INF; }
bool f64_is_inf(ulong a) { return float64_fabs(a) == F64_INF; }
bool f64_is_zero(ulong a) { return float64_fabs(a) < F64_UNIT; }

// A normal number is f64_digits(a) * 2^f64_scale(a).
ulong f64_digits(ulong a) { return (a & (F64_UNIT - 1)) | F64_UNIT; }
int f64_scale(ulong a) { return (int)(float64_fabs(a) >> 52) - 1075; }

// digits / 2^shift, rounded to nearest even, for a shift from 1 to 63.
ulong f64_round(ulong digits, int shift) {
  ulong kept = digits >> shift, rest = digits << (64 - shift);
  return kept + (rest > F64_SIGN || (rest == F64_SIGN && (kept & 1)));
}

// The number nearest to digits * 2^scale.
ulong f64_make(ulong sign, ulong digits, int scale) {
  if (!digits) return sign;
  int spare = (int)clz(digits), exponent = scale - spare + 1086;
  if (exponent < 1) return sign;
  if (exponent > 2046) return sign | F64_INF;
  return sign | (((ulong)(exponent - 1) << 52) + f64_round(digits << spare, 11));
}

OUTLINE ulong float64_add(ulong a, ulong b) {
  ulong large = float64_fabs(a) < float64_fabs(b) ? b : a, little = a ^ b ^ large;
  bool opposed = (a ^ b) >> 63;
  if (f64_is_nan(large) || (f64_is_inf(little) && opposed)) return F64_NAN;
  if (f64_is_zero(large)) return a & b & F64_SIGN;
  if (f64_is_inf(large) || f64_is_zero(little)) return large;
  int gap = min(f64_scale(large) - f64_scale(little), 63);
  ulong high = f64_digits(large) << 10, whole = f64_digits(little) << 10, low = whole >> gap;
  low |= low << gap != whole;
  ulong sum = opposed ? high - low : high + low;
  return sum ? f64_make(large & F64_SIGN, sum, f64_scale(large) - 10) : 0;
}

OUTLINE ulong float64_mul(ulong a, ulong b) {
  ulong sign = (a ^ b) & F64_SIGN;
  bool zero = f64_is_zero(a) || f64_is_zero(b), infinite = f64_is_inf(a) || f64_is_inf(b);
  if (f64_is_nan(a) || f64_is_nan(b) || (zero && infinite)) return F64_NAN;
  if (zero || infinite) return zero ? sign : sign | F64_INF;
  ulong x = f64_digits(a) << 11, y = f64_digits(b) << 11;
  return f64_make(sign, mul_hi(x, y) | (x * y != 0), f64_scale(a) + f64_scale(b) + 42);
}

OUTLINE ulong float64_div(ulong a, ulong b) {
  ulong sign = (a ^ b) & F64_SIGN;
  bool zero = f64_is_zero(a) || f64_is_inf(b), infinite = f64_is_inf(a) || f64_is_zero(b);
  if (f64_is_nan(a) || f64_is_nan(b) || (zero && infinite)) return F64_NAN;
  if (zero || infinite) return zero ? sign : sign | F64_INF;
  ulong rest = f64_digits(a), divisor = f64_digits(b), quotient = 0;
  for (int step = 0; step < 6; step++) {
    quotient = quotient << 10 | (rest << 10) / divisor;
    rest = (rest << 10) % divisor;
  }
  return f64_make(sign, quotient | (rest != 0), f64_scale(a) - f64_scale(b) - 60);
}

OUTLINE ulong float64_sqrt(ulong a) {
  if (f64_is_zero(a)) return a & F64_SIGN;
  if (a >= F64_INF) return a == F64_INF ? a : F64_NAN;
  int odd = f64_scale(a) & 1;
  ulong pending = f64_digits(a) << (10 + odd), root = 0, rest = 0;
  for (int step = 0; step < 57; step++, pending <<= 2) {
    rest = rest << 2 | pending >> 62;
    ulong trial = root << 2 | 1;
    root = root << 1 | (rest >= trial);
    if (rest >= trial) rest -= trial;
  }
  return f64_make(0, root | (rest != 0), (f64_scale(a) - odd) / 2 - 30);
}

ulong float64_sub(ulong a, ulong b) { return float64_add(a, b ^ F64_SIGN); }
ulong float64_fma(ulong a, ulong b, ulong c) { return float64_add(float64_mul(a, b), c); }

// Integers in the order of the numbers.
long f64_rank(ulong a) { return f64_is_zero(a) ? 0 : a >> 63 ? -(long)float64_fabs(a) : (long)a; }
bool f64_ordered(ulong a, ulong b) { return !f64_is_nan(a) && !f64_is_nan(b); }
bool float64_eq(ulong a, ulong b) { return f64_ordered(a, b) && f64_rank(a) == f64_rank(b); }
bool float64_lt(ulong a, ulong b) { return f64_ordered(a, b) && f64_rank(a) < f64_rank(b); }
bool float64_le(ulong a, ulong b) { return f64_ordered(a, b) && f64_rank(a) <= f64_rank(b); }
bool float64_gt(ulong a, ulong b) { return float64_lt(b, a); }
bool float64_ge(ulong a, ulong b) { return float64_le(b, a); }

ulong uint64_to_float64(ulong value) { return f64_make(0, value, 0); }
ulong int64_to_float64(long value) { return f64_make(value < 0 ? F64_SIGN : 0, abs(value), 0); }

OUTLINE ulong float32_to_float64(float value) {
  uint bits = as_uint(value), fraction = bits & 0x7fffff;
  int exponent = bits >> 23 & 0xff;
  ulong sign = (ulong)(bits >> 31) << 63;
  if (exponent == 0xff) return fraction ? F64_NAN : sign | F64_INF;
  return f64_make(sign, exponent ? fraction | 0x800000 : fraction, max(exponent, 1) - 150);
}

OUTLINE float float64_to_float32(ulong a) {
  uint sign = (uint)(a >> 63) << 31;
  int exponent = f64_scale(a) + 179, lost = max(1 - exponent, 0);
  if (f64_is_nan(a)) return as_float(0x7fc00000);
  if (exponent > 254) return as_float(sign | 0x7f800000);
  return as_float(sign | (((uint)(exponent + lost - 1) << 23) + (uint)f64_round(f64_digits(a), min(29 + lost, 63))));
}
