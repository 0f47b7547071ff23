// The kernels for AVX-512 with VNNI: this file's vectors and inner loop under the shared code of kernels/.
#include "kernels/prelude.h"

LFM2_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")

namespace lfm2 {
namespace {

using Floats = __m512;
constexpr int kLanes = 16;
constexpr int kTileRows = 12;    // 24 sums in 32 registers
constexpr int kTileVectors = 4;  // columns of attention's tile
constexpr int kBlockBytes = 512 << 10;  // quantised rows that stay in L2 while the weights stream past

Floats splat(float value) { return _mm512_set1_ps(value); }
Floats load(const float* from) { return _mm512_loadu_ps(from); }
Floats load_ints(const int32_t* from) { return _mm512_cvtepi32_ps(_mm512_loadu_si512(from)); }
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

// vpdpbusd wants one side unsigned, so activations are stored 128 too high, and sums start that much too low.
void store_quantized(int8_t* to, Floats v) {
  const __m128i bytes = _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(v));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm_xor_si128(bytes, _mm_set1_epi8(-128)));
}

// With the intrinsic, GCC 12 copies every sum to another register and back.
void add_products(__m512i& sums, __m512i x, __m512i weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(weights));
}

template <int kRows>
void multiply_tile(const Tile& tile, int32_t (*out)[kPanel]) {
  __m512i left[kRows], right[kRows];
  const __m512i offset = _mm512_set1_epi32(-128);
  LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
    left[row] = _mm512_mullo_epi32(_mm512_loadu_si512(tile.weight_sums), offset);
    right[row] = _mm512_mullo_epi32(_mm512_loadu_si512(tile.weight_sums + kLanes), offset);
  }
  const int8_t *weights = tile.weights, *prefetch = tile.prefetch;
  const size_t step = tile.prefetch_step;
  for (int group = 0; group < tile.groups; ++group) {
    const int8_t* x = tile.x + group * tile.group_stride;
    LFM2_PRAGMA(GCC unroll 2)
    for (int input = 0; input < kGroup; input += 4, weights += 4 * kPanel, prefetch += step) {
      const __m512i left_weights = _mm512_loadu_si512(weights), right_weights = _mm512_loadu_si512(weights + 64);
      __builtin_prefetch(prefetch, 0, 2);
      __builtin_prefetch(prefetch + step / 2, 0, 2);
      LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
        const __m512i inputs = _mm512_set1_epi32(four_bytes(x + row * kGroup + input));
        add_products(left[row], inputs, left_weights);
        add_products(right[row], inputs, right_weights);
      }
    }
  }
  LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
    _mm512_storeu_si512(out[row], left[row]);
    _mm512_storeu_si512(out[row] + kLanes, right[row]);
  }
}

#include "kernels/all.h"

}  // namespace

const Kernels kAvx512Vnni = {linear, attention, short_conv, choose};

}  // namespace lfm2

LFM2_END_TARGET
