// The gated short convolution: C * (k0 z[t-1] + k1 z[t] + k2 z[t+1]), with z = B * X.

// z for `count` channels from `at`. Rows outside the span come from the cache, which no thread is writing there.
Floats gated_input(const Rows& bcx, Span span, State state, int channels, int row, int at) {
  const int count = channels - at;
  if (row < 0 || row >= span.count) return load_first(state.data + size_t(span.start + row) * channels + at, count);
  return load_first(bcx[row] + at, count) * load_first(bcx[row] + 2 * channels + at, count);
}

void short_conv(const ShortConv& spec, const Rows& bcx, Span span, State state, const Rows& y, Workspace& work) {
  work.pool.for_each(span.count, [&](int row, int) {
    const int channels = spec.channels, position = span.start + row;
    const bool has_left = position > 0, has_right = position + 1 < span.sees[row];
    for (int at = 0; at < channels; at += kLanes) {
      const int count = channels - at;
      const float* taps = spec.taps.data() + at;
      const Floats here = gated_input(bcx, span, state, channels, row, at);
      store_first(state.data + size_t(position) * channels + at, count, here);
      Floats sum = here * load_first(taps + channels, count);
      if (has_left) sum = fma(gated_input(bcx, span, state, channels, row - 1, at), load_first(taps, count), sum);
      if (has_right) {
        sum = fma(gated_input(bcx, span, state, channels, row + 1, at), load_first(taps + 2 * channels, count), sum);
      }
      store(y[row] + at, sum * load_first(bcx[row] + channels + at, count));
    }
  });
}
