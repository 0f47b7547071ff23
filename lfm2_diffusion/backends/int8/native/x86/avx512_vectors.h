// The vectors that both AVX-512 kernels are written over.

using Floats = __m512;
using Ints = __m512i;
using PairSums = Ints;
constexpr int kLanes = 16;
constexpr int kTileRows = 12;           // 24 sums in 32 registers
constexpr int kTileVectors = 4;         // columns of attention's tile
constexpr int kBlockBytes = 512 << 10;  // quantised rows that stay in L2 while the weights stream past

Floats splat(float value) { return _mm512_set1_ps(value); }
Floats load(const float* from) { return _mm512_loadu_ps(from); }
Floats load_bfloat16(const uint16_t* from) {
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}
void store(float* to, Floats v) { _mm512_storeu_ps(to, v); }
__mmask16 first_lanes(int count) { return (1u << std::clamp(count, 0, kLanes)) - 1; }
Floats load_first(const float* from, int count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
void store_first(float* to, int count, Floats v) { _mm512_mask_storeu_ps(to, first_lanes(count), v); }

Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
Floats round(Floats v) { return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
Floats times_power_of_two(Floats v, Floats exponent) { return _mm512_scalef_ps(v, exponent); }
Floats zero_where_below(Floats v, Floats a, Floats b) {
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a, b, _CMP_NLT_UQ), v);
}
bool any_above(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

// Exchanges each lane with the one `kDistance` away.
template <int kDistance>
Floats swap_lanes(Floats v) {
  if constexpr (kDistance == 1) return _mm512_permute_ps(v, 0b10'11'00'01);
  if constexpr (kDistance == 2) return _mm512_permute_ps(v, 0b01'00'11'10);
  if constexpr (kDistance == 4) return _mm512_shuffle_f32x4(v, v, 0b10'11'00'01);
  return _mm512_shuffle_f32x4(v, v, 0b01'00'11'10);
}

Ints splat_int(int32_t value) { return _mm512_set1_epi32(value); }
Ints load_ints(const void* from) { return _mm512_loadu_si512(from); }
void store_ints(void* to, Ints v) { _mm512_storeu_si512(to, v); }
Ints add_ints(Ints a, Ints b) { return _mm512_add_epi32(a, b); }
Floats to_floats(Ints v) { return _mm512_cvtepi32_ps(v); }
void store_shorts(void* to, Floats v) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(v)));
}
void store_quantized(int8_t* to, Floats v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(v)));
}
