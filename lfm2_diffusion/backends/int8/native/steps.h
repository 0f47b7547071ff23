// What the kernels work on, and the table through which a program calls them.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "buffer.h"
#include "pool.h"

namespace lfm2 {

constexpr int kPanel = 32;     // outputs whose weights are stored together
constexpr int kGroup = 64;     // inputs that are rotated together
constexpr int kRun = 16;       // inputs whose products are added in 16 bits, where the CPU has no dot product
constexpr int kKeyBlock = 64;  // cached keys that are stored together

// Rows of floats. Each is padded to whole groups and a vector more, so a kernel may write whole vectors past `width`.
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
  const uint8_t* weights;              // [panels][depth / 4][kPanel][4], each 128 too high
  const float* scales;                 // [panels][kPanel]
  std::vector<float> multipliers;      // [depth]: the norm's weight and the smoothing, applied before the rotation
  std::vector<int> outliers;           // inputs that stay in float: their multiplier is 0
  std::vector<float> outlier_weights;  // [outliers][panels][kPanel], with the norm's weight
  std::vector<float> bias;             // [panels][kPanel], or empty
  int inputs, outputs;
  int depth, panels;  // the inputs padded to whole groups; the outputs in whole panels
  float norm_eps;     // negative where the input is not normalised
  bool gated;         // a panel holds 16 gates, then the 16 values that they gate
  bool centred = false;  // the norm takes the mean off first
  bool gelu = false;     // in place of a gate's SiLU; without a gate, on every output
  std::vector<int> run_limits = {};  // by run and lane, the largest squared norm of inputs whose sum is sure to fit

  size_t panel_bytes() const { return size_t{kPanel} * depth; }
};

// An unmerged LoRA: the rows that ask for it get `up` times `down` times their input added to their product.
// A stacked matrix's parts each have their own ranks, so 16 outputs need only a window of them.
struct Adapter {
  Matrix down;              // reads the same quantised rows as the matrix that it adapts
  const uint16_t* up;       // bfloat16 [panels][window][kPanel]
  std::vector<int> firsts;  // by half panel, where its window begins among the ranks
  int window;
};

// y = x W, or y += x W.
struct Product {
  const Matrix& matrix;
  const Adapter* adapter;   // null unless some row uses the LoRA
  const uint8_t* use_lora;  // by row
  const Matrix* next;       // the one that will be needed after this, if any
  bool add;
};

// Part of a KV cache, in 32-bit words. Whole blocks of positions lie one after another in it.
struct CachePart {
  size_t start;
  int per_position;
};

struct Attention {
  int heads, kv_heads, head_dim;
  std::vector<float> query_weight, key_weight;  // empty where heads are not normalised
  float norm_eps;
  int rotary = 0;  // which of a cache's tables
  int window = 0;  // a row sees so many positions to each side; with 0, all

  int padded_dim() const { return round_up(head_dim, kGroup); }
  size_t cached_per_position() const { return size_t(kv_heads) * (head_dim / 2 + padded_dim() / 2 + 2); }

  // A key head's keys, as int16 [positions / kKeyBlock][head_dim / 2][kKeyBlock][2]; its values, as int16
  // [positions / 2][padded_dim][2]; and the scales of each, as float [positions].
  std::array<CachePart, 4> parts(int head, size_t positions) const {
    std::array<CachePart, 4> parts{{{0, head_dim / 2}, {0, padded_dim() / 2}, {0, 1}, {0, 1}}};
    size_t start = head * positions * (head_dim / 2 + padded_dim() / 2 + 2);
    for (CachePart& part : parts) {
      part.start = start;
      start += positions * part.per_position;
    }
    return parts;
  }
};

// B * X is cached as [positions][channels].
struct ShortConv {
  int channels;
  std::vector<float> taps;  // [3][channels]

  size_t cached_per_position() const { return channels; }
};

// One layer's KV cache.
struct State {
  float* data;
  int positions;
  const float* rotary;  // [positions][head_dim + 1]: cosines, sines, the factor on queries
};

// Places of the KV cache that a row passes over: it neither sees them nor counts them in its position.
struct Skip {
  int start, stop;
  int size() const { return stop - start; }
};

// One pass's share of the rows in hand. Its row i is register row first + i and cache place start + i, and sees the
// places below kv_end[i] but for kv_skip[i].
struct Span {
  int first, count, start;
  const int* kv_end;
  const Skip* kv_skip;
  State state;
};
using Spans = std::vector<Span>;

// Some rows of a span, or some of its queries: a thread's piece of work.
struct Piece {
  const Span* span;
  int head, first, count;
};

struct Candidate {
  int id;
  float logprob;
};

// How one row of logits becomes a token.
struct Draw {
  float* logits;
  float temperature, top_p, min_p;
  int top_k;  // 0 is off
  bool entropy;
  double uniform;
  int scored;       // reported in place of the sampled token, or -1
  int draft;        // accepted if it could be drawn, or -1
  float tolerance;  // and if it has this share of the likeliest token's probability
  const std::vector<int>* logprob_token_ids;
  int top_logprobs;
  Candidate* out;  // the token, `logprob_token_ids`, the `top_logprobs` likeliest, and one for the entropy
};

// An input that is multiplied apart from its neighbours.
struct Spill {
  int place;       // of its four inputs' weights in a panel, in bytes
  int8_t four[4];  // the other three are 0
};

struct QuantizedRow {
  float scale;
  float mean, norm;  // what normalising takes off the row, and then multiplies it by
  int32_t offset;    // where its sums start
  int32_t* starts;   // by run, where its two 16-bit sums start; null without runs
  Spill* spills;
  int spill_count;
};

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

struct Workspace {
  explicit Workspace(int threads) : pool(threads) {}

  Pool pool;
  Buffer<int8_t> quantized;
  Buffer<QuantizedRow> rows;
  Buffer<Spill> spills;
  Buffer<int32_t> starts;
  Rows ranks;  // what an adapter's `down` gives
  std::vector<Piece> pieces;
  Rows scratch;  // one row per thread
};

struct Kernels {
  const char* name;
  float ridge_rows;  // a pass of this many rows spends as long on arithmetic as on reading the weights
  float int16_cost;  // of a multiply-add in attention, with its share of the softmax, in int8 ones
  void (*linear)(const Product&, const Rows& x, int rows, const Rows& y, Workspace&);
  void (*attention)(const Attention&, const Rows& qkv, const Spans&, const Rows& y, Workspace&);
  void (*short_conv)(const ShortConv&, const Rows& bcx, const Spans&, const Rows& y, Workspace&);
  void (*sample)(const std::vector<Draw>&, int vocab_size, Workspace&);
  void (*limit_runs)(const Matrix&, std::vector<int>& limits) = nullptr;  // lowers them to what this matrix allows
};

// Those that this CPU can run, the fastest first.
std::vector<const Kernels*> usable_kernels();

}  // namespace lfm2
