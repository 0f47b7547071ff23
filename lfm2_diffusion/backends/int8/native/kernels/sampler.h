// From logits to tokens, so that a vocabulary's worth of floats per row never reaches Python.

// The `count` largest logits, falling. Of equal ones the lower id comes first.
void find_likeliest(const float* logits, int vocab_size, Candidate* best, int count) {
  std::fill_n(best, count, Candidate{0, -kInfinity});
  for (int at = 0; at < vocab_size; at += kLanes) {
    if (!any_above(load(logits + at), splat(best[count - 1].logprob))) continue;
    for (int id = at; id < at + kLanes; ++id) {
      int rank = count;
      for (; rank > 0 && logits[id] > best[rank - 1].logprob; --rank) {
        if (rank < count) best[rank] = best[rank - 1];
      }
      if (rank < count) best[rank] = {id, logits[id]};
    }
  }
}

// Writes exp((logit - most) / temperature) and returns the sum.
float weigh(const float* logits, int vocab_size, float most, float temperature, float* weights) {
  Floats sum = splat(0);
  for (int at = 0; at < vocab_size; at += kLanes) {
    const Floats below = load(logits + at) - splat(most);
    const Floats weight = exp(temperature == 1 ? below : below / splat(temperature));
    store(weights + at, weight);
    sum += weight;
  }
  return sum_of(sum);
}

// The sum of the weights from `least` up. Summed in short runs, so that small weights are not lost.
double mass_from(const float* weights, int count, float least) {
  constexpr int kSummed = 1024;
  double mass = 0;
  for (int run = 0; run < count; run += kSummed) {
    Floats sum = splat(0);
    for (int at = run; at < std::min(run + kSummed, count); at += kLanes) {
      const Floats weight = load(weights + at);
      sum += zero_where_below(weight, weight, splat(least));
    }
    mass += sum_of(sum);
  }
  return mass;
}

// The largest weight that leaves `enough` of them from it up. Positive floats are ordered as their bits are, so this
// finds it bit by bit, without sorting.
template <typename Enough>
float edge_where(const Enough& enough) {
  uint32_t bits = 0;
  float edge = 0;
  for (uint32_t bit = 1u << 29; bit; bit >>= 1) {
    const uint32_t trial_bits = bits | bit;
    float trial;
    std::memcpy(&trial, &trial_bits, sizeof trial);
    if (trial <= 1 && enough(trial)) bits = trial_bits, edge = trial;
  }
  return edge;
}

// Zeroes the weights that `top_k` and `min_p` rule out. Ties at an edge stay.
void narrow_weights(const Draw& draw, int vocab_size, float* weights) {
  const auto has_top_k = [&](float least) {
    Floats count = splat(0);
    for (int at = 0; at < vocab_size; at += kLanes)
      count += zero_where_below(splat(1), load(weights + at), splat(least));
    return sum_of(count) >= draw.top_k;
  };
  const Floats edge = splat(std::max(draw.min_p, draw.top_k > 0 ? edge_where(has_top_k) : 0));
  for (int at = 0; at < vocab_size; at += kLanes) {
    const Floats weight = load(weights + at);
    store(weights + at, zero_where_below(weight, weight, edge));
  }
}

// `weights` are at temperature 1, and add up to `sum`.
float entropy_of(const float* logits, const float* weights, int vocab_size, float most, float sum) {
  Floats surprise = splat(0);
  for (int at = 0; at < vocab_size; at += kLanes) {
    surprise = fma(load(weights + at), min(splat(most) - load(logits + at), splat(100)), surprise);
  }
  return sum_of(surprise) / sum + std::log(sum);
}

// The least weight within `top_p`.
float nucleus_edge(const float* weights, int vocab_size, float top_p) {
  if (top_p >= 1) return 0;
  const double wanted = top_p * mass_from(weights, vocab_size, 0);
  return edge_where([&](float least) { return mass_from(weights, vocab_size, least) >= wanted; });
}

// Cuts the cumulative distribution, in the order of ids, at `uniform`. Returns -1 if rounding leaves the cut beyond it.
int cut_distribution(const float* weights, int vocab_size, float edge, double uniform) {
  double left = uniform * mass_from(weights, vocab_size, edge);
  for (int id = 0; id < vocab_size; ++id) {
    if (weights[id] >= edge && (left -= weights[id]) < 0) return id;
  }
  return -1;
}

// `weights` is room for a row.
void sample_one(const Draw& draw, int vocab_size, float* weights) {
  const float* logits = draw.logits;
  Candidate *chosen = draw.out, *listed = chosen + 1;
  for (const int id : *draw.logprob_token_ids) *listed++ = {id, logits[id]};
  Candidate *best = draw.top_logprobs ? listed : chosen, *last = listed + draw.top_logprobs;
  pad_with_minus_infinity(draw.logits, vocab_size);
  find_likeliest(logits, vocab_size, best, std::max(draw.top_logprobs, 1));
  *chosen = *best;
  const float most = best->logprob, sum = weigh(logits, vocab_size, most, 1, weights), log_sum = std::log(sum);
  *last = {-1, draw.entropy ? entropy_of(logits, weights, vocab_size, most, sum) : 0};
  float edge = 0;
  if (draw.temperature > 0) {
    weigh(logits, vocab_size, most, draw.temperature, weights);
    if (draw.top_k > 0 || draw.min_p > 0) narrow_weights(draw, vocab_size, weights);
    edge = nucleus_edge(weights, vocab_size, draw.top_p);
  }
  const bool could_draw = draw.draft >= 0 && weights[draw.draft] > 0 && weights[draw.draft] >= edge;
  if (draw.scored >= 0) {
    *chosen = {draw.scored, logits[draw.scored]};
  } else if (could_draw && logits[draw.draft] - most >= std::log(draw.tolerance)) {
    *chosen = {draw.draft, logits[draw.draft]};
  } else if (draw.temperature > 0) {
    const int id = cut_distribution(weights, vocab_size, edge, draw.uniform);
    if (id >= 0) *chosen = {id, logits[id]};
  }
  for (Candidate* one = chosen; one < last; ++one) one->logprob = one->logprob - most - log_sum;
}

void sample(const std::vector<Draw>& draws, int vocab_size, Workspace& work) {
  work.scratch.resize(work.pool.threads(), vocab_size);
  work.pool.for_each(draws.size(),
                     [&](int item, int thread) { sample_one(draws[item], vocab_size, work.scratch[thread]); });
}
