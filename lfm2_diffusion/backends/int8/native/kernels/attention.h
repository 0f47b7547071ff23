// Grouped-query attention in float32 over the cache.

constexpr int kTileColumns = kTileVectors * kLanes;

// Strided floats.
struct View {
  float* data;
  size_t stride;
  float* operator[](int row) const { return data + row * stride; }
};

// out[row][column] = the sum over i < depth of a[row][i] * b[i][column], for kTileColumns columns.
template <int kRows = kMaxQueries>
void multiply_floats(int rows, View a, View b, int depth, View out) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_floats<kRows - 1>(rows, a, b, depth, out);
  }
  Floats sums[kRows][kTileVectors];
  LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
    LFM2_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[row][v] = splat(0);
  }
  for (int i = 0; i < depth; ++i) {
    Floats columns[kTileVectors];
    LFM2_UNROLL for (int v = 0; v < kTileVectors; ++v) columns[v] = load(b[i] + v * kLanes);
    LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats factor = splat(a[row][i]);
      LFM2_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[row][v] = fma(factor, columns[v], sums[row][v]);
    }
  }
  LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
    LFM2_UNROLL for (int v = 0; v < kTileVectors; ++v) store(out[row] + v * kLanes, sums[row][v]);
  }
}

// One query or key head: normalised if it has a gain, rotated by `angles`, and multiplied by `factor`.
void place_head(const Attention& spec, const float* head, const std::vector<float>& gain, const float* angles,
                float factor, float* out) {
  const int half = spec.head_dim / 2;
  if (!gain.empty()) factor *= inverse_rms(head, spec.head_dim, spec.norm_eps);
  for (int at = 0; at < half; at += kLanes) {
    const int count = half - at;
    Floats a = load_first(head + at, count) * splat(factor), b = load_first(head + half + at, count) * splat(factor);
    if (!gain.empty()) {
      a *= load_first(&gain[at], count);
      b *= load_first(&gain[half + at], count);
    }
    const Floats cos = load_first(angles + at, count), sin = load_first(angles + half + at, count);
    store_first(out + at, count, a * cos - b * sin);
    store_first(out + half + at, count, b * cos + a * sin);
  }
}

// Turns the first `visible` scores into weights and zeroes the rest, up to `count`. Returns the weights' sum.
float soften(float* scores, int visible, int count) {
  pad_with_minus_infinity(scores, visible);
  const Floats most = splat(max_of(scores, visible));
  Floats sum = splat(0);
  for (int at = 0; at < visible; at += kLanes) {
    const Floats weights = exp(load(scores + at) - most);
    store(scores + at, weights);
    sum += weights;
  }
  std::fill(scores + visible, scores + count, 0.0f);
  return sum_of(sum);
}

void attention(const Attention& spec, const Rows& qkv, Span span, State state, const Rows& y, Workspace& work) {
  const int dim = spec.head_dim, group = spec.heads / spec.kv_heads, threads = work.pool.threads();
  const size_t padded_dim = spec.padded_dim(), positions = state.positions;
  const size_t score_stride = round_up(*std::max_element(span.sees, span.sees + span.count), kKeyBlock) + kLanes;
  work.scratch.resize(threads, kMaxQueries * (padded_dim + score_stride));

  const auto angles = [&](int row) { return state.rotary + size_t(span.start + row) * (dim + 1); };
  // [dim][kKeyBlock], from the column of `position`.
  const auto keys = [&](int head, int position) {
    const int column = position % kKeyBlock;
    return View{state.data + (head * positions + position - column) * dim + column, kKeyBlock};
  };
  const auto values = [&](int head) {
    return View{state.data + positions * (spec.kv_heads * dim + head * padded_dim), padded_dim};
  };

  work.pool.for_each(spec.kv_heads, [&](int head, int thread) {
    float* key = work.scratch[thread];
    for (int row = 0; row < span.count; ++row) {
      place_head(spec, qkv[row] + (spec.heads + head) * dim, spec.key_gain, angles(row), 1, key);
      const View column = keys(head, span.start + row);
      for (int i = 0; i < dim; ++i) *column[i] = key[i];
      std::copy_n(qkv[row] + (spec.heads + spec.kv_heads + head) * dim, dim, values(head)[span.start + row]);
    }
  });

  // A key head's queries, row after row, are split into tiles that read its keys and values once.
  const int queries = span.count * group, tiles = ceil_div(queries, kMaxQueries);
  work.pool.for_each(spec.kv_heads * tiles, [&](int item, int thread) {
    const int head = item / tiles, first = part_start(queries, tiles, item % tiles);
    const int count = part_start(queries, tiles, item % tiles + 1) - first;
    const auto row_of = [&](int query) { return (first + query) / group; };
    const auto column_of = [&](int query) { return (head * group + (first + query) % group) * dim; };
    const View heads{work.scratch[thread], padded_dim}, scores{heads[kMaxQueries], score_stride};

    int seen = 0;
    for (int query = 0; query < count; ++query) {
      const int row = row_of(query);
      const float factor = angles(row)[dim] / std::sqrt(float(dim));
      place_head(spec, qkv[row] + column_of(query), spec.query_gain, angles(row), factor, heads[query]);
      seen = std::max(seen, span.sees[row]);
    }
    for (int at = 0; at < seen; at += kTileColumns) {
      multiply_floats(count, heads, keys(head, at), dim, {scores.data + at, scores.stride});
    }
    float totals[kMaxQueries];
    for (int query = 0; query < count; ++query) totals[query] = soften(scores[query], span.sees[row_of(query)], seen);
    for (int at = 0; at < dim; at += kTileColumns) {
      multiply_floats(count, scores, {values(head).data + at, padded_dim}, seen, {heads.data + at, heads.stride});
    }
    for (int query = 0; query < count; ++query) {
      float* out = y[row_of(query)] + column_of(query);
      for (int at = 0; at < dim; at += kLanes)
        store_first(out + at, dim - at, load(heads[query] + at) / splat(totals[query]));
    }
  });
}
