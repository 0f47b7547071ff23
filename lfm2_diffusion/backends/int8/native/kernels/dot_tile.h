// The inner loop of the product, where one instruction adds four products to a 32-bit sum.

// Two vectors of outputs at a time, which is the panel or half of it.
template <int kRows>
void multiply_tile(const Tile& tile, int32_t (*out)[kPanel]) {
  constexpr int kRight = 4 * kLanes;  // bytes from the first vector's weights to the second's
  const uint8_t* prefetch = tile.prefetch;
  const size_t step = tile.prefetch_step * 2 * kLanes / kPanel;
  for (int output = 0; output < kPanel; output += 2 * kLanes) {
    Ints left[kRows], right[kRows];
    LFM2_UNROLL for (int row = 0; row < kRows; ++row) left[row] = right[row] = splat_int(tile.rows[row].offset);
    const uint8_t *const first = tile.weights + 4 * output, *weights = first;
    for (int group = 0; group < tile.groups; ++group) {
      const int8_t* x = tile.x + group * tile.group_stride;
      // The next group is too far off for the hardware to guess.
      LFM2_UNROLL for (int row = 0; row < kRows; ++row) __builtin_prefetch(x + tile.group_stride + row * kGroup);
      LFM2_PRAGMA(GCC unroll 4)
      for (int quad = 0; quad < kGroup / 4; ++quad, weights += 4 * kPanel, prefetch += step) {
        const Ints left_weights = load_weights(weights), right_weights = load_weights(weights + kRight);
        __builtin_prefetch(prefetch, 0, 2);
        if constexpr (2 * kRight > kCacheLine) __builtin_prefetch(prefetch + step / 2, 0, 2);
        LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
          const Ints four = load_four(x + row * kGroup + 4 * quad);
          add_products(left[row], left_weights, four);
          add_products(right[row], right_weights, four);
        }
      }
    }
    LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
      store_ints(out[row] + output, left[row]);
      store_ints(out[row] + output + kLanes, right[row]);
    }
  }
}
