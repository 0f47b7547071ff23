// The int8 product: quantise each row, multiply, then scale, gate or add.

template <int kRows = kTileRows>
void multiply_rows(int rows, const Tile& tile, int32_t (*out)[kPanel]) {
  if (rows == kRows) return multiply_tile<kRows>(tile, out);
  if constexpr (kRows > 1) multiply_rows<kRows - 1>(rows, tile, out);
}

constexpr int kLeastRunRows = 9;  // of a block, from which 16-bit runs pay: see x86/runs.h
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
  const size_t most_spills = matrix.depth + 8;             // in a row, and a cache line more, for the same reason
  const int runs = matrix.depth / kRun;
  work.quantized.reserve(groups * group_stride);
  work.spills.reserve(count * most_spills);
  work.starts.reserve(size_t(count) * runs);
  work.rows.reserve(count);
  work.pool.for_each(count, [&](int row, int thread) {
    for (int line = part_start(down_lines, count, row); line < part_start(down_lines, count, row + 1); ++line) {
      __builtin_prefetch(down->weights + line * kCacheLine, 0, 2);
    }
    int8_t* bytes = work.quantized.data() + row * kGroup;
    const float* floats = x[first + row];
    prefetch_floats(floats, matrix.inputs);
    for (int group = 0; group < groups; ++group) __builtin_prefetch(bytes + group * group_stride, 1);
    const float mean = matrix.centred ? mean_of(floats, matrix.inputs) : 0;
    const float norm = matrix.norm_eps < 0 ? 1 : inverse_rms(floats, matrix.inputs, matrix.norm_eps, mean);
    const float scale = quantize_row(matrix, floats, mean, work.scratch[thread], bytes, group_stride) * norm;
    QuantizedRow& quantized = work.rows.data()[row];
    Spill* spills = work.spills.data() + row * most_spills;
    int32_t* starts = count < kLeastRunRows ? nullptr : work.starts.data() + size_t(row) * runs;
    quantized = {scale, mean, norm, 0, starts, spills, 0};
    prepare_row(matrix, bytes, group_stride, quantized);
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
  const int width = matrix.gated ? kHalfPanel : kPanel;
  const size_t step = ceil_div(4 * kPanel, tiles);
  prefetch_floats(scales, kPanel);
  for (int at = 0; at < up_size; at += kCacheLine / sizeof *stored_up) __builtin_prefetch(stored_up + at);

  for (int tile = 0; tile < tiles; ++tile) {
    const int start = part_start(block.count, tiles, tile), count = part_start(block.count, tiles, tile + 1) - start;
    alignas(kCacheLine) int32_t sums[kTileRows][kPanel];
    for (int row = 0; row < count; ++row) prefetch_floats<true>(y[block.first + start + row] + panel * width, width);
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
