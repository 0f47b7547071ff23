// Grouped-query attention in float32 over the KV cache.

constexpr int kTileColumns = kTileVectors * kLanes;

// Strided floats.
struct View {
  float* data;
  size_t stride;
  float* operator[](int row) const { return data + row * stride; }
  View from_column(int column) const { return {data + column, stride}; }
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

// One query or key head: normalised if it has a norm weight, rotated by `angles`, and multiplied by `factor`.
void place_head(const Attention& spec, const float* head, const std::vector<float>& weight, const float* angles,
                float factor, float* out) {
  const int half = spec.head_dim / 2;
  if (!weight.empty()) factor *= inverse_rms(head, spec.head_dim, spec.norm_eps);
  for (int at = 0; at < half; at += kLanes) {
    const int count = half - at;
    Floats a = load_first(head + at, count) * splat(factor), b = load_first(head + half + at, count) * splat(factor);
    if (!weight.empty()) {
      a *= load_first(&weight[at], count);
      b *= load_first(&weight[half + at], count);
    }
    const Floats cos = load_first(angles + at, count), sin = load_first(angles + half + at, count);
    store_first(out + at, count, a * cos - b * sin);
    store_first(out + half + at, count, b * cos + a * sin);
  }
}

// Turns the scores that a row sees into unnormalised softmax weights, and zeroes the rest up to `count`. Returns the
// weights' sum. A skip is closed up meanwhile, so that the sum has the bits that it would have without one.
float scores_to_weights(float* scores, int kv_end, Skip skip, int count) {
  const int visible = kv_end - skip.size();
  if (skip.size()) std::copy(scores + skip.stop, scores + kv_end, scores + skip.start);
  pad_with_minus_infinity(scores, visible);
  const Floats most = splat(max_of(scores, visible));
  Floats sum = splat(0);
  for (int at = 0; at < visible; at += kLanes) {
    const Floats weights = exp(load(scores + at) - most);
    store(scores + at, weights);
    sum += weights;
  }
  if (skip.size()) std::copy_backward(scores + skip.start, scores + visible, scores + kv_end);
  std::fill(scores + skip.start, scores + skip.stop, 0.0f);
  std::fill(scores + kv_end, scores + count, 0.0f);
  return sum_of(sum);
}

const float* angles_of(const Attention& spec, const Span& span, int row) {
  return span.state.rotary + size_t(span.start + row - span.kv_skip[row].size()) * (spec.head_dim + 1);
}

// [head_dim][kKeyBlock], from the column of `place`.
View keys_of(const Attention& spec, State state, int head, int place) {
  const int column = place % kKeyBlock;
  return {state.data + spec.keys_at(head, state.positions) + size_t(place - column) * spec.head_dim + column,
          kKeyBlock};
}

View values_of(const Attention& spec, State state, int head) {
  return {state.data + spec.values_at(head, state.positions), size_t(spec.padded_dim())};
}

// Writes one key head of a span's rows to its KV cache. `key` is room for one head.
void cache_head(const Attention& spec, const Rows& qkv, const Span& span, int head, float* key) {
  const int dim = spec.head_dim;
  for (int row = 0; row < span.count; ++row) {
    const float* projected = qkv[span.first + row] + (spec.heads + head) * dim;
    place_head(spec, projected, spec.key_weight, angles_of(spec, span, row), 1, key);
    const View column = keys_of(spec, span.state, head, span.start + row);
    for (int i = 0; i < dim; ++i) *column[i] = key[i];
    std::copy_n(projected + spec.kv_heads * dim, dim, values_of(spec, span.state, head)[span.start + row]);
  }
}

// Some of a key head's queries, which are numbered row after row. Together they read its keys and values once.
void attend(const Attention& spec, const Rows& qkv, Piece piece, const Rows& y, View heads, View scores) {
  const Span& span = *piece.span;
  const int dim = spec.head_dim, group = spec.heads / spec.kv_heads;
  const auto row_of = [&](int query) { return (piece.first + query) / group; };
  const auto column_of = [&](int query) { return (piece.head * group + (piece.first + query) % group) * dim; };

  int seen = 0;
  for (int query = 0; query < piece.count; ++query) {
    const int row = row_of(query);
    const float *angles = angles_of(spec, span, row), factor = angles[dim] / std::sqrt(float(dim));
    place_head(spec, qkv[span.first + row] + column_of(query), spec.query_weight, angles, factor, heads[query]);
    seen = std::max(seen, span.kv_end[row]);
  }
  for (int at = 0; at < seen; at += kTileColumns) {
    multiply_floats(piece.count, heads, keys_of(spec, span.state, piece.head, at), dim, scores.from_column(at));
  }
  float totals[kMaxQueries];
  for (int query = 0; query < piece.count; ++query) {
    totals[query] = scores_to_weights(scores[query], span.kv_end[row_of(query)], span.kv_skip[row_of(query)], seen);
  }
  const View values = values_of(spec, span.state, piece.head);
  for (int at = 0; at < dim; at += kTileColumns) {
    multiply_floats(piece.count, scores, values.from_column(at), seen, heads.from_column(at));
  }
  for (int query = 0; query < piece.count; ++query) {
    float* out = y[span.first + row_of(query)] + column_of(query);
    for (int at = 0; at < dim; at += kLanes) {
      store_first(out + at, dim - at, load(heads[query] + at) / splat(totals[query]));
    }
  }
}

void attention(const Attention& spec, const Rows& qkv, const Spans& spans, const Rows& y, Workspace& work) {
  int most_seen = 0;
  work.pieces.clear();
  for (const Span& span : spans) {
    most_seen =
        std::accumulate(span.kv_end, span.kv_end + span.count, most_seen, [](int a, int b) { return std::max(a, b); });
    const int queries = span.count * spec.heads / spec.kv_heads, tiles = ceil_div(queries, kMaxQueries);
    for (int head = 0; head < spec.kv_heads; ++head) {
      for (int tile = 0; tile < tiles; ++tile) {
        const int first = part_start(queries, tiles, tile);
        work.pieces.push_back({&span, head, first, part_start(queries, tiles, tile + 1) - first});
      }
    }
  }
  const size_t padded_dim = spec.padded_dim(), score_stride = round_up(most_seen, kKeyBlock) + kLanes;
  work.scratch.resize(work.pool.threads(), kMaxQueries * (padded_dim + score_stride));

  work.pool.for_each(spans.size() * spec.kv_heads, [&](int item, int thread) {
    cache_head(spec, qkv, spans[item / spec.kv_heads], item % spec.kv_heads, work.scratch[thread]);
  });
  work.pool.for_each(work.pieces.size(), [&](int item, int thread) {
    const View heads{work.scratch[thread], padded_dim};
    attend(spec, qkv, work.pieces[item], y, heads, {heads[kMaxQueries], score_stride});
  });
}
