// The kernels for AVX-512 without VNNI.
#include "../kernels/prelude.h"

LFM2_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,prfchw")

namespace lfm2 {
namespace {

#include "avx512_vectors.h"

Ints pairs_of(Ints weights, Ints x) { return _mm512_maddubs_epi16(weights, x); }

// With the intrinsic, GCC 12 regroups the additions and copies the sums between registers.
void add_shorts(Ints& sums, Ints more) { asm("vpaddw %1, %0, %0" : "+v"(sums) : "v"(more)); }

Ints widened(Ints pairs) { return _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)); }

PairSums add_pair_products(PairSums sums, Ints a, Ints b) {
  asm("vpaddd %1, %0, %0" : "+v"(sums) : "v"(_mm512_madd_epi16(a, b)));
  return sums;
}

#include "bytes.h"
#include "runs.h"
// Last, as it is written over all of the above.
#include "../kernels/all.h"

}  // namespace

extern const Kernels kAvx512 = {"avx512", 7, 2, linear, attention, short_conv, sample, limit_runs};

}  // namespace lfm2

LFM2_END_TARGET
