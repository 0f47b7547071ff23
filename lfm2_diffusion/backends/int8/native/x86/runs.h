// The product without VNNI. vpmaddubsw gives 16-bit sums of two products, and a run adds four of those before it widens
// them: ten instructions in place of twelve, and five multiplies in place of eight.
//
// A 16-bit lane thus has eight products: of the first two inputs of every four, or of the last two. Weights are stored
// 128 too high, so the lane starts at -128 times its inputs' sum and may wrap. Only the true sum must fit, and the
// norms of its weights and inputs bound that. vpmaddubsw itself holds 255 * (a + b) only while |a + b| <= 128. The few
// inputs that break either bound are listed in `spills` and multiplied alone, so the sums are exact.
//
// A pass of few rows waits for memory, where more spills only cost time. Its rows have no `starts`, and widen at once.

void add_products(Ints& sums, Ints weights, Ints x) {
  sums = add_pair_products(sums, pairs_of(weights, x), splat_int(0x10001));
}

namespace without_runs {
#include "../kernels/dot_tile.h"
}

void limit_runs(const Matrix& matrix, std::vector<int>& limits) {
  const int runs = matrix.depth / kRun;
  const uint8_t* weights = matrix.weights;
  std::vector<int> peaks(size_t(runs) * 8, 1);
  for (int panel = 0; panel < matrix.panels; ++panel) {
    for (int run = 0; run < runs; ++run, weights += kRun * kPanel) {
      __m256i* peak = reinterpret_cast<__m256i*>(&peaks[8 * run]);
      LFM2_UNROLL for (int at = 0; at < 4 * kPanel; at += 16) {
        __m256i norms = _mm256_setzero_si256();
        LFM2_UNROLL for (int quad = 0; quad < kRun / 4; ++quad) {
          const __m128i stored = _mm_loadu_si128(reinterpret_cast<const __m128i*>(weights + 4 * kPanel * quad + at));
          const __m256i values = _mm256_sub_epi16(_mm256_cvtepu8_epi16(stored), _mm256_set1_epi16(128));
          norms = _mm256_add_epi32(norms, _mm256_madd_epi16(values, values));
        }
        _mm256_storeu_si256(peak, _mm256_max_epi32(_mm256_loadu_si256(peak), norms));
      }
    }
  }
  for (size_t at = 0; at < peaks.size(); ++at) {
    int& limit = limits[at / 8 * 2 + at % 2];
    limit = std::min(limit, 32767 * 32767 / peaks[at]);
  }
}

void spill(int8_t* run, int first, int input, QuantizedRow& row) {
  row.spills[row.spill_count] = {(first + input / 4 * 4) * kPanel, {}};
  row.offset -= 128 * run[input];
  row.spills[row.spill_count++].four[input % 4] = std::exchange(run[input], 0);
}

// From four times two values, one for each lane, to the two lanes' sums.
__m128i by_lane(__m256i values) {
  const __m128i halves = _mm_add_epi32(_mm256_castsi256_si128(values), _mm256_extracti128_si256(values, 1));
  return _mm_add_epi32(halves, _mm_unpackhi_epi64(halves, halves));
}

void prepare_row(const Matrix& matrix, int8_t* bytes, size_t group_stride, QuantizedRow& row) {
  for (int first = 0; first < matrix.depth; first += kRun) {
    int8_t* run = bytes + first / kGroup * group_stride + first % kGroup;
    for (;;) {
      const __m256i inputs = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(run)));
      const __m256i pairs = _mm256_madd_epi16(inputs, _mm256_set1_epi16(1));
      const __m128i norms = by_lane(_mm256_madd_epi16(inputs, inputs));
      const int saturated = _mm256_movemask_epi8(_mm256_cmpgt_epi32(_mm256_abs_epi32(pairs), _mm256_set1_epi32(128)));
      const __m128i limits = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(&matrix.run_limits[first / kRun * 2]));
      const int beyond = row.starts ? _mm_movemask_epi8(_mm_cmpgt_epi32(norms, limits)) & 0xFF : 0;
      if (!(saturated | beyond)) {
        const __m128i sums = by_lane(pairs);
        if (row.starts) {
          row.starts[first / kRun] = _mm_cvtsi128_si32(_mm_mullo_epi16(_mm_packs_epi32(sums, sums), _mm_set1_epi16(-128)));
        } else {
          row.offset -= 128 * (_mm_cvtsi128_si32(sums) + _mm_extract_epi32(sums, 1));
        }
        break;
      }
      int largest = __builtin_ctz(saturated ? saturated : beyond) / 2;
      for (int input = largest, lane = largest & 2; input < (saturated ? (largest | 1) + 1 : kRun); ++input) {
        if ((input & 2) == lane && std::abs(run[input]) > std::abs(run[largest])) largest = input;
      }
      spill(run, first, largest, row);
    }
  }
}

[[gnu::always_inline]] inline void add_spills(const uint8_t* weights, const QuantizedRow& row, int32_t* out) {
  constexpr int kVectors = kPanel / kLanes;
  Ints sums[kVectors];
  LFM2_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = load_ints(out + v * kLanes);
  for (const Spill* spill = row.spills; spill < row.spills + row.spill_count; ++spill) {
    const Ints four = load_four(spill->four);
    LFM2_UNROLL for (int v = 0; v < kVectors; ++v) {
      add_products(sums[v], load_weights(weights + spill->place + 4 * kLanes * v), four);
    }
  }
  LFM2_UNROLL for (int v = 0; v < kVectors; ++v) store_ints(out + v * kLanes, sums[v]);
}

[[gnu::always_inline]] inline void widen(int32_t* sums, Ints left, Ints right) {
  store_ints(sums, add_ints(load_ints(sums), widened(left)));
  store_ints(sums + kLanes, add_ints(load_ints(sums + kLanes), widened(right)));
  asm("" ::: "memory");  // or GCC keeps the sums in registers, and runs out of those
}

// Two vectors of outputs at a time, which is the panel or half of it. The 32-bit sums stay in memory.
template <int kRows>
void multiply_runs(const Tile& tile, int32_t (*out)[kPanel]) {
  constexpr int kRight = 4 * kLanes;  // bytes from the first vector's weights to the second's
  const uint8_t* prefetch = tile.prefetch;
  const size_t step = tile.prefetch_step * 2 * kLanes / kPanel;
  const size_t runs = tile.groups * kGroup / kRun;
  LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
    LFM2_UNROLL for (int at = 0; at < kPanel; at += kLanes) store_ints(out[row] + at, splat_int(tile.rows[row].offset));
    LFM2_UNROLL for (int at = 0; at < 24; at += kCacheLine / sizeof(Spill)) __builtin_prefetch(tile.rows[row].spills + at);
  }
  for (int output = 0; output < kPanel; output += 2 * kLanes) {
    const uint8_t* weights = tile.weights + 4 * output;
    const int32_t* starts = tile.rows[0].starts;
    for (int group = 0; group < tile.groups; ++group) {
      const int8_t* x = tile.x + group * tile.group_stride;
      // The next group is too far off for the hardware to guess.
      LFM2_UNROLL for (int row = 0; row < kRows; ++row) __builtin_prefetch(x + tile.group_stride + row * kGroup);
      LFM2_PRAGMA(GCC unroll 1)
      for (int run = 0; run < kGroup / kRun; ++run, ++starts) {
        Ints left[kRows], right[kRows];
        LFM2_UNROLL for (int row = 0; row < kRows; ++row) left[row] = right[row] = splat_int(starts[row * runs]);
        LFM2_UNROLL for (int quad = 0; quad < kRun / 4; ++quad, x += 4, weights += 4 * kPanel, prefetch += step) {
          const Ints left_weights = load_weights(weights), right_weights = load_weights(weights + kRight);
          __builtin_prefetch(prefetch, 0, 2);
          if constexpr (2 * kRight > kCacheLine) __builtin_prefetch(prefetch + step / 2, 0, 2);
          LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
            const Ints four = load_four(x + row * kGroup);
            add_shorts(left[row], pairs_of(left_weights, four));
            add_shorts(right[row], pairs_of(right_weights, four));
          }
        }
        LFM2_UNROLL for (int row = 0; row < kRows; ++row) widen(out[row] + output, left[row], right[row]);
      }
    }
  }
}

template <int kRows>
void multiply_tile(const Tile& tile, int32_t (*out)[kPanel]) {
  (tile.rows[0].starts ? multiply_runs<kRows> : without_runs::multiply_tile<kRows>)(tile, out);
  for (int row = 0; row < kRows; ++row) add_spills(tile.weights, tile.rows[row], out[row]);
}
