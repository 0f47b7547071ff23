#include "program.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <stdexcept>

namespace lfm2 {
namespace {

bool all_within(const std::vector<int>& values, int low, int high) {
  return std::all_of(values.begin(), values.end(), [&](int value) { return low <= value && value < high; });
}

}  // namespace

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

Program::Program(const Kernels& kernels, int threads, Embedding embedding, int head_dim)
    : kernels_(kernels), embedding_(embedding), head_dim_(head_dim), work_(std::max(threads, 1)) {
  widths_[0] = embedding.width;
}

void Program::record(Step step, int from_width, int to_width) {
  require(logits_ < 0, "the program is finished");
  require(all_within({step.from, step.to}, 0, kRegisters) && step.from != step.to, "a step needs two registers");
  require(from_width > 0 && widths_[step.from] == from_width, "the input register has another width");
  widths_[step.to] = to_width;
  steps_.push_back(std::move(step));
}

void Program::linear(int from, int to, std::shared_ptr<Matrix> plain, std::shared_ptr<Matrix> adapted, bool add) {
  require(plain && adapted && plain->inputs == adapted->inputs && plain->outputs == adapted->outputs &&
              plain->gated == adapted->gated,
          "the adapted matrix must have the plain one's shape");
  const int width = plain->gated ? plain->outputs / 2 : plain->outputs;
  require(!add || (!plain->gated && widths_.at(to) == width), "the residual has another width");
  record({from, to, Linear{{plain, adapted}, add}}, plain->inputs, width);
  const int step = static_cast<int>(steps_.size()) - 1;
  if (last_linear_ >= 0) std::get<Linear>(steps_[last_linear_].operation).next = step;
  last_linear_ = step;
}

void Program::attention(int from, int to, Attention spec) {
  require(!only_outputs_, "attention needs a run of positions");
  require(spec.heads > 0 && spec.kv_heads > 0 && spec.heads % spec.kv_heads == 0, "key heads must divide the heads");
  require(spec.head_dim == head_dim_ && head_dim_ % 2 == 0, "the head size must be even, and the rotary table's");
  for (const auto* gain : {&spec.query_gain, &spec.key_gain}) {
    require(gain->empty() || gain->size() == size_t(spec.head_dim), "a gain needs one value per value of a head");
  }
  record({from, to, spec}, (spec.heads + 2 * spec.kv_heads) * spec.head_dim, spec.heads * spec.head_dim);
}

void Program::short_conv(int from, int to, ShortConv spec) {
  require(!only_outputs_, "a convolution needs a run of positions");
  require(spec.taps.size() == size_t(3) * spec.channels, "a convolution needs three taps per channel");
  record({from, to, spec}, 3 * spec.channels, spec.channels);
}

void Program::narrow(int residual, int other, int margin) {
  require(margin >= 0 && widths_.at(other) > 0, "narrowing needs a margin and two filled registers");
  record({residual, other, Narrow{margin}}, widths_.at(residual), widths_[other]);
  only_outputs_ |= margin == 0;
  for (int index = 0; index < kRegisters; ++index) {
    if (index != residual && index != other) widths_[index] = 0;
  }
}

void Program::finish(int logits, std::vector<int> banned_ids) {
  require(only_outputs_ && widths_.at(logits) > 0, "the logits must be those of the output rows");
  require(all_within(banned_ids, 0, widths_[logits]), "a banned id is outside the vocabulary");
  logits_ = logits;
  banned_ids_ = std::move(banned_ids);
}

int Program::vocabulary() const {
  require(logits_ >= 0, "the program is not finished");
  return widths_[logits_];
}

Cache Program::new_cache(int positions, std::vector<float> rotary) const {
  require(logits_ >= 0, "the program is not finished");
  require(positions > 0 && positions % kKeyBlock == 0, "a cache holds whole blocks of keys");
  require(rotary.size() == size_t(positions) * (head_dim_ + 1), "the rotary table must cover the cache");
  Cache cache(this, positions, std::move(rotary), steps_.size());
  for (size_t index = 0; index < steps_.size(); ++index) {
    if (const auto* attention = std::get_if<Attention>(&steps_[index].operation)) {
      cache.states[index].reserve(positions * attention->cached_per_position());
    } else if (const auto* conv = std::get_if<ShortConv>(&steps_[index].operation)) {
      cache.states[index].reserve(positions * conv->cached_per_position());
    }
  }
  return cache;
}

void Program::check(const Cache& cache, const Pass& pass) const {
  const int64_t rows = pass.ids.size();
  require(cache.program == this, "the cache belongs to another program");
  require(rows > 0 && pass.start >= 0 && pass.start + rows <= cache.positions, "the rows must lie within the cache");
  require(all_within(pass.ids, 0, embedding_.rows), "a token id is outside the embedding table");
  require(pass.sees.size() == pass.ids.size() && all_within(pass.sees, 1, cache.positions + 1),
          "each row must see some of the cache");
  require(all_within(pass.outputs, 0, rows) &&
              std::adjacent_find(pass.outputs.begin(), pass.outputs.end(), std::greater_equal()) == pass.outputs.end(),
          "outputs must be rows of the pass, rising");
}

void Program::embed(const std::vector<int>& ids) {
  const size_t width = embedding_.width;
  registers_[0].resize(ids.size(), width);
  for (size_t row = 0; row < ids.size(); ++row) {
    float* out = registers_[0][row];
    if (!embedding_.bfloat16) {
      std::copy_n(static_cast<const float*>(embedding_.table) + ids[row] * width, width, out);
      continue;
    }
    const uint16_t* halves = static_cast<const uint16_t*>(embedding_.table) + ids[row] * width;
    for (size_t at = 0; at < width; ++at) {
      const uint32_t bits = uint32_t{halves[at]} << 16;
      std::memcpy(out + at, &bits, sizeof bits);
    }
  }
}

// Moves the rows that still matter to the front, and renumbers `outputs` to match.
void Program::keep_rows(const Step& step, int margin, Span& span, std::vector<int>& outputs) {
  const bool run_of_rows = margin > 0 && !outputs.empty();
  const int first = run_of_rows ? std::max(outputs.front() - margin, 0) : 0;
  const int count = run_of_rows ? std::min(outputs.back() + 1 + margin, span.count) - first : outputs.size();
  for (const Rows* rows : {&registers_[step.from], &registers_[step.to]}) {
    for (int row = 0; row < count; ++row) {
      const int source = run_of_rows ? first + row : outputs[row];
      if (source != row) std::copy_n((*rows)[source], rows->width, (*rows)[row]);
    }
  }
  for (size_t index = 0; index < outputs.size(); ++index) outputs[index] = run_of_rows ? outputs[index] - first : index;
  span = {span.start + first, count, span.sees + first};
}

const Rows& Program::run(Cache& cache, Pass& pass) {
  check(cache, pass);
  embed(pass.ids);
  Span span{pass.start, static_cast<int>(pass.ids.size()), pass.sees.data()};
  for (size_t index = 0; index < steps_.size() && span.count; ++index) {
    const Step& step = steps_[index];
    const Rows& from = registers_[step.from];
    Rows& to = registers_[step.to];
    const State state{cache.states[index].data(), cache.positions, cache.rotary.data()};
    if (const auto* linear = std::get_if<Linear>(&step.operation)) {
      const Matrix& matrix = *linear->matrices[pass.adapter];
      const Matrix* next =
          linear->next < 0 ? nullptr : std::get<Linear>(steps_[linear->next].operation).matrices[pass.adapter].get();
      if (!linear->add) to.resize(span.count, matrix.gated ? matrix.outputs / 2 : matrix.outputs);
      kernels_.linear(matrix, next, from, span.count, linear->add, to, work_);
    } else if (const auto* attention = std::get_if<Attention>(&step.operation)) {
      to.resize(span.count, attention->heads * attention->head_dim);
      kernels_.attention(*attention, from, span, state, to, work_);
    } else if (const auto* conv = std::get_if<ShortConv>(&step.operation)) {
      to.resize(span.count, conv->channels);
      kernels_.short_conv(*conv, from, span, state, to, work_);
    } else {
      keep_rows(step, std::get<Narrow>(step.operation).margin, span, pass.outputs);
    }
  }
  const Rows& logits = registers_[logits_];
  for (int row = 0; row < span.count; ++row) {
    for (const int id : banned_ids_) logits[row][id] = -std::numeric_limits<float>::infinity();
  }
  return logits;
}

void Program::logits(Cache& cache, Pass pass, float* out) {
  std::lock_guard lock(running_);
  const Rows& logits = run(cache, pass);
  for (size_t row = 0; row < pass.outputs.size(); ++row) out = std::copy_n(logits[row], logits.width, out);
}

std::vector<Candidate> Program::choose(Cache& cache, Pass pass, const Sampling& sampling) {
  const size_t rows = pass.outputs.size();
  require(0 <= sampling.alternatives && sampling.alternatives <= vocabulary(), "too many alternatives");
  require(!(sampling.temperature > 0) || sampling.uniforms.size() == rows, "sampling needs a uniform per output");
  std::lock_guard lock(running_);
  const Rows& logits = run(cache, pass);
  std::vector<Candidate> candidates(rows * (1 + sampling.alternatives));
  if (rows) kernels_.choose(logits, rows, sampling, candidates.data(), work_);
  for (const Candidate& candidate : candidates) {
    if (std::isnan(candidate.logprob)) throw std::runtime_error("the network's logits are not finite");
  }
  return candidates;
}

}  // namespace lfm2
