// The kernels for VNNI on 256 bits, as in laptops without AVX-512.
#include "../kernels/prelude.h"

// The instruction has a second encoding, with which a CPU that has only AVX-512's VNNI can test this file.
#ifndef LFM2_VNNI_ENCODING
#define LFM2_VNNI_ENCODING "vex"
#endif

LFM2_BEGIN_TARGET("avx2,fma,prfchw")

namespace lfm2 {
namespace {

#include "avx2_vectors.h"

void add_products(Ints& sums, Ints weights, Ints x) {
  asm("%{" LFM2_VNNI_ENCODING "%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(x));
}

PairSums add_pair_products(PairSums sums, Ints a, Ints b) {
  asm("%{" LFM2_VNNI_ENCODING "%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
}

#include "bytes.h"
#include "vnni.h"
// Last, as it is written over all of the above.
#include "../kernels/all.h"

}  // namespace

extern const Kernels kAvxVnni = {"avx_vnni", 11, 3, linear, attention, short_conv, sample};

}  // namespace lfm2

LFM2_END_TARGET
