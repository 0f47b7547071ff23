// The vectors that both 256-bit kernels are written over.

using Floats = __m256;
using Ints = __m256i;
using PairSums = Ints;
constexpr int kLanes = 8;
constexpr int kTileRows = 5;            // 10 sums in 16 registers, for half a panel
constexpr int kTileVectors = 2;         // columns of attention's tile
constexpr int kBlockBytes = 256 << 10;  // quantised rows that stay in L2 while the weights stream past

Floats splat(float value) { return _mm256_set1_ps(value); }
Floats load(const float* from) { return _mm256_loadu_ps(from); }
Floats load_bfloat16(const uint16_t* from) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}
void store(float* to, Floats v) { _mm256_storeu_ps(to, v); }
__m256i first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
Floats load_first(const float* from, int count) {
  return count >= kLanes ? load(from) : _mm256_maskload_ps(from, first_lanes(count));
}
void store_first(float* to, int count, Floats v) {
  count >= kLanes ? store(to, v) : _mm256_maskstore_ps(to, first_lanes(count), v);
}

Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
Floats round(Floats v) { return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
Floats times_power_of_two(Floats v, Floats exponent) {
  const __m256i biased = _mm256_add_epi32(_mm256_cvtps_epi32(exponent), _mm256_set1_epi32(127));
  return v * _mm256_castsi256_ps(_mm256_slli_epi32(biased, 23));
}
Floats zero_where_below(Floats v, Floats a, Floats b) { return _mm256_andnot_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ), v); }
bool any_above(Floats a, Floats b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)); }

// Exchanges each lane with the one `kDistance` away.
template <int kDistance>
Floats swap_lanes(Floats v) {
  if constexpr (kDistance == 1) return _mm256_permute_ps(v, 0b10'11'00'01);
  if constexpr (kDistance == 2) return _mm256_permute_ps(v, 0b01'00'11'10);
  return _mm256_permute2f128_ps(v, v, 1);
}

Ints splat_int(int32_t value) { return _mm256_set1_epi32(value); }
Ints load_ints(const void* from) { return _mm256_loadu_si256(static_cast<const Ints*>(from)); }
void store_ints(void* to, Ints v) { _mm256_storeu_si256(static_cast<Ints*>(to), v); }
Ints add_ints(Ints a, Ints b) { return _mm256_add_epi32(a, b); }
Floats to_floats(Ints v) { return _mm256_cvtepi32_ps(v); }
void store_shorts(void* to, Floats v) {
  const __m256i ints = _mm256_cvtps_epi32(v);
  _mm_storeu_si128(static_cast<__m128i*>(to),
                   _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1)));
}
void store_quantized(int8_t* to, Floats v) {
  const __m256i ints = _mm256_cvtps_epi32(v);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(shorts, shorts));
}
