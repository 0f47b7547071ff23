// Runs every kernel that this CPU has on the same numbers, without Python, and
// prints a line of JSON for each.
#include <cmath>
#include <cstdio>
#include <deque>

#include "program.h"

using namespace lfm2;

#ifdef LFM2_VNNI_ENCODING
namespace lfm2 {
extern const Kernels kAvxVnni;
}
#endif

namespace {

constexpr int kWidth = 72, kVocabulary = 203, kHeadDim = 18, kRows = 29,
              kPositions = 64;

// The same on every system, as the standard distributions are not.
struct Numbers {
  uint32_t state = 1;
  std::deque<std::vector<uint8_t>> bytes;
  std::deque<std::vector<float>> scales;
  std::deque<std::vector<uint16_t>> halves;

  uint32_t next() { return (state = state * 1664525 + 1013904223) >> 8; }
  std::vector<float> floats(int count, float middle, float spread) {
    std::vector<float> values(count);
    for (float &value : values)
      value = middle + spread * (next() / 8388608.0f - 1);
    return values;
  }
  std::shared_ptr<Matrix> matrix(int inputs, int outputs, float eps,
                                 bool gated = false, bool biased = false) {
    const int depth = round_up(inputs, kGroup),
              panels = ceil_div(outputs, kPanel);
    for (uint8_t &byte : bytes.emplace_back(panels * kPanel * depth))
      byte = next() % 3 ? next() >> 8 : next() % 2 * 255;
    scales.push_back(floats(panels * kPanel, 1e-3f, 5e-4f));
    return std::make_shared<Matrix>(
        Matrix{bytes.back().data(),
               scales.back().data(),
               floats(depth, 1, 0.3f),
               {3, inputs - 1},
               floats(2 * panels * kPanel, 0, 0.1f),
               floats(biased * panels * kPanel, 0, 1),
               inputs,
               outputs,
               depth,
               panels,
               eps,
               gated});
  }
  std::shared_ptr<Adapter> adapter(const Matrix &beside) {
    for (uint16_t &half : halves.emplace_back(beside.panels * 3 * kPanel))
      half = 0x3D00 + next() % 256;
    return std::make_shared<Adapter>(Adapter{
        *matrix(beside.inputs, 5, beside.norm_eps), halves.back().data(),
        std::vector<int>(2 * beside.panels, 1), 3});
  }
};

void print(const char *name, const std::vector<float> &values) {
  std::printf(", \"%s\": [", name);
  for (size_t at = 0; at < values.size(); ++at)
    std::printf("%s%.9g", at ? ", " : "", values[at]);
  std::printf("]");
}

Pass causal(Cache &cache, int start, int rows, float *logits) {
  Pass pass{&cache, {}, start, {}, {}, {}, {}, {}, logits};
  for (int row = 0; row < rows; ++row) {
    pass.ids.push_back(start + row);
    pass.kv_end.push_back(start + row + 1);
    pass.outputs.push_back(row);
    pass.use_lora.push_back((start + row) % 2);
  }
  return pass;
}

Cache cache_for(const Program &program) {
  std::vector<float> rotary;
  for (int position = 0; position < kPositions; ++position) {
    for (int at = 0; at < kHeadDim; ++at)
      rotary.push_back(std::sin(position / (1.0 + at % 9) + (at < 9) * M_PI_2));
    rotary.push_back(1);
  }
  return program.new_cache(kPositions, rotary);
}

// One product, in every size of tile. Without a norm, no float sum depends on
// the width of a vector.
std::vector<float> products(const Kernels &kernels) {
  Numbers numbers;
  const std::vector<float> table = numbers.floats(kVocabulary * kWidth, 0, 1);
  Program program(kernels, 2, {table.data(), kVocabulary, kWidth, false},
                  kHeadDim);
  program.linear(0, 1, numbers.matrix(kWidth, 45, -1), nullptr, false);
  program.narrow(0, 1, 0);
  program.finish(1, {});
  Cache cache = cache_for(program);
  std::vector<float> all;
  for (int rows = 1; rows <= 13; ++rows) {
    all.resize(all.size() + rows * 45);
    program.run({causal(cache, 0, rows, &*(all.end() - rows * 45))});
  }
  return all;
}

void network(const Kernels &kernels) {
  Numbers numbers;
  const std::vector<float> table = numbers.floats(kVocabulary * kWidth, 0, 1);
  Program program(kernels, 2, {table.data(), kVocabulary, kWidth, false},
                  kHeadDim);
  const auto qkv = numbers.matrix(kWidth, 8 * kHeadDim, 1e-5f, false, true);
  program.linear(0, 1, qkv, numbers.adapter(*qkv), false);
  program.attention(1, 2,
                    {4, 2, kHeadDim, numbers.floats(kHeadDim, 1, 0.3f),
                     numbers.floats(kHeadDim, 1, 0.3f), 1e-5f});
  program.linear(2, 0, numbers.matrix(kWidth, kWidth, -1), nullptr, true);
  program.linear(0, 1, numbers.matrix(kWidth, 3 * 70, 1e-5f), nullptr, false);
  program.short_conv(1, 2, {70, numbers.floats(3 * 70, 0, 1)});
  program.narrow(0, 2, 0);
  program.linear(2, 0, numbers.matrix(70, kWidth, -1), nullptr, true);
  program.linear(0, 3, numbers.matrix(kWidth, 192, 1e-5f, true), nullptr,
                 false);
  program.linear(3, 4, numbers.matrix(96, kVocabulary, 1e-5f), nullptr, false);
  program.finish(4, {});

  Cache cache = cache_for(program);
  std::vector<float> together(kRows * kVocabulary), alone(together), chosen;
  program.run({causal(cache, 0, kRows, together.data())});
  for (int row = 0; row < kRows; ++row)
    program.run({causal(cache, row, 1, &alone[row * kVocabulary])});
  Pass sampled = causal(cache, 0, kRows, nullptr);
  sampled.sampling = {0.9f, 0.8f, {},   2,  {},  {}, 0, {},
                      20,   0.1f, true, {}, {7}, false, {}};
  for (int row = 0; row < kRows; ++row)
    sampled.sampling.uniforms.push_back((row + 0.5) / kRows);
  const auto results = program.run({sampled});
  for (const auto &[id, logprob] : results[0])
    chosen.insert(chosen.end(), {float(id), logprob});
  print("together", together);
  print("alone", alone);
  print("chosen", chosen);
}

} // namespace

int main() {
  auto usable = usable_kernels();
#ifdef LFM2_VNNI_ENCODING
  usable = {&kAvxVnni};
#endif
  for (const Kernels *kernels : usable) {
    std::printf("{\"name\": \"%s\"", kernels->name);
    print("products", products(*kernels));
    network(*kernels);
    std::printf("}\n");
  }
}
