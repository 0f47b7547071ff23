// How the x86 kernels read their operands. The weights are the unsigned side, as they are stored.

Ints load_weights(const uint8_t* from) { return load_ints(from); }

Ints total_of(PairSums sums) { return sums; }

Ints load_four(const int8_t* bytes) {
  int32_t word;
  std::memcpy(&word, bytes, sizeof word);
  return splat_int(word);
}

// Weights are stored 128 too high: returns what takes that out of a row's sums.
//
// Without VNNI, vpmaddubsw adds each two products in 16 bits. That holds 255 * (a + b) only while |a + b| <= 128. From
// the few pairs beyond that, b is taken out and listed in `spills`, to be multiplied alone. So the sums are exact at
// the full 8 bits, and cost no fourth instruction, as moving signs with vpsignb would.
QuantizedRow offset_and_spill(int8_t* bytes, int groups, size_t group_stride, float scale, Spill* spills) {
  __m256i total = _mm256_setzero_si256();
  Spill* spill = spills;
  for (int group = 0; group < groups; ++group, bytes += group_stride) {
    LFM2_UNROLL for (int half = 0; half < kGroup; half += 32) {
      const __m256i inputs = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes + half));
      const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), inputs);
      total = _mm256_add_epi32(total, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
      if constexpr (kPairsSaturate) {
        const __m256i beyond = _mm256_cmpgt_epi16(_mm256_abs_epi16(pairs), _mm256_set1_epi16(128));
        for (uint32_t seconds = _mm256_movemask_epi8(beyond) & 0xAAAAAAAA; seconds; seconds &= seconds - 1) {
          const int input = half + __builtin_ctz(seconds);
          *spill = {(group * kGroup + input / 4 * 4) * kPanel, {}};
          spill++->four[input % 4] = std::exchange(bytes[input], 0);
        }
      }
    }
  }
  int32_t lanes[8];
  std::memcpy(lanes, &total, sizeof lanes);
  return {scale, -128 * std::accumulate(lanes, lanes + 8, 0), spills, spill};
}
