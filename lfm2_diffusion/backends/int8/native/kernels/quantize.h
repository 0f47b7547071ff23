// From a row of floats to the bytes that the int8 product reads: smooth, rotate, round.

template <int kDistance = 1>
Floats hadamard_within(Floats v) {
  if constexpr (kDistance == kLanes)
    return v;
  else {
    Floats signs;
    LFM2_UNROLL for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane & kDistance ? -1.0f : 1.0f;
    return hadamard_within<2 * kDistance>(fma(v, signs, swap_lanes<kDistance>(v)));
  }
}

// Writes the row less `mean` as [groups][kGroup], `group_stride` apart, and returns its scale. `rotated` is room for it.
float quantize_row(const Matrix& matrix, const float* x, float mean, float* rotated, int8_t* out, size_t group_stride) {
  constexpr int kVectors = kGroup / kLanes;
  const int inputs = matrix.inputs, depth = matrix.depth;
  const float* multipliers = matrix.multipliers.data();
  Floats peaks = splat(0);
  for (int group = 0; group < depth; group += kGroup) {
    const bool whole = group + kGroup <= inputs;
    Floats v[kVectors];
    LFM2_UNROLL for (int i = 0; i < kVectors; ++i) {
      const int at = group + i * kLanes;
      const Floats given = whole ? load(x + at) : load_first(x + at, inputs - at);
      v[i] = hadamard_within((given - splat(mean)) * load(multipliers + at));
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
    LFM2_UNROLL for (int at = 0; at < kGroup; at += kLanes)
        store_quantized(out + at, load(rotated + group + at) * to_int);
  }
  return peak / (127 * 8);  // the rotation above lacks its factor 1 / sqrt(kGroup)
}
