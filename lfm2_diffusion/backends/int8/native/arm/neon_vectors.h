// The vectors that the Arm kernels are written over.

using Floats = float32x4_t;
using Ints = int32x4_t;
constexpr int kLanes = 4;
constexpr int kTileRows = 10;           // 20 sums in 32 registers, for a quarter of a panel
constexpr int kTileVectors = 2;         // columns of attention's tile
constexpr int kBlockBytes = 256 << 10;  // quantised rows that stay in L2 while the weights stream past

Floats splat(float value) { return vdupq_n_f32(value); }
Floats load(const float* from) { return vld1q_f32(from); }
Floats load_bfloat16(const uint16_t* from) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(from), 16)); }
void store(float* to, Floats v) { vst1q_f32(to, v); }
Floats load_first(const float* from, int count) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes] = {};
  std::copy_n(from, std::max(count, 0), lanes);
  return load(lanes);
}
void store_first(float* to, int count, Floats v) {
  if (count >= kLanes) return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  std::copy_n(lanes, std::max(count, 0), to);
}

Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
Floats min(Floats a, Floats b) { return vminq_f32(a, b); }
Floats round(Floats v) { return vrndnq_f32(v); }
Floats times_power_of_two(Floats v, Floats exponent) {
  return v * vreinterpretq_f32_s32(vshlq_n_s32(vcvtnq_s32_f32(exponent) + vdupq_n_s32(127), 23));
}
Floats zero_where_below(Floats v, Floats a, Floats b) {
  return vreinterpretq_f32_u32(vbicq_u32(vreinterpretq_u32_f32(v), vcltq_f32(a, b)));
}
bool any_above(Floats a, Floats b) { return vmaxvq_u32(vcgtq_f32(a, b)); }

// Exchanges each lane with the one `kDistance` away.
template <int kDistance>
Floats swap_lanes(Floats v) {
  return kDistance == 1 ? vrev64q_f32(v) : vextq_f32(v, v, 2);
}

Ints splat_int(int32_t value) { return vdupq_n_s32(value); }
Ints load_ints(const void* from) { return vreinterpretq_s32_u8(vld1q_u8(static_cast<const uint8_t*>(from))); }
void store_ints(void* to, Ints v) { vst1q_u8(static_cast<uint8_t*>(to), vreinterpretq_u8_s32(v)); }
Ints add_ints(Ints a, Ints b) { return vaddq_s32(a, b); }
Floats to_floats(Ints v) { return vcvtq_f32_s32(v); }
void store_shorts(void* to, Floats v) {
  const int16x4_t shorts = vqmovn_s32(vcvtnq_s32_f32(v));
  std::memcpy(to, &shorts, sizeof shorts);
}
void store_quantized(int8_t* to, Floats v) {
  const int16x4_t shorts = vqmovn_s32(vcvtnq_s32_f32(v));
  const int8x8_t bytes = vqmovn_s16(vcombine_s16(shorts, shorts));
  std::memcpy(to, &bytes, kLanes);
}

// No instruction adds a pair of 16-bit products, so each has a sum of its own until the end.
struct PairSums {
  Ints low, high;
};
PairSums add_pair_products(PairSums sums, Ints a, Ints b) {
  const int16x8_t left = vreinterpretq_s16_s32(a), right = vreinterpretq_s16_s32(b);
  return {vmlal_s16(sums.low, vget_low_s16(left), vget_low_s16(right)), vmlal_high_s16(sums.high, left, right)};
}
Ints total_of(PairSums sums) { return vpaddq_s32(sums.low, sums.high); }

// Into the first lane alone, which takes no vector unit, as copying to all four would.
Ints load_four(const int8_t* bytes) {
  Ints four;
  asm("ldr %s0, %1" : "=w"(four) : "m"(*reinterpret_cast<const int8_t(*)[4]>(bytes)));
  return four;
}

// Weights are stored 128 too high. Without a multiply of mixed signs, flipping their top bit takes that off.
Ints load_weights(const uint8_t* from) {
  return kMixedSigns ? load_ints(from) : load_ints(from) ^ vreinterpretq_s32_u8(vdupq_n_u8(0x80));
}

void prepare_row(const Matrix& matrix, int8_t* bytes, size_t group_stride, QuantizedRow& row) {
  Ints total = splat_int(0);
  for (int group = 0; kMixedSigns && group < matrix.depth / kGroup; ++group, bytes += group_stride) {
    LFM2_UNROLL for (int at = 0; at < kGroup; at += 16) total = vpadalq_s16(total, vpaddlq_s8(vld1q_s8(bytes + at)));
  }
  row.offset = -128 * vaddvq_s32(total);
}
