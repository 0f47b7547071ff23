// The kernels for Arm with i8mm, whose dot product takes the weights as they are stored.
#include "../kernels/prelude.h"

LFM2_BEGIN_TARGET("i8mm")

namespace lfm2 {
namespace {

constexpr bool kMixedSigns = true;

#include "neon_vectors.h"

[[gnu::always_inline]] inline void add_products(Ints& sums, Ints weights, Ints x) {
  asm(LFM2_ARCH("armv8.2-a+i8mm") "usdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(weights), "w"(x));
}

#include "../kernels/dot_tile.h"
// Last, as it is written over all of the above.
#include "../kernels/all.h"

}  // namespace

extern const Kernels kNeonI8mm = {"neon_i8mm", 8, 4, linear, attention, short_conv, sample};

}  // namespace lfm2

LFM2_END_TARGET
