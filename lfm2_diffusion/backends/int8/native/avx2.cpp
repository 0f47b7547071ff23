// The kernels for AVX2: this file's vectors and inner loop under the shared code of kernels/.
#include "kernels/prelude.h"

LFM2_BEGIN_TARGET("avx2,fma")

namespace lfm2 {
namespace {

using Floats = __m256;
constexpr int kLanes = 8;
constexpr int kTileRows = 4;     // 8 sums in 16 registers, for half a panel
constexpr int kTileVectors = 2;  // columns of attention's tile
constexpr int kBlockBytes = 256 << 10;  // quantised rows that stay in L2 while the weights stream past

__m256i load_bits(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

Floats splat(float value) { return _mm256_set1_ps(value); }
Floats load(const float* from) { return _mm256_loadu_ps(from); }
Floats load_ints(const int32_t* from) { return _mm256_cvtepi32_ps(load_bits(from)); }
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

void store_quantized(int8_t* to, Floats v) {
  const __m256i ints = _mm256_cvtps_epi32(v);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(shorts, shorts));
}

// vpmaddubsw adds two unsigned-by-signed products in 16 bits, which 255 * 127 * 2 would overflow. With the weight's
// sign moved onto the input, the most is 127 * 127 * 2, which fits.
void add_products(__m256i& sums, __m256i x, __m256i weights, __m256i magnitudes) {
  const __m256i pairs = _mm256_maddubs_epi16(magnitudes, _mm256_sign_epi8(x, weights));
  sums = _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  asm("" : "+x"(sums));  // keeps the compiler from regrouping the additions and running out of registers
}

template <int kRows>
void multiply_tile(const Tile& tile, int32_t (*out)[kPanel]) {
  const int8_t* prefetch = tile.prefetch;
  const size_t step = tile.prefetch_step / 2;
  for (int half = 0; half < kPanel; half += 2 * kLanes) {
    __m256i left[kRows], right[kRows];
    LFM2_UNROLL for (int row = 0; row < kRows; ++row) left[row] = right[row] = _mm256_setzero_si256();
    const int8_t* weights = tile.weights + 4 * half;
    for (int group = 0; group < tile.groups; ++group) {
      const int8_t* x = tile.x + group * tile.group_stride;
      LFM2_PRAGMA(GCC unroll 2)
      for (int input = 0; input < kGroup; input += 4, weights += 4 * kPanel, prefetch += step) {
        const __m256i left_weights = load_bits(weights), right_weights = load_bits(weights + 32);
        const __m256i left_sizes = _mm256_abs_epi8(left_weights), right_sizes = _mm256_abs_epi8(right_weights);
        __builtin_prefetch(prefetch, 0, 2);
        LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
          const __m256i inputs = _mm256_set1_epi32(four_bytes(x + row * kGroup + input));
          add_products(left[row], inputs, left_weights, left_sizes);
          add_products(right[row], inputs, right_weights, right_sizes);
        }
      }
    }
    LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out[row] + half), left[row]);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out[row] + half + kLanes), right[row]);
    }
  }
}

#include "kernels/all.h"

}  // namespace

const Kernels kAvx2 = {linear, attention, short_conv, choose};

}  // namespace lfm2

LFM2_END_TARGET
