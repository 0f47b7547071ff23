#include "program.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <numeric>
#include <set>
#include <stdexcept>
#include <unordered_map>

namespace lfm2 {
namespace {

constexpr size_t kKeptRows = 512;  // the registers of a larger batch go back to the system

bool all_within(const std::vector<int>& values, int low, int high) {
  return std::all_of(values.begin(), values.end(), [&](int value) { return low <= value && value < high; });
}

bool all_within(const Bias& bias, int low, int high) {
  return std::all_of(bias.begin(), bias.end(), [&](const auto& one) { return low <= one.first && one.first < high; });
}

void rule_out(const std::string& bitmask, float* logits, int vocab_size) {
  for (int first = 0; !bitmask.empty() && first < vocab_size; first += 8) {
    const uint8_t bits = bitmask[first / 8];
    for (int bit = 0; bits != 0xFF && bit < std::min(8, vocab_size - first); ++bit) {
      if (!(bits >> bit & 1)) logits[first + bit] = -std::numeric_limits<float>::infinity();
    }
  }
}

// Even a suppressed one stays possible, so that there is a distribution.
void keep_only(const std::vector<int>& ids, float* logits, int vocab_size) {
  std::vector<float> kept;
  for (const int id : ids) kept.push_back(std::max(logits[id], -1e30f));
  std::fill_n(logits, vocab_size, -std::numeric_limits<float>::infinity());
  for (size_t at = 0; at < ids.size(); ++at) logits[ids[at]] = kept[at];
}

void penalize(const Penalties& penalties, size_t output, float* logits) {
  for (const auto& [id, change] : penalties.bias) logits[id] += change;
  std::unordered_map<int, int> counts;  // in the answer
  for (const int id : penalties.prompt_ids) counts[id];
  for (const int id : penalties.answer_ids) ++counts[id];
  for (const int id : penalties.drafted[output]) ++counts[id];
  for (const auto& [id, count] : counts) {
    logits[id] = logits[id] > 0 ? logits[id] / penalties.repetition : logits[id] * penalties.repetition;
    if (count) logits[id] -= penalties.frequency * count + penalties.presence;
  }
}

void check_penalties(const Penalties& penalties, size_t outputs, int vocab_size) {
  require(penalties.drafted.size() == outputs, "drafts must be given for each output");
  bool within = all_within(penalties.prompt_ids, 0, vocab_size) && all_within(penalties.answer_ids, 0, vocab_size);
  for (const auto& ids : penalties.drafted) within &= all_within(ids, 0, vocab_size);
  require(within && all_within(penalties.bias, 0, vocab_size), "a penalised id is outside the vocabulary");
}

void normalize(const EmbeddingNorm& norm, float* row) {
  const size_t width = norm.weight.size();
  const float mean = norm.centred ? std::reduce(row, row + width) / width : 0;
  for (size_t at = 0; at < width; ++at) row[at] -= mean;
  const float factor = 1 / std::sqrt(std::transform_reduce(row, row + width, row, 0.0f) / width + norm.eps);
  for (size_t at = 0; at < width; ++at) row[at] *= factor * norm.weight[at];
}

}  // namespace

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

Program::Program(const Kernels& kernels, int threads, Embedding embedding, int head_dim)
    : kernels_(kernels), embedding_(embedding), head_dim_(head_dim), work_(std::max(threads, 1)) {
  widths_[0] = embedding.width;
}

void Program::record(Step step, int from_width, int to_width, size_t cached) {
  require(logits_ < 0, "the program is finished");
  require(all_within(std::vector{step.from, step.to}, 0, kRegisters) && step.from != step.to, "a step needs two registers");
  require(from_width > 0 && widths_[step.from] == from_width, "the input register has another width");
  widths_[step.to] = to_width;
  step.cached_before = cached_per_position_;
  cached_per_position_ += cached;
  steps_.push_back(std::move(step));
}

void Program::norm_embeddings(EmbeddingNorm norm) {
  require(steps_.empty() && norm.weight.size() == size_t(embedding_.width), "the embeddings' norm must fit, and be first");
  embedding_norm_ = std::move(norm);
}

void Program::linear(int from, int to, std::shared_ptr<Matrix> matrix, std::shared_ptr<Adapter> adapter, bool add) {
  require(matrix != nullptr, "a product needs a matrix");
  require(!adapter || (adapter->down.inputs == matrix->inputs && adapter->firsts.size() == size_t(2) * matrix->panels),
          "the adapter must have its matrix's shape");
  const int width = matrix->gated ? matrix->outputs / 2 : matrix->outputs;
  require(!add || (!matrix->gated && widths_.at(to) == width), "the residual has another width");
  record({from, to, Linear{matrix, adapter, add}}, matrix->inputs, width);
  if (kernels_.limit_runs) {  // the adapter reads the same quantised rows
    matrix->run_limits.resize(matrix->depth / kRun * 2, std::numeric_limits<int>::max());
    kernels_.limit_runs(*matrix, matrix->run_limits);
    if (adapter) kernels_.limit_runs(adapter->down, matrix->run_limits);
  }
  const int step = static_cast<int>(steps_.size()) - 1;
  if (last_linear_ >= 0) std::get<Linear>(steps_[last_linear_].operation).next = step;
  last_linear_ = step;
}

void Program::attention(int from, int to, Attention spec) {
  require(!only_outputs_, "attention needs a run of positions");
  require(spec.heads > 0 && spec.kv_heads > 0 && spec.heads % spec.kv_heads == 0, "key heads must divide the heads");
  require(spec.head_dim == head_dim_ && head_dim_ % 2 == 0, "the head size must be even, and the rotary table's");
  for (const auto* weight : {&spec.query_weight, &spec.key_weight}) {
    require(weight->empty() || weight->size() == size_t(spec.head_dim), "a gain needs one value per value of a head");
  }
  require(spec.rotary >= 0 && spec.window >= 0, "a rotary table and a window must not be negative");
  rotary_tables_ = std::max(rotary_tables_, spec.rotary + 1);
  slides_ |= spec.window > 0;
  record({from, to, spec}, (spec.heads + 2 * spec.kv_heads) * spec.head_dim, spec.heads * spec.head_dim,
         spec.cached_per_position());
}

void Program::short_conv(int from, int to, ShortConv spec) {
  require(!only_outputs_, "a convolution needs a run of positions");
  require(spec.taps.size() == size_t(3) * spec.channels, "a convolution needs three taps per channel");
  record({from, to, spec}, 3 * spec.channels, spec.channels, spec.cached_per_position());
}

void Program::narrow(int residual, int other, int margin) {
  require(margin >= 0 && widths_.at(other) > 0, "narrowing needs a margin and two filled registers");
  record({residual, other, Narrow{margin}}, widths_.at(residual), widths_[other]);
  only_outputs_ |= margin == 0;
  for (int index = 0; index < kRegisters; ++index) {
    if (index != residual && index != other) widths_[index] = 0;
  }
}

void Program::finish(int logits, std::vector<int> suppress_tokens) {
  require(only_outputs_ && widths_.at(logits) > 0, "the logits must be those of the output rows");
  require(all_within(suppress_tokens, 0, widths_[logits]), "a banned id is outside the vocabulary");
  logits_ = logits;
  suppress_tokens_ = std::move(suppress_tokens);
}

int Program::vocab_size() const {
  require(logits_ >= 0, "the program is not finished");
  return widths_[logits_];
}

Cache Program::new_cache(int positions, std::vector<float> rotary) const {
  require(logits_ >= 0, "the program is not finished");
  require(positions > 0 && positions % kKeyBlock == 0, "a cache holds whole blocks of keys");
  require(rotary.size() >= size_t(rotary_tables_) * positions * (head_dim_ + 1), "the rotary tables must cover the cache");
  Cache cache{this, positions, std::move(rotary), {}};
  cache.states.reserve(positions * cached_per_position_);
  return cache;
}

void Program::copy_cache(const Cache& source, Cache& target, int length) const {
  require(source.program == this && target.program == this && &source != &target, "a copy needs two of our caches");
  require(0 <= length && length <= std::min(source.positions, target.positions), "a copy must lie within both caches");
  for (const Step& step : steps_) {
    const float* from = source.states.data() + step.cached_before * source.positions;
    float* to = target.states.data() + step.cached_before * target.positions;
    if (const auto* spec = std::get_if<Attention>(&step.operation)) {
      for (int head = 0; head < spec->kv_heads; ++head) {
        const auto sources = spec->parts(head, source.positions), targets = spec->parts(head, target.positions);
        for (size_t part = 0; part < sources.size(); ++part) {
          const size_t words = size_t(round_up(length, kKeyBlock)) * sources[part].per_position;
          std::memcpy(to + targets[part].start, from + sources[part].start, words * sizeof *from);
        }
      }
    } else if (const auto* conv = std::get_if<ShortConv>(&step.operation)) {
      std::copy_n(from, length * conv->cached_per_position(), to);
    }
  }
}

void Program::check(const Pass& pass) const {
  require(pass.cache && pass.cache->program == this, "the cache belongs to another program");
  const int64_t rows = pass.ids.size(), positions = pass.cache->positions;
  require(rows > 0 && pass.start >= 0 && pass.start + rows <= positions, "the rows must lie within the cache");
  require(all_within(pass.ids, 0, embedding_.rows), "a token id is outside the embedding table");
  require(pass.kv_end.size() == pass.ids.size() && all_within(pass.kv_end, 1, positions + 1),
          "each row must see some of the cache");
  require(all_within(pass.outputs, 0, rows) &&
              std::adjacent_find(pass.outputs.begin(), pass.outputs.end(), std::greater_equal()) == pass.outputs.end(),
          "outputs must be rows of the pass, rising");
  require(pass.kv_skip.size() == pass.ids.size() && pass.use_lora.size() == pass.ids.size(),
          "skips and the adapter must be given for each row");
  for (int row = 0; row < rows; ++row) {
    const Skip skip = pass.kv_skip[row];
    require(0 <= skip.start && skip.start <= skip.stop && skip.stop <= pass.start + row && skip.stop < pass.kv_end[row],
            "a skip must lie before its row");
    require(!slides_ || pass.start + row < pass.kv_end[row], "a row in a window must see itself");
  }
  const Sampling& sampling = pass.sampling;
  require(0 <= sampling.top_logprobs && sampling.top_logprobs <= vocab_size(), "alternatives must fit the vocabulary");
  require(!(sampling.temperature > 0) || sampling.uniforms.size() == pass.outputs.size(),
          "each output must have a uniform");
  require(sampling.scored.size() == pass.outputs.size() && all_within(sampling.scored, -1, vocab_size()),
          "a given id is outside the vocabulary");
  require(sampling.drafts.size() == pass.outputs.size() && all_within(sampling.drafts, -1, vocab_size()),
          "a draft is outside the vocabulary");
  require(sampling.bitmasks.size() == pass.outputs.size(), "the allowed ids must be given for each output");
  for (const std::string& bits : sampling.bitmasks) {
    require(bits.empty() || bits.size() * 8 >= size_t(vocab_size()), "the allowed ids must cover the vocabulary");
  }
  require(all_within(sampling.logprob_token_ids, 0, vocab_size()), "a watched id is outside the vocabulary");
  require(sampling.biases.size() == pass.outputs.size(), "a bias must be given for each output");
  for (const Bias& bias : sampling.biases) {
    require(all_within(bias, 0, vocab_size()), "a biased id is outside the vocabulary");
  }
  if (sampling.penalties) check_penalties(*sampling.penalties, pass.outputs.size(), vocab_size());
}

void Program::embed(const std::vector<int>& ids, int first) const {
  const size_t width = embedding_.width;
  for (size_t row = 0; row < ids.size(); ++row) {
    float* out = registers_[0][first + row];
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

void Program::multiply(const Step& step, int rows) {
  const auto& [matrix, adapter, add, next] = std::get<Linear>(step.operation);
  const bool adapts = std::any_of(use_lora_.begin(), use_lora_.begin() + rows, [](uint8_t on) { return on; });
  const Matrix* following = next < 0 ? nullptr : std::get<Linear>(steps_[next].operation).matrix.get();
  if (!add) registers_[step.to].resize(rows, matrix->gated ? matrix->outputs / 2 : matrix->outputs);
  kernels_.linear({*matrix, adapts ? adapter.get() : nullptr, use_lora_.data(), following, add}, registers_[step.from],
                  rows, registers_[step.to], work_);
}

// Moves the rows that still matter to the front, renumbers the outputs to match, and returns how many there are.
int Program::keep_rows(const Step& step, int margin, std::vector<Pass>& passes) {
  int kept = 0;
  for (size_t index = 0; index < passes.size(); ++index) {
    Span& span = spans_[index];
    std::vector<int>& outputs = passes[index].outputs;
    const bool run_of_rows = margin > 0 && !outputs.empty();
    const int first = run_of_rows ? std::max(outputs.front() - margin, 0) : 0;
    const int count = run_of_rows ? std::min(outputs.back() + 1 + margin, span.count) - first : outputs.size();
    for (int row = 0; row < count; ++row) {
      const int source = span.first + (run_of_rows ? first + row : outputs[row]), target = kept + row;
      if (source == target) continue;
      use_lora_[target] = use_lora_[source];
      for (const Rows* rows : {&registers_[step.from], &registers_[step.to]}) {
        std::copy_n((*rows)[source], rows->width, (*rows)[target]);
      }
    }
    for (size_t at = 0; at < outputs.size(); ++at) outputs[at] = run_of_rows ? outputs[at] - first : at;
    span = {kept, count, span.start + first, span.kv_end + first, span.kv_skip + first, {}};
    kept += count;
  }
  return kept;
}

// Leaves the logits of every pass's outputs in their register, one pass after another.
void Program::forward(std::vector<Pass>& passes) {
  int rows = 0;
  spans_.clear();
  use_lora_.clear();
  for (const Pass& pass : passes) {
    spans_.push_back({rows, int(pass.ids.size()), pass.start, pass.kv_end.data(), pass.kv_skip.data(), {}});
    use_lora_.insert(use_lora_.end(), pass.use_lora.begin(), pass.use_lora.end());
    rows += pass.ids.size();
  }
  registers_[0].resize(rows, embedding_.width);
  for (size_t index = 0; index < passes.size(); ++index) embed(passes[index].ids, spans_[index].first);
  for (int row = 0; row < rows && !embedding_norm_.weight.empty(); ++row) normalize(embedding_norm_, registers_[0][row]);

  for (auto step = steps_.begin(); step != steps_.end() && rows; ++step) {
    const auto* attention = std::get_if<Attention>(&step->operation);
    const size_t rotary = attention ? attention->rotary : 0;
    for (size_t index = 0; index < passes.size(); ++index) {
      const Cache& cache = *passes[index].cache;
      spans_[index].state = {cache.states.data() + step->cached_before * cache.positions, cache.positions,
                             cache.rotary.data() + rotary * cache.positions * (head_dim_ + 1)};
    }
    const Rows& from = registers_[step->from];
    Rows& to = registers_[step->to];
    if (attention) {
      to.resize(rows, attention->heads * attention->head_dim);
      kernels_.attention(*attention, from, spans_, to, work_);
    } else if (const auto* conv = std::get_if<ShortConv>(&step->operation)) {
      to.resize(rows, conv->channels);
      kernels_.short_conv(*conv, from, spans_, to, work_);
    } else if (const auto* narrow = std::get_if<Narrow>(&step->operation)) {
      rows = keep_rows(*step, narrow->margin, passes);
    } else {
      multiply(*step, rows);
    }
  }
}

std::vector<std::vector<Candidate>> Program::run(std::vector<Pass> passes) {
  std::set<const Cache*> caches;
  for (Pass& pass : passes) {
    if (pass.kv_skip.empty()) pass.kv_skip.resize(pass.ids.size());
    if (pass.use_lora.empty()) pass.use_lora.resize(pass.ids.size());
    if (pass.sampling.scored.empty()) pass.sampling.scored.resize(pass.outputs.size(), -1);
    if (pass.sampling.drafts.empty()) pass.sampling.drafts.resize(pass.outputs.size(), -1);
    if (pass.sampling.bitmasks.empty()) pass.sampling.bitmasks.resize(pass.outputs.size());
    if (pass.sampling.biases.empty()) pass.sampling.biases.resize(pass.outputs.size());
    if (auto& penalties = pass.sampling.penalties; penalties && penalties->drafted.empty()) {
      penalties->drafted.resize(pass.outputs.size());
    }
    check(pass);
    require(caches.insert(pass.cache).second, "each pass of a batch must have a cache of its own");
  }
  std::lock_guard lock(running_);
  forward(passes);

  std::vector<std::vector<Candidate>> chosen(passes.size());
  std::vector<Draw> draws;
  for (size_t index = 0; index < passes.size(); ++index) {
    const Pass& pass = passes[index];
    const Sampling& sampling = pass.sampling;
    const size_t each = sampling.logprob_token_ids.size() + sampling.top_logprobs + 2;
    if (!pass.logits) chosen[index].resize(pass.outputs.size() * each);
    for (size_t output = 0; output < pass.outputs.size(); ++output) {
      float* logits = registers_[logits_][spans_[index].first + output];
      if (sampling.scored[output] < 0) {  // a row that scores a token samples none
        for (const int id : suppress_tokens_) logits[id] = -std::numeric_limits<float>::infinity();
      }
      if (sampling.penalties) penalize(*sampling.penalties, output, logits);
      for (const auto& [id, change] : sampling.biases[output]) logits[id] += change;
      if (sampling.constrained) keep_only(sampling.logprob_token_ids, logits, vocab_size());
      rule_out(sampling.bitmasks[output], logits, vocab_size());
      if (pass.logits) {
        std::copy_n(logits, vocab_size(), pass.logits + output * vocab_size());
      } else {
        draws.push_back({logits, sampling.temperature, sampling.top_p, sampling.min_p, sampling.top_k, sampling.entropy,
                         sampling.temperature > 0 ? sampling.uniforms[output] : 0, sampling.scored[output],
                         sampling.drafts[output], sampling.tolerance, &sampling.logprob_token_ids,
                         sampling.top_logprobs, &chosen[index][output * each]});
      }
    }
  }
  if (!draws.empty()) kernels_.sample(draws, vocab_size(), work_);
  for (const Draw& draw : draws) {
    if (std::isnan(draw.out->logprob)) throw std::runtime_error("the network's logits are not finite");
  }
  if (use_lora_.size() > kKeptRows) registers_ = {};
  return chosen;
}

}  // namespace lfm2
