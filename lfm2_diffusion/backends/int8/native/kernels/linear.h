// The int8 product: normalise, smooth, rotate and quantise each row, multiply, then scale, gate or add.

template <int kDistance = 1>
Floats hadamard_within(Floats v) {
  if constexpr (kDistance == kLanes) return v;
  else {
    Floats signs;
    LFM2_UNROLL for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane & kDistance ? -1.0f : 1.0f;
    return hadamard_within<2 * kDistance>(fma(v, signs, swap_lanes<kDistance>(v)));
  }
}

// Writes the row as [groups][kGroup], `group_stride` apart, and returns its scale. `rotated` is room for the row.
float quantize_row(const Matrix& matrix, const float* x, float* rotated, int8_t* out, size_t group_stride) {
  constexpr int kVectors = kGroup / kLanes;
  const int inputs = matrix.inputs, depth = matrix.depth;
  const float* multipliers = matrix.multipliers.data();
  Floats peaks = splat(0);
  for (int group = 0; group < depth; group += kGroup) {
    const bool whole = group + kGroup <= inputs;
    Floats v[kVectors];
    LFM2_UNROLL for (int i = 0; i < kVectors; ++i) {
      const int at = group + i * kLanes;
      v[i] = hadamard_within((whole ? load(x + at) : load_first(x + at, inputs - at)) * load(multipliers + at));
    }
    LFM2_UNROLL for (int distance = 1; distance < kVectors; distance *= 2) {
      LFM2_UNROLL for (int i = 0; i < kVectors; ++i) {
        if (i & distance) continue;
        const Floats a = v[i], b = v[i | distance];
        v[i] = a + b;
        v[i | distance] = a - b;
      }
    }
    LFM2_UNROLL for (int i = 0; i < kVectors; ++i) {
      peaks = max(peaks, max(v[i], -v[i]));
      store(rotated + group + i * kLanes, v[i]);
    }
  }

  const float peak = std::max(max_of(peaks), 1e-30f);
  const Floats to_int = splat(127 / peak);
  for (int group = 0; group < depth; group += kGroup, out += group_stride) {
    LFM2_UNROLL for (int at = 0; at < kGroup; at += kLanes) store_quantized(out + at, load(rotated + group + at) * to_int);
  }
  // The rotation above lacks its factor 1 / sqrt(kGroup), and a norm only scales the row: both fold into the scale.
  return peak / (127 * 8) * (matrix.norm_eps < 0 ? 1 : inverse_rms(x, inputs, matrix.norm_eps));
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
    const Floats first = load_ints(sums + at) * load(scales + at) * splat(row_scale);
    const Floats second = load_ints(sums + kHalf + at) * load(scales + kHalf + at) * splat(row_scale);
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
void linear_block(const Matrix& matrix, const Matrix& next, const Rows& x, int first, int rows, bool add,
                  const Rows& y, Workspace& work) {
  const int groups = matrix.depth / kGroup, tiles = ceil_div(rows, kTileRows);
  const size_t group_stride = size_t(rows | 1) * kGroup;  // odd, so that groups fall in different cache sets
  work.quantized.reserve(groups * group_stride);
  work.row_scales.reserve(rows);
  work.scratch.resize(work.pool.threads(), matrix.depth);
  int8_t* quantized = work.quantized.data();
  float* row_scales = work.row_scales.data();

  work.pool.for_each(rows, [&](int row, int thread) {
    row_scales[row] = quantize_row(matrix, x[first + row], work.scratch[thread], quantized + row * kGroup, group_stride);
  });

  work.pool.for_each(matrix.panels, [&](int panel, int thread) {
    // While the tiles work on this panel, each fetches its part of the one that this thread will need next.
    const int8_t* weights = matrix.weights + panel * matrix.panel_bytes();
    const bool last = panel + 1 == work.pool.share_start(matrix.panels, thread + 1) || panel + 1 == matrix.panels;
    const int8_t* ahead = last ? next.weights + work.pool.share_start(next.panels, thread) * next.panel_bytes()
                               : weights + matrix.panel_bytes();
    const size_t step = ceil_div(4 * kPanel, tiles);

    for (int tile = 0; tile < tiles; ++tile) {
      const int start = part_start(rows, tiles, tile), count = part_start(rows, tiles, tile + 1) - start;
      alignas(kCacheLine) int32_t sums[kTileRows][kPanel];
      multiply_rows(count,
                    {weights, &matrix.weight_sums[panel * kPanel], quantized + start * kGroup, group_stride, groups,
                     ahead + tile * step * (matrix.depth / 4), step},
                    sums);
      for (int row = 0; row < count; ++row) {
        finish(matrix, panel, sums[row], row_scales[start + row], add, y[first + start + row]);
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
