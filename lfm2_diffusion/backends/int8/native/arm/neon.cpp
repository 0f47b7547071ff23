// The kernels for Arm with the dot-product instructions.
#include "../kernels/prelude.h"

LFM2_BEGIN_TARGET("dotprod")

namespace lfm2 {
namespace {

constexpr bool kMixedSigns = false;

#include "neon_vectors.h"

[[gnu::always_inline]] inline void add_products(Ints& sums, Ints weights, Ints x) {
  asm(LFM2_ARCH("armv8.2-a+dotprod") "sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(weights), "w"(x));
}

#include "../kernels/dot_tile.h"
// Last, as it is written over all of the above.
#include "../kernels/all.h"

}  // namespace

extern const Kernels kNeon = {"neon", 7, 4, linear, attention, short_conv, sample};

}  // namespace lfm2

LFM2_END_TARGET
