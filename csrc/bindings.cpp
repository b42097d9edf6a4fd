// The module fastsb._C.
#include "bindings.h"

#include <cmath>

#include "gaussian.h"
#include "optimizer.h"
#include "sampling/beta.h"
#include "threads/workers.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fastsb {
namespace {

// Faulting in a large fresh buffer 4 KiB at a time costs more than computing its contents.
void prefer_huge_pages([[maybe_unused]] A start, [[maybe_unused]] std::uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kPage = 2 << 20;
  const std::uintptr_t begin = (start.value + kPage - 1) / kPage * kPage;
  const std::uintptr_t end = (start.value + bytes) / kPage * kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// The sizes are those before, of and after the units' axis.
void bind_mask_residual(py::module_& m) {
  m.def(
      "mask_residual_forward",
      [](std::array<A, 3> inputs, Sizes n, float cutoff, std::array<A, 1> out, int threads) {
        const auto [y, mask, h] = inputs;
        kernels().mask_residual_forward({y, mask, n[0], n[1], n[2], cutoff}, h, out[0], threads);
      },
      kNoGil);
  m.def(
      "mask_residual_backward",
      [](std::array<A, 3> inputs, Sizes n, float cutoff, std::array<A, 2> grads, int threads) {
        const auto [y, mask, grad_out] = inputs;
        kernels().mask_residual_backward({y, mask, n[0], n[1], n[2], cutoff}, grad_out, grads[0],
                                         grads[1], threads);
      },
      kNoGil);
}

void bind_mixture(py::module_& m) {
  m.def(
      "mixture_interval",
      [](std::array<A, 3> inputs, std::array<Index, 4> n, float tail, float z, A ends,
         int threads) {
        const auto [means, scales, weights] = inputs;
        kernels().mixture_interval({means, scales, weights, n[0], n[1], n[2], n[3], tail, z}, ends,
                                   threads);
      },
      kNoGil);
}

// Each layer has a keep rate and a number of factors for a row. The result is the twister's `used`.
void bind_dropout(py::module_& m) {
  m.def(
      "dropout_factors",
      [](A words, Index used, const std::vector<Index>& calls,
         const std::vector<std::pair<double, Index>>& layers, const std::vector<A>& factors) {
        Twister twister{words, used};
        Index first_row = 0;
        for (const Index rows : calls) {
          for (std::size_t k = 0; k < layers.size(); ++k) {
            const auto [keep_rate, count] = layers[k];
            float* joined = factors[k];
            kernels().dropout_factors(twister, keep_rate, rows * count, joined + first_row * count);
          }
          first_row += rows;
        }
        return twister.used;
      },
      kNoGil);
}

template <auto Forward, auto Backward>
void bind_relaxation(py::module_& m, const char* forward, const char* backward) {
  m.def(
      forward,
      [](A logits, Index samples, Index rows, Index classes, Seed seed, float temperature,
         bool hard, A out, int threads) {
        (kernels().*Forward)({logits, samples, rows, classes, seed, temperature}, hard, out,
                             threads);
      },
      kNoGil);
  m.def(
      backward,
      [](A logits, Index samples, Index rows, Index classes, Seed seed, float temperature,
         A grad_out, A grad, int threads) {
        (kernels().*Backward)({logits, samples, rows, classes, seed, temperature}, grad_out, grad,
                              threads);
      },
      kNoGil);
}

// Binds name(a, b, n, logs, *args). Rejection sampling would never end on a NaN, so invalid sticks
// return false and reach no kernel.
template <class... Args>
void def_on_sticks(py::module_& m, const char* name, void (*body)(const Sticks&, Index, Args...)) {
  m.def(
      name,
      [body](A a, A b, Index n, bool logs, Args... args) {
        const Sticks sticks(a, b, n, logs);
        if (!sticks.valid()) return false;
        body(sticks, n, args...);
        return true;
      },
      kNoGil);
}

void bind_sticks(py::module_& m) {
  def_on_sticks(
      m, "structure_forward",
      +[](const Sticks& s, Index layers, Index samples, Index width, Seed seed, float temperature,
          bool hard, A masks, A depths, int threads) {
        kernels().structure_forward(
            {s.a.data(), s.b.data(), samples, layers, width, seed, temperature}, hard, masks,
            depths, threads);
      });
  def_on_sticks(
      m, "structure_backward",
      +[](const Sticks& s, Index layers, Index samples, Index width, Seed seed, float temperature,
          A depths, A grad_masks, A grad_a, A grad_b, int threads) {
        kernels().structure_backward(
            {s.a.data(), s.b.data(), samples, layers, width, seed, temperature}, depths, grad_masks,
            grad_a, grad_b, threads);
        s.chain(grad_a, grad_b);
      });
  def_on_sticks(
      m, "beta_kl",
      +[](const Sticks& s, Index n, double alpha, double beta, std::optional<double> weight, A out,
          A grad_a, A grad_b) {
        beta_kl({s.a.data(), s.b.data(), n, alpha, beta, weight}, out, grad_a, grad_b);
        s.chain(grad_a, grad_b);
      });
}

// Binds name(mean, log_std, logits, blocks, rows, inputs, gates, *args).
template <class... Args>
void def_on_weights(py::module_& m, const char* name, void (*body)(const GatedWeights&, Args...)) {
  m.def(
      name,
      [body](A mean, A log_std, A logits, Index blocks, Index rows, Index inputs, Index gates,
             Args... args) { body({mean, log_std, logits, blocks, rows, inputs, gates}, args...); },
      kNoGil);
}

void bind_gated(py::module_& m) {
  using W = const GatedWeights&;
  def_on_weights(
      m, "gated_weights_forward",
      +[](W w, Seed seed, float temperature, bool hard, A out, A spreads, int threads) {
        kernels().gated_weights_forward(w, {seed, temperature, hard}, out, spreads, threads);
      });
  def_on_weights(
      m, "gated_weights_backward",
      +[](W w, Seed seed, float temperature, bool hard, A grad_out, A spreads, A mean, A log_std,
          A logits, int threads) {
        const GatedDraw draw{{seed, temperature, hard}, grad_out, spreads};
        kernels().gated_gradients(w, &draw, nullptr, {mean, log_std, logits}, threads);
      });
  def_on_weights(
      m, "gated_kl",
      +[](W w, A prior, bool weighted, float weight, A kl, A mean, A log_std, A logits,
          A grad_prior, int threads) {
        const GatedKl divergence{prior, weighted, weight, kl, grad_prior};
        kernels().gated_gradients(w, nullptr, &divergence, {mean, log_std, logits}, threads);
      });
  m.def(
      "kumaraswamy_forward",
      [](A log_a, A log_b, Index n, Seed seed, double alpha, A log_probs, A kl, int threads) {
        kernels().kumaraswamy_forward({log_a, log_b, n, seed, alpha}, log_probs, kl, threads);
      },
      kNoGil);
  m.def(
      "kumaraswamy_backward",
      [](A log_a, A log_b, Index n, Seed seed, double alpha, A grad_log_probs, double grad_kl,
         A grad_a, A grad_b, int threads) {
        kernels().kumaraswamy_backward({log_a, log_b, n, seed, alpha}, grad_log_probs, grad_kl,
                                       grad_a, grad_b, threads);
      },
      kNoGil);
}

void bind_competition(py::module_& m) {
  m.def(
      "compete_forward",
      [](A h, Index outer, Index size, Index inner, Seed seed, float temperature, bool scaled,
         A out, A kl, int threads) {
        kernels().compete_forward({h, outer, size, inner}, {seed, temperature, scaled}, out, kl,
                                  threads);
      },
      kNoGil);
  m.def(
      "compete_backward",
      [](A h, Index outer, Index size, Index inner, Seed seed, float temperature, bool scaled,
         A grad_out, float grad_kl, A grad, int threads) {
        kernels().compete_backward({h, outer, size, inner}, {seed, temperature, scaled}, grad_out,
                                   grad_kl, grad, threads);
      },
      kNoGil);
  m.def(
      "keep_winners",
      [](A h, Index outer, Index size, Index inner, A values, A out, int threads) {
        kernels().keep_winners({h, outer, size, inner}, values, out, threads);
      },
      kNoGil);
}

void bind_pruned(py::module_& m) {
  m.def(
      "sparse_linear",
      [](A x, A weight, A bias, A index, Index rows, Index features, Index inputs, Index outputs,
         A out, int threads) {
        return kernels().sparse_linear({x, weight, bias, index, rows, features, inputs, outputs},
                                       out, threads);
      },
      kNoGil);
  m.def(
      "pooled_conv",
      [](A x, A weight, A bias, Index images, Index height, Index width, Index channels,
         Index filters, Index kernel_height, Index kernel_width, bool pairs, A out, int threads) {
        kernels().pooled_conv({x, weight, bias, images, height, width, channels, filters,
                               kernel_height, kernel_width, pairs},
                              out, threads);
      },
      kNoGil);
}

void bind_linear(py::module_& m) {
  using namespace py::literals;
  m.def(
      "linear",
      [](A x, A weight, A bias, Sizes n, std::array<bool, 2> transposed, A out, int threads) {
        kernels().linear({x, weight, bias, n[0], n[1], n[2], transposed[0], transposed[1]}, out,
                         threads);
      },
      "x"_a, "weight"_a, "bias"_a, "sizes"_a, "transposed"_a, "out"_a, "threads"_a, kNoGil);
}

void bind_gaussian(py::module_& m) {
  m.def("gaussian_nll", [](A draws, A y, A log_scale, Index samples, Index rows, Index outputs,
                           A out, A grad_draws, A grad_log_scale) {
    gaussian_nll({draws, y, log_scale, samples, rows, outputs}, out, grad_draws, grad_log_scale);
  });
}

void bind_optimizer(py::module_& m) {
  using namespace py::literals;
  py::class_<Optimizer>(m, "Optimizer")
      .def(py::init<std::vector<Optimizer::State>, bool, double, double, double>(), "states"_a,
           "adam"_a, "beta1"_a, "beta2"_a, "eps"_a)
      .def("step", &Optimizer::step, "params"_a, "grads"_a, "lr"_a, "threads"_a, kNoGil);
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  m.def("supported_isas", supported_isas);
  m.def("select_isa", select_isa);
  m.def("active_isa", [] { return kernels().name; });
  m.def("borrow_workers", [](const py::function& address_of) {
    borrow_workers(
        [&](const std::string& name) { return address_of(name).cast<std::uintptr_t>(); });
  });
  m.def("workers_are_borrowed", workers_are_borrowed);
  m.def("prefer_huge_pages", prefer_huge_pages);
  m.def("uniforms", [](Seed seed, Index sample, Index first, Index n, A out) {
    kernels().uniforms(seed, sample, first, n, out);
  });
  bind_stack(m);
  bind_network(m);
  bind_chain(m);
  bind_mask_residual(m);
  bind_mixture(m);
  bind_dropout(m);
  bind_relaxation<&Kernels::concrete_forward, &Kernels::concrete_backward>(m, "concrete_forward",
                                                                           "concrete_backward");
  bind_relaxation<&Kernels::gumbel_forward, &Kernels::gumbel_backward>(m, "gumbel_forward",
                                                                       "gumbel_backward");
  bind_sticks(m);
  bind_gated(m);
  bind_competition(m);
  bind_convolution(m);
  bind_pruned(m);
  bind_linear(m);
  bind_gaussian(m);
  bind_optimizer(m);
}

}  // namespace fastsb
