// A network's operations, recorded once and then run for a batch of passes in one call.
//
// Every size and index is checked here, when a step is recorded or a pass begins, so the kernels check nothing.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <optional>
#include <variant>
#include <string>
#include <vector>

#include "steps.h"

namespace lfm2 {

constexpr int kRegisters = 5;  // each holds the rows of one value; the embeddings arrive in register 0

// Throws std::invalid_argument.
void require(bool holds, const char* message);

struct Embedding {
  const void* table;  // [rows][width]
  int rows, width;
  bool bfloat16;  // or else float32
};

struct EmbeddingNorm {
  std::vector<float> weight;  // empty for none
  float eps;
  bool centred;
};

class Program;

struct Cache {
  const Program* program;
  int positions;
  std::vector<float> rotary;  // [tables][positions][head_dim + 1]
  Buffer<float> states;  // the layers' one after another. As one large block, it goes back to the system when freed.
};

using Bias = std::vector<std::pair<int, float>>;  // ids, and what is added to their logits

struct Penalties {
  Bias bias;
  float repetition, frequency, presence;
  std::vector<int> prompt_ids, answer_ids;
  std::vector<std::vector<int>> drafted;  // by output, or none at all: ids that count as in the answer too
};

struct Sampling {
  float temperature, top_p;
  std::vector<double> uniforms;  // one per output, unless the temperature is 0
  int top_logprobs;
  std::vector<int> scored, drafts;  // one per output, or none at all
  float tolerance;
  std::vector<std::string> bitmasks;  // by output, a bit for each id that is possible; empty for all
  int top_k;
  float min_p;
  bool entropy;
  std::optional<Penalties> penalties;
  std::vector<int> logprob_token_ids;  // listed before the alternatives
  bool constrained;                    // only they are possible
  std::vector<Bias> biases;            // by output, or none at all
};

struct Pass {
  Cache* cache;
  std::vector<int> ids;
  int start;
  std::vector<int> kv_end, outputs;
  std::vector<Skip> kv_skip;      // one per row, or none at all
  std::vector<uint8_t> use_lora;  // likewise
  Sampling sampling;
  float* logits;  // if not null, [outputs][vocab_size] are written here and nothing is sampled
};

class Program {
 public:
  Program(const Kernels& kernels, int threads, Embedding embedding, int head_dim);

  void norm_embeddings(EmbeddingNorm norm);
  void linear(int from, int to, std::shared_ptr<Matrix> matrix, std::shared_ptr<Adapter> adapter, bool add);
  void attention(int from, int to, Attention spec);
  void short_conv(int from, int to, ShortConv spec);
  void narrow(int residual, int other, int margin);
  // Ends the recording: the register holds the logits.
  void finish(int logits, std::vector<int> suppress_tokens);

  const Kernels& kernels() const { return kernels_; }
  int vocab_size() const;
  Cache new_cache(int positions, std::vector<float> rotary) const;
  void copy_cache(const Cache& source, Cache& target, int length) const;
  size_t bytes_per_position() const { return cached_per_position_ * sizeof(float); }
  // The passes share the matrix products. By pass, and in it by output: the token, `logprob_token_ids`, the
  // alternatives, and an entry whose number is the entropy.
  std::vector<std::vector<Candidate>> run(std::vector<Pass> passes);

 private:
  struct Linear {
    std::shared_ptr<Matrix> matrix;
    std::shared_ptr<Adapter> adapter;  // may be null
    bool add;
    int next = -1;  // the step of the following product
  };
  struct Narrow {
    int margin;
  };
  struct Step {
    int from, to;
    std::variant<Linear, Attention, ShortConv, Narrow> operation;
    size_t cached_before = 0;  // words a position, in earlier steps
  };

  void record(Step step, int from_width, int to_width, size_t cached = 0);
  void check(const Pass& pass) const;
  void embed(const std::vector<int>& ids, int first) const;
  void multiply(const Step& step, int rows);
  int keep_rows(const Step& step, int margin, std::vector<Pass>& passes);
  void forward(std::vector<Pass>& passes);

  const Kernels& kernels_;
  const Embedding embedding_;
  EmbeddingNorm embedding_norm_{};
  const int head_dim_;
  int rotary_tables_ = 1;
  std::vector<Step> steps_;
  std::array<int, kRegisters> widths_{};  // as of the last step recorded
  int last_linear_ = -1;
  size_t cached_per_position_ = 0;
  bool slides_ = false;
  bool only_outputs_ = false;  // the rows are no longer a run of positions
  int logits_ = -1;
  std::vector<int> suppress_tokens_;

  std::mutex running_;
  std::array<Rows, kRegisters> registers_;
  Spans spans_;                    // by pass
  std::vector<uint8_t> use_lora_;  // by row
  Workspace work_;
};

}  // namespace lfm2
