// The product with VNNI.

// Weights are stored 128 too high: the row's offset takes that out of its sums.
void prepare_row(const Matrix& matrix, int8_t* bytes, size_t group_stride, QuantizedRow& row) {
  __m256i total = _mm256_setzero_si256();
  for (int group = 0; group < matrix.depth; group += kGroup, bytes += group_stride) {
    LFM2_UNROLL for (int half = 0; half < kGroup; half += 32) {
      const __m256i inputs = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes + half));
      const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), inputs);
      total = _mm256_add_epi32(total, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    }
  }
  int32_t lanes[8];
  std::memcpy(lanes, &total, sizeof lanes);
  row.offset = -128 * std::accumulate(lanes, lanes + 8, 0);
}

#include "../kernels/dot_tile.h"
