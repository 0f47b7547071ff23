// The gated short convolution: C * (k0 z[t-1] + k1 z[t] + k2 z[t+1]), with z = B * X.

// z for the channels from `at`. Rows outside the span come from the cache, which no thread is writing there.
Floats gated_input(const Rows& bcx, const Span& span, int channels, int row, int at) {
  const int count = channels - at;
  if (row < 0 || row >= span.count) {
    return load_first(span.state.data + size_t(span.start + row) * channels + at, count);
  }
  const float* projected = bcx[span.first + row];
  return load_first(projected + at, count) * load_first(projected + 2 * channels + at, count);
}

void convolve_row(const ShortConv& spec, const Rows& bcx, const Span& span, int row, const Rows& y) {
  const int channels = spec.channels, position = span.start + row;
  const Skip skip = span.kv_skip[row];
  const int left = row - 1 - (position == skip.stop ? skip.size() : 0);  // a branch goes on from before its skip
  const bool has_left = span.start + left >= 0, has_right = position + 1 < span.kv_end[row];
  for (int at = 0; at < channels; at += kLanes) {
    const int count = channels - at;
    const float* taps = spec.taps.data() + at;
    const Floats here = gated_input(bcx, span, channels, row, at);
    store_first(span.state.data + size_t(position) * channels + at, count, here);
    Floats sum = here * load_first(taps + channels, count);
    if (has_left) sum = fma(gated_input(bcx, span, channels, left, at), load_first(taps, count), sum);
    if (has_right)
      sum = fma(gated_input(bcx, span, channels, row + 1, at), load_first(taps + 2 * channels, count), sum);
    store(y[span.first + row] + at, sum * load_first(bcx[span.first + row] + channels + at, count));
  }
}

void short_conv(const ShortConv& spec, const Rows& bcx, const Spans& spans, const Rows& y, Workspace& work) {
  work.pieces.clear();
  for (const Span& span : spans) {
    for (int row = 0; row < span.count; ++row) work.pieces.push_back({&span, 0, row, 1});
  }
  work.pool.for_each(work.pieces.size(), [&](int item, int) {
    convolve_row(spec, bcx, *work.pieces[item].span, work.pieces[item].first, y);
  });
}
