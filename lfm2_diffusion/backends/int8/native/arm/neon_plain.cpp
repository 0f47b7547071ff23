// The kernels for any 64-bit Arm.
#include "../kernels/prelude.h"

namespace lfm2 {
namespace {

constexpr bool kMixedSigns = false;

#include "neon_vectors.h"

// Two products fit 16 bits, as no input is -128.
void add_products(Ints& sums, Ints weights, Ints x) {
  const int8x16_t a = vreinterpretq_s8_s32(weights), b = vreinterpretq_s8_s32(vdupq_laneq_s32(x, 0));
  sums = vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}

#include "../kernels/dot_tile.h"
// Last, as it is written over all of the above.
#include "../kernels/all.h"

}  // namespace

extern const Kernels kNeonPlain = {"neon_plain", 3, 1, linear, attention, short_conv, sample};

}  // namespace lfm2
