// The Python module. `../_native.pyi` gives its types.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <string>

#include "program.h"

namespace py = pybind11;
using namespace py::literals;

namespace lfm2 {
namespace {

template <typename T>
using Array = py::array_t<T, py::array::c_style>;
using Ints = std::vector<int>;

std::vector<float> copy_of(const Array<float>& array) { return {array.data(), array.data() + array.size()}; }

std::shared_ptr<Matrix> make_matrix(const Array<uint8_t>& weights, const Array<float>& scales,
                                    const Array<float>& multipliers, Ints outliers, const Array<float>& outlier_weights,
                                    std::vector<float> bias, int inputs, int outputs, std::optional<float> norm_eps,
                                    bool gated, bool centred, bool gelu) {
  require(inputs > 0 && outputs > 0 && !(gated && outputs % 2), "a matrix needs inputs, and outputs for each gate");
  const int depth = round_up(inputs, kGroup), panels = ceil_div(outputs, kPanel);
  require(weights.size() == int64_t{panels} * kPanel * depth, "the weights are not whole panels of whole groups");
  require(scales.size() == panels * kPanel, "each output needs a scale");
  require(multipliers.size() == depth, "each input needs a multiplier");
  for (const int input : outliers) require(0 <= input && input < inputs, "an outlier is not an input");
  require(size_t(outlier_weights.size()) == outliers.size() * panels * kPanel, "each outlier needs its weights");
  require(bias.empty() || (bias.size() == size_t(outputs) && !gated),
          "a bias needs a value for each output, and no gate");
  if (!bias.empty()) bias.resize(panels * kPanel);
  return std::make_shared<Matrix>(Matrix{weights.data(), scales.data(), copy_of(multipliers), std::move(outliers),
                                         copy_of(outlier_weights), std::move(bias), inputs, outputs, depth, panels,
                                         norm_eps.value_or(-1), gated, centred, gelu});
}

std::unique_ptr<Program> make_program(const std::string& kernel, int threads, const py::array& table, int head_dim) {
  const auto usable = usable_kernels();
  const auto kernels =
      std::find_if(usable.begin(), usable.end(), [&](const Kernels* one) { return kernel == one->name; });
  require(kernels != usable.end(), "this CPU cannot run that kernel");
  const bool bfloat16 = py::isinstance<Array<uint16_t>>(table);
  require(table.ndim() == 2 && (bfloat16 || py::isinstance<Array<float>>(table)),
          "the embedding must be a contiguous table of float32, or of bfloat16 viewed as uint16");
  const Embedding embedding{table.data(), int(table.shape(0)), int(table.shape(1)), bfloat16};
  return std::make_unique<Program>(**kernels, threads, embedding, head_dim);
}

std::shared_ptr<Adapter> make_adapter(const Matrix& down, const Array<uint16_t>& up, Ints firsts) {
  require(up.ndim() == 3 && up.shape(2) == kPanel && size_t(2 * up.shape(0)) == firsts.size() && !down.gated,
          "an adapter needs a window of ranks for each half panel");
  const int window = up.shape(1);
  for (const int first : firsts) require(0 <= first && first + window <= down.outputs, "a window is outside the ranks");
  return std::make_shared<Adapter>(Adapter{down, up.data(), std::move(firsts), window});
}

Pass make_pass(Cache& cache, Ints ids, int start, Ints kv_end, Ints outputs,
               const std::vector<std::pair<int, int>>& kv_skip, std::vector<uint8_t> use_lora,
               std::optional<Sampling> sampling, std::optional<Array<float>> logits) {
  require(sampling.has_value() != logits.has_value(), "a pass needs either a sampling or room for its logits");
  require(!logits || size_t(logits->size()) == outputs.size() * cache.program->vocab_size(),
          "each output must have room for its logits");
  std::vector<Skip> ranges;
  for (const auto& [first, stop] : kv_skip) ranges.push_back({first, stop});
  return {&cache,
          std::move(ids),
          start,
          std::move(kv_end),
          std::move(outputs),
          std::move(ranges),
          std::move(use_lora),
          sampling.value_or(Sampling{}),
          logits ? logits->mutable_data() : nullptr};
}

std::vector<std::vector<std::pair<int, float>>> run(Program& program, std::vector<Pass> passes) {
  std::vector<std::vector<std::pair<int, float>>> pairs;
  for (const auto& candidates : program.run(std::move(passes))) {
    auto& of_pass = pairs.emplace_back();
    for (const auto& [id, logprob] : candidates) of_pass.emplace_back(id, logprob);
  }
  return pairs;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("KEY_BLOCK") = kKeyBlock;
  module.def("kernels", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });

  // A matrix points into its first two arrays, an adapter into both of its, a pass into its cache and its logits, and a
  // program into its table.
  py::class_<Matrix, std::shared_ptr<Matrix>>(module, "Matrix")
      .def(py::init(&make_matrix), "weights"_a.noconvert(), "scales"_a.noconvert(), "multipliers"_a, "outliers"_a,
           "outlier_weights"_a, "bias"_a, "inputs"_a, "outputs"_a, "norm_eps"_a, "gated"_a, "centred"_a, "gelu"_a,
           py::keep_alive<1, 2>(), py::keep_alive<1, 3>());
  py::class_<Cache>(module, "Cache");
  py::class_<Adapter, std::shared_ptr<Adapter>>(module, "Adapter")
      .def(py::init(&make_adapter), "down"_a, "up"_a.noconvert(), "firsts"_a, py::keep_alive<1, 2>(),
           py::keep_alive<1, 3>());
  py::class_<Penalties>(module, "Penalties")
      .def(py::init<Bias, float, float, float, Ints, Ints, std::vector<Ints>>());
  py::class_<Sampling>(module, "Sampling")
      .def(py::init<float, float, std::vector<double>, int, Ints, Ints, float, std::vector<std::string>, int, float,
                    bool, std::optional<Penalties>, Ints, bool, std::vector<Bias>>());
  py::class_<Pass>(module, "Pass")
      .def(py::init(&make_pass), "cache"_a, "ids"_a, "start"_a, "kv_end"_a, "outputs"_a, "kv_skip"_a, "use_lora"_a,
           "sampling"_a, "logits"_a.noconvert(), py::keep_alive<1, 2>(), py::keep_alive<1, 10>());

  py::class_<Program>(module, "Program")
      .def(py::init(&make_program), py::keep_alive<1, 4>())
      .def("norm_embeddings", [](Program& program, const Array<float>& weight, float eps,
                                 bool centred) { program.norm_embeddings({copy_of(weight), eps, centred}); })
      .def("linear", &Program::linear, py::keep_alive<1, 4>(), py::keep_alive<1, 5>())
      .def("attention",
           [](Program& program, int from, int to, int heads, int kv_heads, int head_dim,
              const Array<float>& query_weight, const Array<float>& key_weight, float eps, int rotary, int window) {
             program.attention(
                 from, to, {heads, kv_heads, head_dim, copy_of(query_weight), copy_of(key_weight), eps, rotary, window});
           })
      .def("short_conv",
           [](Program& program, int from, int to, const Array<float>& taps) {
             program.short_conv(from, to, {int(taps.size() / 3), copy_of(taps)});
           })
      .def("narrow", &Program::narrow)
      .def("finish", &Program::finish)
      .def(
          "new_cache",
          [](const Program& program, int positions, const Array<float>& rotary) {
            return program.new_cache(positions, copy_of(rotary));
          },
          py::keep_alive<0, 1>())
      .def("copy_cache", &Program::copy_cache, py::call_guard<py::gil_scoped_release>())
      .def("vocab_size", &Program::vocab_size)
      .def("ridge_rows", [](const Program& program) { return program.kernels().ridge_rows; })
      .def("int16_cost", [](const Program& program) { return program.kernels().int16_cost; })
      .def("bytes_per_position", &Program::bytes_per_position)
      .def("run", &run, py::call_guard<py::gil_scoped_release>());
}

}  // namespace lfm2
