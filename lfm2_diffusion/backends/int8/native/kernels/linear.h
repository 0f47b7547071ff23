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
      for (const Spill* spill = tile.rows[row].spills; kPairsSaturate && spill < tile.rows[row].spills_end; ++spill) {
        add_products(left[row], load_weights(first + spill->place), load_four(spill->four));
        add_products(right[row], load_weights(first + spill->place + kRight), load_four(spill->four));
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

constexpr int kHalfPanel = kPanel / 2, kPanelVectors = kPanel / kLanes;

// What the LoRA adds to one row's outputs in one panel. `up` is the panel's part, widened: [window][kPanel].
void add_side_path(const Adapter& adapter, int panel, const float* up, const float* ranks, Floats* outputs) {
  const float* windows[] = {ranks + adapter.firsts[2 * panel], ranks + adapter.firsts[2 * panel + 1]};
  for (int rank = 0; rank < adapter.window; ++rank, up += kPanel) {
    LFM2_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      outputs[v] = fma(splat(windows[v * kLanes / kHalfPanel][rank]), load(up + v * kLanes), outputs[v]);
    }
  }
}

// What the inputs that stay in float add to one row's outputs in one panel.
void add_outliers(const Matrix& matrix, int panel, const float* x, const QuantizedRow& row, Floats* outputs) {
  size_t at = panel * kPanel;
  for (const int input : matrix.outliers) {
    const Floats value = splat((x[input] - row.mean) * row.norm);
    LFM2_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      outputs[v] = fma(value, load(&matrix.outlier_weights[at + v * kLanes]), outputs[v]);
    }
    at += matrix.panels * kPanel;
  }
}

void store_outputs(const Product& product, int panel, const Floats* outputs, float* y) {
  if (product.matrix.gated) {
    LFM2_UNROLL for (int v = 0; v < kPanelVectors / 2; ++v) {
      const Floats gate = outputs[v], value = outputs[kPanelVectors / 2 + v];
      const Floats gated = product.matrix.gelu ? gelu(gate) * value : gate * value / (splat(1) + exp(-gate));
      store(y + panel * kHalfPanel + v * kLanes, gated);
    }
    return;
  }
  LFM2_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    float* to = y + panel * kPanel + v * kLanes;
    const Floats output = product.matrix.gelu ? gelu(outputs[v]) : outputs[v];
    store(to, product.add ? load(to) + output : output);
  }
}

// Quantised rows, few enough to stay in the CPU's cache.
struct Block {
  const Rows& floats;
  int first, count;
  const int8_t* bytes;  // [groups][rows][kGroup]
  size_t group_stride;
  const QuantizedRow* rows;
};

// Meanwhile each row fetches its part of the LoRA's `down`, which is too small for its product to hide that.
Block quantize_block(const Product& product, const Rows& x, int first, int count, Workspace& work) {
  const Matrix& matrix = product.matrix;
  const Matrix* down = product.adapter ? &product.adapter->down : nullptr;
  const int down_lines = down ? down->panels * down->panel_bytes() / kCacheLine : 0;
  const int groups = matrix.depth / kGroup;
  const size_t group_stride = size_t(count | 1) * kGroup;  // odd, so that groups fall in different cache sets
  const size_t most_spills = matrix.depth / 2 + 8;         // in a row, and a cache line more, for the same reason
  work.quantized.reserve(groups * group_stride);
  work.spills.reserve(count * most_spills);
  work.rows.reserve(count);
  work.pool.for_each(count, [&](int row, int thread) {
    for (int line = part_start(down_lines, count, row); line < part_start(down_lines, count, row + 1); ++line) {
      __builtin_prefetch(down->weights + line * kCacheLine, 0, 2);
    }
    int8_t* bytes = work.quantized.data() + row * kGroup;
    const float* floats = x[first + row];
    const float mean = matrix.centred ? mean_of(floats, matrix.inputs) : 0;
    const float norm = matrix.norm_eps < 0 ? 1 : inverse_rms(floats, matrix.inputs, matrix.norm_eps, mean);
    const float scale = quantize_row(matrix, floats, mean, work.scratch[thread], bytes, group_stride) * norm;
    QuantizedRow& quantized = work.rows.data()[row];
    quantized = offset_and_spill(bytes, groups, group_stride, scale, work.spills.data() + row * most_spills);
    quantized.mean = mean;
    quantized.norm = norm;
  });
  return {x, first, count, work.quantized.data(), group_stride, work.rows.data()};
}

// One panel of the product for all of a block. Meanwhile each tile fetches its part of the panel at `ahead`.
void multiply_panel(const Product& product, int panel, const Block& block, const uint8_t* ahead, const Rows& ranks,
                    float* up, const Rows& y) {
  const Matrix& matrix = product.matrix;
  const Adapter* adapter = product.adapter;
  const float* scales = matrix.scales + panel * kPanel;
  const int tiles = ceil_div(block.count, kTileRows), up_size = adapter ? adapter->window * kPanel : 0;
  const uint16_t* stored_up = adapter ? adapter->up + size_t(panel) * up_size : nullptr;
  const size_t step = ceil_div(4 * kPanel, tiles);
  for (int at = 0; at < kPanel; at += kCacheLine / sizeof *scales) __builtin_prefetch(scales + at);
  for (int at = 0; at < up_size; at += kCacheLine / sizeof *stored_up) __builtin_prefetch(stored_up + at);

  for (int tile = 0; tile < tiles; ++tile) {
    const int start = part_start(block.count, tiles, tile), count = part_start(block.count, tiles, tile + 1) - start;
    alignas(kCacheLine) int32_t sums[kTileRows][kPanel];
    multiply_rows(count,
                  {matrix.weights + panel * matrix.panel_bytes(), block.rows + start, block.bytes + start * kGroup,
                   block.group_stride, matrix.depth / kGroup, ahead + tile * step * (matrix.depth / 4), step},
                  sums);
    for (int at = 0; tile == 0 && at < up_size; at += kLanes) store(up + at, load_bfloat16(stored_up + at));
    for (int row = start; row < start + count; ++row) {
      Floats outputs[kPanelVectors];
      LFM2_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Floats sum = to_floats(load_ints(sums[row - start] + v * kLanes));
        outputs[v] = sum * load(scales + v * kLanes) * splat(block.rows[row].scale);
      }
      if (!matrix.bias.empty()) {
        LFM2_UNROLL for (int v = 0; v < kPanelVectors; ++v) outputs[v] +=
            load(&matrix.bias[panel * kPanel + v * kLanes]);
      }
      const int at = block.first + row;
      add_outliers(matrix, panel, block.floats[at], block.rows[row], outputs);
      if (adapter && product.use_lora[at]) add_side_path(*adapter, panel, up, ranks[at], outputs);
      store_outputs(product, panel, outputs, y[at]);
    }
  }
}

void multiply_block(const Product& product, const Block& block, const Rows& y, Workspace& work) {
  const Matrix &matrix = product.matrix, &next = product.next ? *product.next : matrix;
  work.pool.for_each(matrix.panels, [&](int panel, int thread) {
    const bool last = panel + 1 == work.pool.share_start(matrix.panels, thread + 1) || panel + 1 == matrix.panels;
    const uint8_t* ahead = last ? next.weights + work.pool.share_start(next.panels, thread) * next.panel_bytes()
                                : matrix.weights + (panel + 1) * matrix.panel_bytes();
    multiply_panel(product, panel, block, ahead, work.ranks, work.scratch[thread], y);
  });
}

void linear(const Product& product, const Rows& x, int rows, const Rows& y, Workspace& work) {
  const Matrix& matrix = product.matrix;
  const Adapter* adapter = product.adapter;
  work.scratch.resize(work.pool.threads(), std::max(matrix.depth, adapter ? adapter->window * kPanel : 0));
  if (adapter) work.ranks.resize(rows, adapter->down.outputs);
  const int blocks = ceil_div(rows, std::max(kBlockBytes / matrix.depth, kTileRows));
  for (int index = 0; index < blocks; ++index) {
    const int first = part_start(rows, blocks, index);
    const Block block = quantize_block(product, x, first, part_start(rows, blocks, index + 1) - first, work);
    if (adapter) multiply_block({adapter->down, nullptr, nullptr, &matrix, false}, block, work.ranks, work);
    const Matrix* next = index + 1 == blocks ? product.next : nullptr;
    multiply_block({matrix, adapter, product.use_lora, next, product.add}, block, y, work);
  }
}
