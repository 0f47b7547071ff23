// What the kernels work on, and the table through which a program calls them.
#pragma once

#include <cstdint>
#include <vector>

#include "buffer.h"
#include "pool.h"

namespace lfm2 {

constexpr int kPanel = 32;      // outputs whose weights are stored together
constexpr int kGroup = 64;      // inputs that are rotated together
constexpr int kKeyBlock = 64;   // cached keys that are stored together
constexpr int kMaxQueries = 6;  // that attention works on together

// Rows of floats. Each is padded to whole groups, so a kernel may write whole vectors past `width`.
struct Rows {
  Buffer<float> buffer;
  int width = 0;
  size_t stride = 0;

  void resize(int count, int new_width) {
    width = new_width;
    stride = round_up(width, kGroup) + 16;  // not a power of two, so that rows fall in different cache sets
    buffer.reserve(count * stride);
  }
  float* operator[](int row) const { return buffer.data() + row * stride; }
};

struct Matrix {
  const uint8_t* weights;          // [panels][depth / 4][kPanel][4], each 128 too high
  const float* scales;             // [panels][kPanel]
  std::vector<float> multipliers;  // [depth]: the norm's gain and the smoothing, applied before the rotation
  int inputs, outputs;
  int depth, panels;  // the inputs padded to whole groups; the outputs in whole panels
  float norm_eps;     // negative where the input is not normalised
  bool gated;         // a panel holds 16 gates, then the 16 values that they gate

  size_t panel_bytes() const { return size_t{kPanel} * depth; }
};

// Keys are cached as [kv_heads][positions / kKeyBlock][head_dim][kKeyBlock], then values as
// [kv_heads][positions][padded_dim].
struct Attention {
  int heads, kv_heads, head_dim;
  std::vector<float> query_gain, key_gain;  // empty where heads are not normalised
  float norm_eps;

  int padded_dim() const { return round_up(head_dim, kGroup); }
  size_t cached_per_position() const { return size_t(kv_heads) * (head_dim + padded_dim()); }
};

// B * X is cached as [positions][channels].
struct ShortConv {
  int channels;
  std::vector<float> taps;  // [3][channels]

  size_t cached_per_position() const { return channels; }
};

// The rows in hand: row i is at position start + i and sees the positions below sees[i].
struct Span {
  int start, count;
  const int* sees;
};

// One layer's cache.
struct State {
  float* data;
  int positions;
  const float* rotary;  // [positions][head_dim + 1]: cosines, sines, the factor on queries
};

struct Candidate {
  int id;
  float logprob;
};

struct Sampling {
  float temperature, top_p;
  std::vector<double> uniforms;  // one per row, unless the temperature is 0
  int alternatives;
};

// An input that is multiplied apart from its neighbours.
struct Spill {
  int place;       // of its four inputs' weights in a panel, in bytes
  int8_t four[4];  // the other three are 0
};

struct QuantizedRow {
  float scale;
  int32_t offset;  // where its sums start
  const Spill *spills, *spills_end;
};

struct Workspace {
  explicit Workspace(int threads) : pool(threads) {}

  Pool pool;
  Buffer<int8_t> quantized;
  Buffer<QuantizedRow> rows;
  Buffer<Spill> spills;
  Rows scratch;  // one row per thread
};

struct Kernels {
  // y = x W, or y += x W. `next` is the matrix that will be needed after this one, if any.
  void (*linear)(const Matrix&, const Matrix* next, const Rows& x, int rows, bool add, const Rows& y, Workspace&);
  void (*attention)(const Attention&, const Rows& qkv, Span, State, const Rows& y, Workspace&);
  void (*short_conv)(const ShortConv&, const Rows& bcx, Span, State, const Rows& y, Workspace&);
  // Writes 1 + alternatives candidates per row: the chosen token, then the likeliest.
  void (*choose)(const Rows& logits, int rows, const Sampling&, Candidate* out, Workspace&);
};

extern const Kernels kAvx2, kAvx512, kAvx512Vnni;

}  // namespace lfm2
