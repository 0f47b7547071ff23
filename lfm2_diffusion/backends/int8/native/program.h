// A network's operations, recorded once and then run for each pass in one call.
//
// Every size and index is checked here, when a step is recorded or a pass begins, so the kernels check nothing.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <variant>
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

struct Pass {
  std::vector<int> ids;
  int start;
  std::vector<int> sees, outputs;
  bool adapter;
};

class Program;

struct Cache {
  Cache(const Program* owner, int size, std::vector<float> table, size_t steps)
      : program(owner), positions(size), rotary(std::move(table)), states(steps) {}
  Cache(Cache&&) = default;

  const Program* program;
  int positions;
  std::vector<float> rotary;
  std::vector<Buffer<float>> states;  // by step
};

class Program {
 public:
  Program(const Kernels& kernels, int threads, Embedding embedding, int head_dim);

  void linear(int from, int to, std::shared_ptr<Matrix> plain, std::shared_ptr<Matrix> adapted, bool add);
  void attention(int from, int to, Attention spec);
  void short_conv(int from, int to, ShortConv spec);
  void narrow(int residual, int other, int margin);
  // Ends the recording: the register holds the logits.
  void finish(int logits, std::vector<int> banned_ids);

  int vocabulary() const;
  Cache new_cache(int positions, std::vector<float> rotary) const;
  // `out` is [outputs][vocabulary].
  void logits(Cache& cache, Pass pass, float* out);
  std::vector<Candidate> choose(Cache& cache, Pass pass, const Sampling& sampling);

 private:
  struct Linear {
    std::array<std::shared_ptr<Matrix>, 2> matrices;  // with the adapter off, and on
    bool add;
    int next = -1;  // the step of the following product
  };
  struct Narrow {
    int margin;
  };
  struct Step {
    int from, to;
    std::variant<Linear, Attention, ShortConv, Narrow> operation;
  };

  void record(Step step, int from_width, int to_width);
  void check(const Cache& cache, const Pass& pass) const;
  void embed(const std::vector<int>& ids);
  void keep_rows(const Step& step, int margin, Span& span, std::vector<int>& outputs);
  const Rows& run(Cache& cache, Pass& pass);

  const Kernels& kernels_;
  const Embedding embedding_;
  const int head_dim_;
  std::vector<Step> steps_;
  std::array<int, kRegisters> widths_{};  // as of the last step recorded
  int last_linear_ = -1;
  bool only_outputs_ = false;  // the rows are no longer a run of positions
  int logits_ = -1;
  std::vector<int> banned_ids_;

  std::mutex running_;
  std::array<Rows, kRegisters> registers_;
  Workspace work_;
};

}  // namespace lfm2
