// The kernels for AVX-512 without VNNI.
#include "kernels/prelude.h"

LFM2_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma")

namespace lfm2 {
namespace {

#include "avx512_vectors.h"

constexpr bool kPairsSaturate = true;

void add_products(Ints& sums, Ints weights, Ints x) {
  sums = _mm512_add_epi32(sums, _mm512_madd_epi16(_mm512_maddubs_epi16(weights, x), _mm512_set1_epi16(1)));
  asm("" : "+v"(sums));  // keeps the compiler from regrouping the additions and running out of registers
}

#include "kernels/all.h"

}  // namespace

const Kernels kAvx512 = {linear, attention, short_conv, choose};

}  // namespace lfm2

LFM2_END_TARGET
