// Binds the convolution of the SB-LWTA layers.
#include "bindings.h"

namespace fastsb {
namespace {

using Sweeps = std::array<std::array<Index, 4>, 2>;

ConvShape make_shape(std::array<Index, 4> x, Index filters, Sweeps filter, Sweeps pool,
                     Index competitors, bool relu, bool hard, bool channels_last,
                     bool out_channels_last) {
  const auto sweep = [](const std::array<Index, 4>& s) { return Sweep{s[0], s[1], s[2], s[3]}; };
  return {x[0],
          x[1],
          x[2],
          x[3],
          filters,
          {sweep(filter[0]), sweep(filter[1])},
          {sweep(pool[0]), sweep(pool[1])},
          competitors,
          relu,
          hard,
          channels_last,
          out_channels_last};
}

}  // namespace

void bind_convolution(py::module_& m) {
  using namespace py::literals;
  py::class_<ConvShape>(m, "ConvShape")
      .def(py::init(&make_shape), "x"_a, "filters"_a, "filter"_a, "pool"_a, "competitors"_a,
           "relu"_a, "hard"_a, "channels_last"_a, "out_channels_last"_a);
  m.def("convolution_memory", [](const ConvShape& shape, int threads) {
    const ConvMemory memory = kernels().convolution_memory(shape, threads);
    return std::array{memory.tape, memory.scratch};
  });
  // The inputs and the gradients are those of x, the weight and the bias.
  m.def(
      "convolution_forward",
      [](const ConvShape& shape, std::array<A, 3> inputs, Seed seed, float temperature, A out,
         A tape, A scratch, int threads) {
        return kernels().convolution_forward(
            {shape, inputs[0], inputs[1], inputs[2], seed, temperature}, out, tape, scratch,
            threads);
      },
      kNoGil);
  m.def(
      "convolution_backward",
      [](const ConvShape& shape, std::array<A, 3> inputs, Seed seed, float temperature, A grad_out,
         float grad_kl, A tape, std::array<A, 3> grads, A scratch, int threads) {
        kernels().convolution_backward({shape, inputs[0], inputs[1], inputs[2], seed, temperature},
                                       grad_out, grad_kl, tape, {grads[0], grads[1], grads[2]},
                                       scratch, threads);
      },
      kNoGil);
}

}  // namespace fastsb
