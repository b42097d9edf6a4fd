// The module fastsb._C. Arrays arrive as addresses (0 for none) that fastsb.kernels.cpu has
// checked and keeps alive; nothing here knows of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cmath>

#include "dispatch.h"
#include "gaussian.h"
#include "sampling/beta.h"
#include "stack/plan.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace py = pybind11;

namespace fastsb {
namespace {

// An array argument, which converts to whichever pointer the kernel takes.
struct Address {
  std::uintptr_t value;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
};

}  // namespace
}  // namespace fastsb

template <>
struct py::detail::type_caster<fastsb::Address> {
  PYBIND11_TYPE_CASTER(fastsb::Address, const_name("int"));
  bool load(handle source, bool) {
    value.value = reinterpret_cast<std::uintptr_t>(PyLong_AsVoidPtr(source.ptr()));
    if (!PyErr_Occurred()) return true;
    PyErr_Clear();
    return false;
  }
};

namespace fastsb {
namespace {

using A = Address;
using Seed = std::uint64_t;
constexpr py::call_guard<py::gil_scoped_release> kNoGil{};

// Faulting in a large fresh buffer 4 KiB at a time costs more than computing its contents.
void prefer_huge_pages([[maybe_unused]] A start, [[maybe_unused]] std::uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kPage = 2 << 20;
  const std::uintptr_t begin = (start.value + kPage - 1) / kPage * kPage;
  const std::uintptr_t end = (start.value + bytes) / kPage * kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

using Sizes = std::array<Index, 3>;
using StackArrays = std::array<A, 6>;   // h, masks, weight, bias, gain, shift
using RunningStats = std::array<A, 3>;  // mean, variance, count
using StackOptions = std::tuple<bool, bool, float, float, int>;  // as in kernels/_types.py

void bind_stack(py::module_& m) {
  using namespace py::literals;
  py::class_<StackPlan>(m, "StackPlan")
      .def(py::init([](A masks, Sizes shape, Sizes rows, Index kernel, bool shared_input,
                       bool row_masks, float cutoff, int kind, int threads) {
             return StackPlan({shape[0], shape[1], shape[2], shared_input, row_masks, cutoff},
                              {rows[0], rows[1], rows[2], kernel}, masks, static_cast<Pass>(kind),
                              threads);
           }),
           "masks"_a, "shape"_a, "rows"_a, "kernel"_a, "shared_input"_a, "row_masks"_a, "cutoff"_a,
           "kind"_a, "threads"_a)
      .def("tape_size", &StackPlan::tape_size)
      .def("forward_scratch", &StackPlan::forward_scratch)
      .def("backward_scratch", &StackPlan::backward_scratch)
      .def("predict_scratch", &StackPlan::predict_scratch)
      .def(
          "forward",
          [](const StackPlan& plan, StackArrays inputs, RunningStats running, StackOptions options,
             bool channels_last, A out, A tape, A scratch) {
            const auto [h, masks, weight, bias, gain, shift] = inputs;
            const auto [mean, var, count] = running;
            const auto [norm, fixed, cutoff, slope, half] = options;
            const A none{0};
            kernels().stack_forward(plan,
                                    {h, masks, weight, bias, gain, shift, fixed ? mean : none,
                                     fixed ? var : none, norm, slope, channels_last},
                                    {mean, var, fixed ? none : count}, out, tape, scratch);
          },
          "inputs"_a, "running"_a, "options"_a, "channels_last"_a, "out"_a, "tape"_a, "scratch"_a,
          kNoGil)
      .def(
          "predict",
          [](const StackPlan& plan, StackArrays inputs, RunningStats running, StackOptions options,
             A out, A scratch) {
            const auto [h, masks, weight, bias, gain, shift] = inputs;
            const auto [mean, var, count] = running;
            const auto [norm, fixed, cutoff, slope, half] = options;
            kernels().stack_predict(
                plan, {h, masks, weight, bias, gain, shift, mean, var, norm, slope, false}, out,
                scratch);
          },
          "inputs"_a, "running"_a, "options"_a, "out"_a, "scratch"_a, kNoGil)
      .def(
          "backward",
          [](const StackPlan& plan, StackArrays inputs, StackArrays grads, StackOptions options,
             bool channels_last, A grad_out, bool grad_is_channels_last, A tape,
             bool weight_is_clear, A scratch) {
            const auto [h, masks, weight, bias, gain, shift] = inputs;
            const auto [norm, fixed, cutoff, slope, half] = options;
            kernels().stack_backward(
                plan,
                {h, masks, weight, bias, gain, shift, nullptr, nullptr, norm, slope, channels_last},
                norm && !fixed, grad_out, tape,
                {grads[0], grads[1], grads[2], grads[3], grads[4], grads[5], weight_is_clear,
                 grad_is_channels_last},
                scratch);
          },
          "inputs"_a, "grads"_a, "options"_a, "channels_last"_a, "grad_out"_a,
          "grad_is_channels_last"_a, "tape"_a, "weight_is_clear"_a, "scratch"_a, kNoGil);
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

// Beta parameters, given as themselves or as their logarithms.
struct Sticks {
  std::vector<float> a, b;
  bool logs;

  Sticks(const float* x, const float* y, Index n, bool logs)
      : a(x, x + n), b(y, y + n), logs(logs) {
    for (Index i = 0; logs && i < n; ++i) a[i] = std::exp(a[i]), b[i] = std::exp(b[i]);
  }

  bool valid() const {
    const auto good = [](float v) { return v > 0 && std::isfinite(v); };
    return std::all_of(a.begin(), a.end(), good) && std::all_of(b.begin(), b.end(), good);
  }

  // Turns gradients for a and b into gradients for what was given.
  void chain(float* grad_a, float* grad_b) const {
    for (size_t i = 0; logs && i < a.size(); ++i) grad_a[i] *= a[i], grad_b[i] *= b[i];
  }
};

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
        kernels().gated_weights_backward(w, {seed, temperature, hard}, grad_out, spreads,
                                         {mean, log_std, logits}, threads);
      });
  def_on_weights(
      m, "gated_kl",
      +[](W w, A prior, bool weighted, float weight, A kl, A mean, A log_std, A logits,
          A grad_prior, int threads) {
        kernels().gated_kl(w, prior, weighted, weight, kl, {mean, log_std, logits}, grad_prior,
                           threads);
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

void bind_gaussian(py::module_& m) {
  m.def("gaussian_nll", [](A draws, A y, A log_scale, Index samples, Index rows, Index outputs,
                           A out, A grad_draws, A grad_log_scale) {
    gaussian_nll({draws, y, log_scale, samples, rows, outputs}, out, grad_draws, grad_log_scale);
  });
}

template <auto Rule>
void bind_update(py::module_& m, const char* name) {
  m.def(
      name,
      [](std::array<A, 4> arrays, A steps, std::array<Index, 2> shape, std::array<double, 5> rule,
         int threads) {
        const auto [param, grad, first, second] = arrays;
        const auto [layers, size] = shape;
        const auto [lr, weight_decay, beta1, beta2, eps] = rule;
        (kernels().*Rule)(
            {param, grad, first, second, steps, layers, size, lr, weight_decay, beta1, beta2, eps},
            threads);
      },
      kNoGil);
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  m.def("supported_isas", supported_isas);
  m.def("select_isa", select_isa);
  m.def("active_isa", [] { return kernels().name; });
#ifdef _OPENMP
  m.attr("threaded") = true;
#else
  m.attr("threaded") = false;
#endif
  m.def("prefer_huge_pages", prefer_huge_pages);
  m.def("uniforms", [](Seed seed, Index sample, Index first, Index n, A out) {
    kernels().uniforms(seed, sample, first, n, out);
  });
  m.def("reached", [](A grad, Index layers, Index size) {
    const float* values = grad;
    while (layers > 0 && !kernels().any_live(values + (layers - 1) * size, size, 0)) --layers;
    return layers;
  });
  bind_stack(m);
  bind_mask_residual(m);
  bind_relaxation<&Kernels::concrete_forward, &Kernels::concrete_backward>(m, "concrete_forward",
                                                                           "concrete_backward");
  bind_relaxation<&Kernels::gumbel_forward, &Kernels::gumbel_backward>(m, "gumbel_forward",
                                                                       "gumbel_backward");
  bind_sticks(m);
  bind_gated(m);
  bind_competition(m);
  bind_pruned(m);
  bind_gaussian(m);
  bind_update<&Kernels::adamw>(m, "adamw");
  bind_update<&Kernels::sgd>(m, "sgd");
}

}  // namespace fastsb
