// Sums, maxima and exponentials.

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Asks early for floats that this core does not hold, to read them or to write them.
template <bool kToWrite = false>
[[gnu::always_inline]] inline void prefetch_floats(const float* values, int count) {
  for (int at = 0; at < count; at += kCacheLine / sizeof *values) __builtin_prefetch(values + at, kToWrite);
}

template <int kDistance = kLanes / 2>
float sum_of(Floats v) {
  if constexpr (kDistance == 0)
    return v[0];
  else
    return sum_of<kDistance / 2>(v + swap_lanes<kDistance>(v));
}

template <int kDistance = kLanes / 2>
float max_of(Floats v) {
  if constexpr (kDistance == 0)
    return v[0];
  else
    return max_of<kDistance / 2>(max(v, swap_lanes<kDistance>(v)));
}

// `values` must hold whole vectors.
float max_of(const float* values, int count) {
  Floats even = splat(-kInfinity), odd = even;  // two, as each maximum waits for the one before
  int at = 0;
  for (; at + kLanes < count; at += 2 * kLanes) {
    even = max(even, load(values + at));
    odd = max(odd, load(values + at + kLanes));
  }
  return max_of(max(at < count ? max(even, load(values + at)) : even, odd));
}

// Writes a vector behind `values` that neither a maximum nor a softmax will notice. There must be room for it.
void pad_with_minus_infinity(float* values, int count) { store(values + count, splat(-kInfinity)); }

// e^x = 2^n e^r, with a Taylor series for |r| <= ln(2) / 2. Exactly 0 below -87.
Floats exp(Floats x) {
  const Floats low = splat(-87.0f), clamped = min(splat(87.0f), max(low, x));
  const Floats n = round(clamped * splat(1.44269504f));
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));  // ln(2) in two parts
  Floats series = splat(1.0f / 720);
  LFM2_UNROLL for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1.0f, 1.0f}) {
    series = fma(series, r, splat(term));
  }
  return zero_where_below(times_power_of_two(series, n), x, low);
}

// x times the normal distribution function, to 2e-7 of x (Abramowitz and Stegun, 7.1.26).
Floats gelu(Floats x) {
  const Floats size = max(x, -x), t = splat(1) / fma(size, splat(0.23164190f), splat(1));
  Floats series = splat(1.061405429f);
  LFM2_UNROLL for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = fma(series, t, splat(term));
  }
  return max(x, splat(0)) - splat(0.5f) * size * series * t * exp(splat(-0.5f) * x * x);
}

float mean_of(const float* values, int count) {
  Floats sum = splat(0);
  for (int at = 0; at < count; at += kLanes) sum += load_first(values + at, count - at);
  return sum_of(sum) / count;
}

// What an RMS norm multiplies by, after `mean` has been taken off.
float inverse_rms(const float* values, int count, float eps, float mean = 0) {
  Floats squares = splat(0);
  for (int at = 0; at < count; at += kLanes) {
    const Floats v = load_first(values + at, count - at);
    squares = fma(v, v, squares);
  }
  return 1 / std::sqrt(std::max(sum_of(squares) / count - mean * mean, 0.0f) + eps);
}

// Where part `index` begins when `count` things are split as evenly as can be.
constexpr int part_start(int count, int parts, int index) { return static_cast<int>(int64_t{count} * index / parts); }
