// The Python module. `../_native.pyi` gives its types.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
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

std::map<std::string, const Kernels*> usable_kernels() {
  std::map<std::string, const Kernels*> kernels;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) kernels["avx2"] = &kAvx2;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    kernels["avx512"] = &kAvx512;
    if (__builtin_cpu_supports("avx512vnni")) kernels["avx512_vnni"] = &kAvx512Vnni;
  }
  return kernels;
}

std::shared_ptr<Matrix> make_matrix(const Array<uint8_t>& weights, const Array<float>& scales,
                                    const Array<float>& multipliers, int inputs, int outputs,
                                    std::optional<float> norm_eps, bool gated) {
  require(inputs > 0 && outputs > 0 && !(gated && outputs % 2), "a matrix needs inputs, and outputs for each gate");
  const int depth = round_up(inputs, kGroup), panels = ceil_div(outputs, kPanel);
  require(weights.size() == int64_t{panels} * kPanel * depth, "the weights are not whole panels of whole groups");
  require(scales.size() == panels * kPanel, "each output needs a scale");
  require(multipliers.size() == depth, "each input needs a multiplier");
  return std::make_shared<Matrix>(Matrix{weights.data(), scales.data(), copy_of(multipliers), inputs, outputs, depth,
                                         panels, norm_eps.value_or(-1), gated});
}

std::unique_ptr<Program> make_program(const std::string& kernel, int threads, const py::array& table, int head_dim) {
  const auto kernels = usable_kernels();
  require(kernels.count(kernel), "this CPU cannot run that kernel");
  const bool bfloat16 = py::isinstance<Array<uint16_t>>(table);
  require(table.ndim() == 2 && (bfloat16 || py::isinstance<Array<float>>(table)),
          "the embedding must be a contiguous table of float32, or of bfloat16 viewed as uint16");
  const Embedding embedding{table.data(), int(table.shape(0)), int(table.shape(1)), bfloat16};
  return std::make_unique<Program>(*kernels.at(kernel), threads, embedding, head_dim);
}

Array<float> logits(Program& program, Cache& cache, const Pass& pass) {
  Array<float> out({py::ssize_t(pass.outputs.size()), py::ssize_t(program.vocabulary())});
  float* data = out.mutable_data();
  {
    py::gil_scoped_release released;
    program.logits(cache, pass, data);
  }
  return out;
}

std::vector<std::pair<int, float>> choose(Program& program, Cache& cache, const Pass& pass, float temperature,
                                          float top_p, std::vector<double> uniforms, int alternatives) {
  std::vector<std::pair<int, float>> pairs;
  for (const auto& [id, logprob] :
       program.choose(cache, pass, {temperature, top_p, std::move(uniforms), alternatives})) {
    pairs.emplace_back(id, logprob);
  }
  return pairs;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("KEY_BLOCK") = kKeyBlock;
  module.def("kernels", [] {
    std::vector<std::string> names;
    for (const auto& [name, kernels] : usable_kernels()) names.push_back(name);
    return names;
  });

  // A matrix points into its first two arrays, and a program into its table.
  py::class_<Matrix, std::shared_ptr<Matrix>>(module, "Matrix")
      .def(py::init(&make_matrix), "weights"_a.noconvert(), "scales"_a.noconvert(), "multipliers"_a, "inputs"_a,
           "outputs"_a, "norm_eps"_a, "gated"_a, py::keep_alive<1, 2>(), py::keep_alive<1, 3>());
  py::class_<Cache>(module, "Cache");
  py::class_<Pass>(module, "Pass").def(py::init<Ints, int, Ints, Ints, bool>());

  py::class_<Program>(module, "Program")
      .def(py::init(&make_program), py::keep_alive<1, 4>())
      .def("linear", &Program::linear, py::keep_alive<1, 4>(), py::keep_alive<1, 5>())
      .def("attention",
           [](Program& program, int from, int to, int heads, int kv_heads, int head_dim, const Array<float>& query_gain,
              const Array<float>& key_gain, float eps) {
             program.attention(from, to, {heads, kv_heads, head_dim, copy_of(query_gain), copy_of(key_gain), eps});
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
      .def("logits", &logits)
      .def("choose", &choose, py::call_guard<py::gil_scoped_release>());
}

}  // namespace lfm2
