// The kernels for AVX-512 with VNNI.
#include "../kernels/prelude.h"

LFM2_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,prfchw")

namespace lfm2 {
namespace {

#include "avx512_vectors.h"

// With the intrinsic, GCC 12 copies every sum to another register and back.
void add_products(Ints& sums, Ints weights, Ints x) { asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x)); }

PairSums add_pair_products(PairSums sums, Ints a, Ints b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

#include "bytes.h"
#include "vnni.h"
// Last, as it is written over all of the above.
#include "../kernels/all.h"

}  // namespace

extern const Kernels kAvx512Vnni = {"avx512_vnni", 17, 3, linear, attention, short_conv, sample};

}  // namespace lfm2

LFM2_END_TARGET
