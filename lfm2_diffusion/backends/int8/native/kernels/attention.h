// Grouped-query attention over a KV cache of 16-bit integers, with a scale for each position of each head.
//
// Both products multiply pairs of such integers, which x86 does at twice the rate of floats. No sum can leave 32 bits:
// a query and a key are scaled to the length kKeyLength, and a query's weights to a total of kWeightTotal.

constexpr float kKeyLength = 32767, kValuePeak = 8000, kWeightPeak = 32767, kWeightTotal = 1 << 18;
constexpr float kLog2e = 1.44269504f, kTiny = 1e-30f;
constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kTileQueries = 6, kPieceQueries = 4 * kTileQueries;  // the tiles of a piece share what is in L1
constexpr int kRowsAhead = 3;                                      // whose keys and values are being fetched
constexpr int kValuePairs = 64;                                    // of positions, that are multiplied at a time

// Rows of 32-bit words. A word is a float, a sum, or a pair of 16-bit integers.
struct View {
  float* data;
  size_t stride;
  float* operator[](int row) const { return data + row * stride; }
  View from(int row, int column) const { return {data + row * stride + column, stride}; }
};

// Gives `finish` each vector of sums over i < depth of a[row][i] * b[i][column], for kTileColumns columns.
template <int kRows = kTileQueries, typename Finish>
void multiply_pairs(int rows, View a, View b, int depth, ptrdiff_t ahead, const Finish& finish) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_pairs<kRows - 1>(rows, a, b, depth, ahead, finish);
  }
  PairSums sums[kRows][kTileVectors];
  LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
    LFM2_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[row][v] = PairSums{};
  }
  for (int i = 0; i < depth; ++i) {
    Ints columns[kTileVectors];
    LFM2_UNROLL for (int v = 0; v < kTileVectors; ++v) columns[v] = load_ints(b[i] + v * kLanes);
    LFM2_UNROLL for (int at = 0; at < kTileColumns; at += kCacheLine / 4) __builtin_prefetch(b[i] + ahead + at, 0, 2);
    LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
      int32_t pair;
      std::memcpy(&pair, a[row] + i, sizeof pair);
      const Ints factor = splat_int(pair);
      LFM2_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        sums[row][v] = add_pair_products(sums[row][v], columns[v], factor);
      }
    }
  }
  LFM2_UNROLL for (int row = 0; row < kRows; ++row) {
    LFM2_UNROLL for (int v = 0; v < kTileVectors; ++v) finish(row, v * kLanes, total_of(sums[row][v]));
  }
}

// Rounds `count` floats times `factor` to 16-bit integers, in their own place. `values` must hold whole vectors.
void round_to_shorts(float* values, int count, float factor) {
  for (int at = 0; at < count; at += kLanes) store_shorts(values + at / 2, load(values + at) * splat(factor));
}

// Rounds a query or a key, and returns its scale.
float round_head(float* head, int dim) {
  const float factor = kKeyLength / std::sqrt(float(dim)) * inverse_rms(head, dim, kTiny);
  round_to_shorts(head, dim, factor);
  return 1 / factor;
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

// 2^x for x <= 0, to 4e-6 of itself, which is finer than the weights are rounded. It is never below 2^-60.
Floats rough_exp2(Floats x) {
  const Floats clamped = max(splat(-60), x), n = round(clamped), r = clamped - n;
  Floats series = splat(0.00957010f);
  LFM2_UNROLL for (const float term : {0.05591786f, 0.24024744f, 0.69312180f, 0.99999928f}) {
    series = fma(series, r, splat(term));
  }
  return times_power_of_two(series, n);
}

// The places that a row sees: from `start`, so many, but for a skip that is counted from there.
struct Sight {
  int start, count;
  Skip skip;
};

// A window counts positions, so it reaches further back across a skip.
Sight sight_of(const Attention& spec, const Span& span, int row) {
  const Skip skip = span.kv_skip[row];
  if (!spec.window) return {0, span.kv_end[row], skip};
  const int place = span.start + row, stop = std::min(span.kv_end[row], place + spec.window + 1);
  if (place - spec.window >= skip.stop) return {place - spec.window, stop - place + spec.window, {}};
  const int start = std::max(place - spec.window - skip.size(), 0);
  return {start, stop - start, {skip.start - start, skip.stop - start}};
}

// Turns a query's `count` scores into 16-bit weights for the values, with zeros for what it does not see.
// Returns the scale of the weighted sum. A skip is closed up meanwhile, so that the float sums have the bits that they
// would have without one. `spare` is room for a row of scores.
float scores_to_weights(float* all_scores, float to_log2, const float* value_scales, Sight sight, int count,
                        float* spare) {
  const auto [start, kv_end, skip] = sight;
  const int visible = kv_end - skip.size();
  float* const scores = all_scores + start;
  value_scales += start;
  if (skip.size()) {
    std::copy(scores + skip.stop, scores + kv_end, scores + skip.start);
    std::copy(value_scales + skip.stop, value_scales + kv_end, std::copy_n(value_scales, skip.start, spare));
    value_scales = spare;
  }
  pad_with_minus_infinity(scores, visible);
  const Floats most = splat(max_of(scores, visible));
  Floats shares = splat(0), weights = splat(0), peaks = splat(kTiny);
  const auto weigh = [&](int at, Floats scales) {
    const Floats share = rough_exp2((load(scores + at) - most) * splat(to_log2)), weight = share * scales;
    store(scores + at, weight);
    shares += share;
    weights += weight;
    peaks = max(peaks, weight);
  };
  const int whole = visible / kLanes * kLanes;
  for (int at = 0; at < whole; at += kLanes) weigh(at, load(value_scales + at));
  if (whole < visible) weigh(whole, load_first(value_scales + whole, visible - whole));
  if (skip.size()) std::copy_backward(scores + skip.start, scores + visible, scores + kv_end);
  std::fill(scores + skip.start, scores + skip.stop, 0.0f);
  std::fill(scores + kv_end, all_scores + round_up(count, kLanes), 0.0f);
  std::fill(all_scores, scores, 0.0f);

  // Rounding adds at most a half to a weight, and at most doubles it.
  const float total = std::max(kWeightTotal - visible / 2, kWeightTotal / 2);
  const float factor = std::min(kWeightPeak / max_of(peaks), total / sum_of(weights));
  round_to_shorts(all_scores, count, factor);
  return 1 / (factor * sum_of(shares));
}

const float* angles_of(const Attention& spec, const Span& span, int row) {
  return span.state.rotary + size_t(span.start + row - span.kv_skip[row].size()) * (spec.head_dim + 1);
}

// One key head's part of a layer's KV cache.
struct CachedHead {
  float *keys, *key_scales, *value_scales;
  View values;  // [positions / 2][padded_dim]
  int dim;

  CachedHead(const Attention& spec, State state, int head) : dim(spec.head_dim) {
    const auto [of_keys, of_values, of_key_scales, of_value_scales] = spec.parts(head, state.positions);
    keys = state.data + of_keys.start;
    values = {state.data + of_values.start, size_t(spec.padded_dim())};
    key_scales = state.data + of_key_scales.start;
    value_scales = state.data + of_value_scales.start;
  }

  // [dim / 2][kKeyBlock], from the column of `place`.
  View keys_from(int place) const {
    const int column = place % kKeyBlock;
    return {keys + size_t(place - column) * dim / 2 + column, kKeyBlock};
  }
};

// Writes one key head of a span's rows to its KV cache. `room` holds one head.
void cache_head(const Attention& spec, const Rows& qkv, const Span& span, int head, float* room) {
  const int dim = spec.head_dim;
  const CachedHead cached(spec, span.state, head);
  for (int row = 0; row < span.count; ++row) {
    const int place = span.start + row;
    const float *key = qkv[span.first + row] + (spec.heads + head) * dim, *value = key + spec.kv_heads * dim;
    if (row + kRowsAhead < span.count) {
      for (const float* next : {key, value}) prefetch_floats(next + kRowsAhead * qkv.stride, dim);
    }
    place_head(spec, key, spec.key_weight, angles_of(spec, span, row), 1, room);
    cached.key_scales[place] = round_head(room, dim);
    const View column = cached.keys_from(place);
    for (int i = 0; i < dim / 2; ++i) std::memcpy(column[i], room + i, 4);

    Floats peaks = splat(1e-12f);
    for (int at = 0; at < dim; at += kLanes) {
      const Floats v = load_first(value + at, dim - at);
      store(room + at, v);
      peaks = max(peaks, max(v, -v));
    }
    cached.value_scales[place] = max_of(peaks) / kValuePeak;
    round_to_shorts(room, dim, 1 / cached.value_scales[place]);
    char* halves = reinterpret_cast<char*>(cached.values[place / 2]) + place % 2 * 2;
    for (int i = 0; i < dim; ++i) std::memcpy(halves + 4 * i, reinterpret_cast<const char*>(room) + 2 * i, 2);
  }
}

// Some of a key head's queries, which are numbered row after row. Together they read its keys and values once.
void attend(const Attention& spec, const Rows& qkv, Piece piece, const Rows& y, View heads, View scores) {
  const Span& span = *piece.span;
  const CachedHead cached(spec, span.state, piece.head);
  const int dim = spec.head_dim, group = spec.heads / spec.kv_heads;
  const auto row_of = [&](int query) { return (piece.first + query) / group; };
  const auto column_of = [&](int query) { return (piece.head * group + (piece.first + query) % group) * dim; };

  int base = span.state.positions, seen = 0;  // the places that any of them sees; the scores begin at the first
  float scales[kPieceQueries];
  Sight sights[kPieceQueries];
  for (int query = 0; query < piece.count; ++query) {
    prefetch_floats(qkv[span.first + row_of(query)] + column_of(query), dim);
  }
  for (int query = 0; query < piece.count; ++query) {
    const int row = row_of(query);
    const float *angles = angles_of(spec, span, row), factor = angles[dim] / std::sqrt(float(dim));
    place_head(spec, qkv[span.first + row] + column_of(query), spec.query_weight, angles, factor, heads[query]);
    scales[query] = round_head(heads[query], dim) * kLog2e;
    const Sight sight = sights[query] = sight_of(spec, span, row);
    base = std::min(base, sight.start - sight.start % kKeyBlock);
    seen = std::max(seen, sight.start + sight.count);
  }
  for (int at = base; at < seen; at += kTileColumns) {
    const View keys = cached.keys_from(at);
    const bool is_last = at / kKeyBlock == (seen - 1) / kKeyBlock;
    const ptrdiff_t ahead = is_last ? cached.values[0] - cached.keys_from(at - at % kKeyBlock)[0] : kKeyBlock * dim / 2;
    for (int first = 0; first < piece.count; first += kTileQueries) {
      const View out = scores.from(first, at - base);
      multiply_pairs(piece.count - first, heads.from(first, 0), keys, dim / 2, ahead,
                     [out, key_scales = cached.key_scales + at](int query, int column, Ints sums) {
                       store(out[query] + column, to_floats(sums) * load(key_scales + column));
                     });
    }
  }
  for (int query = 0; query < piece.count; ++query) {
    sights[query].start -= base;
    scales[query] = scores_to_weights(scores[query], scales[query], cached.value_scales + base, sights[query],
                                      seen - base, scores[kPieceQueries]);
    std::fill_n(heads[query], spec.padded_dim(), 0.0f);
    prefetch_floats<true>(y[span.first + row_of(query)] + column_of(query), dim);
  }
  for (int pair = base / 2, pairs = ceil_div(seen, 2); pair < pairs; pair += kValuePairs) {
    for (int at = 0; at < dim; at += kTileColumns) {
      for (int first = 0; first < piece.count; first += kTileQueries) {
        multiply_pairs(piece.count - first, scores.from(first, pair - base / 2), cached.values.from(pair, at),
                       std::min(kValuePairs, pairs - pair), kKeyBlock / 2 * cached.values.stride,
                       [out = heads.from(first, at)](int query, int column, Ints sums) {
                         store_ints(out[query] + column, add_ints(load_ints(out[query] + column), sums));
                       });
      }
    }
  }
  for (int query = 0; query < piece.count; ++query) {
    float* out = y[span.first + row_of(query)] + column_of(query);
    for (int at = 0; at < dim; at += kLanes) {
      store_first(out + at, dim - at, to_floats(load_ints(heads[query] + at)) * splat(scales[query]));
    }
  }
}

void attention(const Attention& spec, const Rows& qkv, const Spans& spans, const Rows& y, Workspace& work) {
  const int rows = spans.back().first + spans.back().count;
  // Small enough that each thread gets several.
  const int tiles = rows * spec.heads / (4 * work.pool.threads() * kTileQueries);
  const int most_queries = std::clamp(tiles * kTileQueries, kTileQueries, kPieceQueries);
  int most_seen = 0;
  work.pieces.clear();
  for (const Span& span : spans) {
    most_seen =
        std::accumulate(span.kv_end, span.kv_end + span.count, most_seen, [](int a, int b) { return std::max(a, b); });
    const int queries = span.count * spec.heads / spec.kv_heads;
    for (int head = 0; head < spec.kv_heads; ++head) {
      for (int first = 0; first < queries; first += most_queries) {
        work.pieces.push_back({&span, head, first, std::min(most_queries, queries - first)});
      }
    }
  }
  const size_t padded_dim = spec.padded_dim(), score_stride = round_up(most_seen, kKeyBlock) + kLanes;
  work.scratch.resize(work.pool.threads(), kPieceQueries * (padded_dim + score_stride) + score_stride);

  work.pool.for_each(spans.size() * spec.kv_heads, [&](int item, int thread) {
    cache_head(spec, qkv, spans[item / spec.kv_heads], item % spec.kv_heads, work.scratch[thread]);
  });
  work.pool.for_each(work.pieces.size(), [&](int item, int thread) {
    const View heads{work.scratch[thread], padded_dim};
    attend(spec, qkv, work.pieces[item], y, heads, {heads[kPieceQueries], score_stride});
  });
}
