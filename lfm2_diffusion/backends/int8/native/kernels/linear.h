// The int8 product: quantise each row, multiply, then scale, gate or add.

// One call of the inner loop: a few rows against one panel.
struct Tile {
  const uint8_t* weights;
  const QuantizedRow* rows;
  const int8_t* x;  // [groups][rows][kGroup], at the tile's first row
  size_t group_stride;
  int groups;
  const uint8_t* prefetch;  // moves on by `prefetch_step` for every four inputs
  size_t prefetch_step;
};

Ints splat_four(const int8_t* bytes) {
  int32_t word;
  std::memcpy(&word, bytes, sizeof word);
  return splat_int(word);
}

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
        const Ints left_weights = load_ints(weights), right_weights = load_ints(weights + kRight);
        __builtin_prefetch(prefetch, 0, 2);
        if constexpr (2 * kRight > kCacheLine) __builtin_prefetch(prefetch + step / 2, 0, 2);
        LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
          const Ints four = splat_four(x + row * kGroup + 4 * quad);
          add_products(left[row], left_weights, four);
          add_products(right[row], right_weights, four);
        }
      }
    }
    LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
      for (const Spill* spill = tile.rows[row].spills; kPairsSaturate && spill < tile.rows[row].spills_end; ++spill) {
        add_products(left[row], load_ints(first + spill->place), splat_four(spill->four));
        add_products(right[row], load_ints(first + spill->place + kRight), splat_four(spill->four));
      }
      store_ints(out[row] + output, left[row]);
      store_ints(out[row] + output + kLanes, right[row]);
    }
  }
}

template <int kRows = kTileRows>
void multiply_rows(int rows, const Tile& tile, int32_t (*out)[kPanel]) {
  if (rows == kRows) return multiply_tile<kRows>(tile, out);
  if constexpr (kRows > 1) multiply_rows<kRows - 1>(rows, tile, out);
}

// From one row's sums for one panel to its outputs.
void finish(const Matrix& matrix, int panel, const int32_t* sums, float row_scale, bool add, float* y) {
  constexpr int kHalf = kPanel / 2;
  const float* scales = matrix.scales + panel * kPanel;
  for (int at = 0; at < kHalf; at += kLanes) {
    const Floats first = to_floats(load_ints(sums + at)) * load(scales + at) * splat(row_scale);
    const Floats second = to_floats(load_ints(sums + kHalf + at)) * load(scales + kHalf + at) * splat(row_scale);
    if (matrix.gated) {
      store(y + panel * kHalf + at, first * second / (splat(1) + exp(-first)));
    } else {
      float* to = y + panel * kPanel + at;
      store(to, add ? load(to) + first : first);
      store(to + kHalf, add ? load(to + kHalf) + second : second);
    }
  }
}

// Rows `first` to `first + rows`: few enough to stay in the cache.
void linear_block(const Matrix& matrix, const Matrix& next, const Rows& x, int first, int rows, bool add, const Rows& y,
                  Workspace& work) {
  const int groups = matrix.depth / kGroup, tiles = ceil_div(rows, kTileRows);
  const size_t group_stride = size_t(rows | 1) * kGroup;  // odd, so that groups fall in different cache sets
  work.quantized.reserve(groups * group_stride);
  const size_t most_spills = matrix.depth / 2 + 8;  // in a row, and a cache line more, for the same reason
  work.spills.reserve(rows * most_spills);
  work.rows.reserve(rows);
  work.scratch.resize(work.pool.threads(), matrix.depth);
  int8_t* quantized = work.quantized.data();
  QuantizedRow* facts = work.rows.data();

  work.pool.for_each(rows, [&](int row, int thread) {
    int8_t* bytes = quantized + row * kGroup;
    const float scale = quantize_row(matrix, x[first + row], work.scratch[thread], bytes, group_stride);
    facts[row] = settle_row(bytes, groups, group_stride, scale, work.spills.data() + row * most_spills);
  });

  work.pool.for_each(matrix.panels, [&](int panel, int thread) {
    // While the tiles work on this panel, each fetches its part of the one that this thread will need next.
    const uint8_t* weights = matrix.weights + panel * matrix.panel_bytes();
    const bool last = panel + 1 == work.pool.share_start(matrix.panels, thread + 1) || panel + 1 == matrix.panels;
    const uint8_t* ahead = last ? next.weights + work.pool.share_start(next.panels, thread) * next.panel_bytes()
                                : weights + matrix.panel_bytes();
    const size_t step = ceil_div(4 * kPanel, tiles);

    for (int tile = 0; tile < tiles; ++tile) {
      const int start = part_start(rows, tiles, tile), count = part_start(rows, tiles, tile + 1) - start;
      alignas(kCacheLine) int32_t sums[kTileRows][kPanel];
      multiply_rows(count,
                    {weights, facts + start, quantized + start * kGroup, group_stride, groups,
                     ahead + tile * step * (matrix.depth / 4), step},
                    sums);
      for (int row = 0; row < count; ++row) {
        finish(matrix, panel, sums[row], facts[start + row].scale, add, y[first + start + row]);
      }
    }
  });
}

void linear(const Matrix& matrix, const Matrix* next, const Rows& x, int rows, bool add, const Rows& y,
            Workspace& work) {
  const int blocks = ceil_div(rows, std::max(kBlockBytes / matrix.depth, kTileRows));
  for (int block = 0; block < blocks; ++block) {
    const int first = part_start(rows, blocks, block), count = part_start(rows, blocks, block + 1) - first;
    linear_block(matrix, next && block + 1 == blocks ? *next : matrix, x, first, count, add, y, work);
  }
}
