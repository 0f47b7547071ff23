// The kernels for AVX2 without VNNI.
#include "../kernels/prelude.h"

LFM2_BEGIN_TARGET("avx2,fma")

namespace lfm2 {
namespace {

#include "avx2_vectors.h"

constexpr bool kPairsSaturate = true;

// With intrinsics, GCC 12 regroups the additions and copies the sums between registers.
void add_products(Ints& sums, Ints weights, Ints x) {
  const Ints fours = _mm256_madd_epi16(_mm256_maddubs_epi16(weights, x), _mm256_set1_epi16(1));
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(fours));
}

PairSums add_pair_products(PairSums sums, Ints a, Ints b) {
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16(a, b)));
  return sums;
}

#include "bytes.h"
// Last, as it is written over all of the above.
#include "../kernels/all.h"

}  // namespace

extern const Kernels kAvx2 = {"avx2", 7, 2, linear, attention, short_conv, sample};

}  // namespace lfm2

LFM2_END_TARGET
