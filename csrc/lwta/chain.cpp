// The negative ELBO of a classifier made of SB-LWTA layers, with every gradient. Its definition is
// kernels/reference/_chain.py. It calls the layers' own kernels in turn, on one block of scratch
// memory.
#include <algorithm>
#include <cmath>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings.h"
#include "lwta/unit_gates.h"

namespace fastsb {
namespace {

struct ChainLayer {
  GatedWeights values;
  const float *bias, *log_a, *log_b;
  GatedGrads grads;
  float *grad_bias, *grad_log_a, *grad_log_b, *winner_kl;
  bool relu, weighted;
  double alpha;
  UnitGates units;  // The gates' logits are null if the layer has no unit gates.

  Index outputs() const { return values.blocks * values.rows; }
  bool competes() const { return values.rows > 1; }
};

// These are the mean, log_std, bias, logits, log_a, log_b and the logits of the unit gates.
using Arrays = std::array<A, 7>;

ChainLayer make_layer(Arrays v, Arrays g, A winner_kl, Index blocks, Index competitors,
                      Index inputs, Index gates, bool relu, bool weighted, double alpha,
                      Index gated_blocks, std::tuple<float, double, double> unit_prior) {
  const GatedWeights values{v[0], v[1], v[3], blocks, competitors, inputs, gates};
  const auto [temperature, cost, pair_cost] = unit_prior;
  const UnitPrior prior{temperature, cost, pair_cost};
  const UnitGates units{v[6], g[6], inputs, gated_blocks, competitors, blocks * competitors, prior};
  const GatedGrads grads{g[0], g[1], g[3]};
  return {values, v[2],      v[4], v[5],     grads, g[2], g[4],
          g[5],   winner_kl, relu, weighted, alpha, units};
}

// Replaces the logits by the gradient of their mean cross-entropy, which it returns.
double cross_entropy(float* logits, const std::int64_t* labels, Index rows, Index classes) {
  double loss = 0;
  std::vector<double> e(classes);
  for (Index b = 0; b < rows; ++b, logits += classes) {
    const double most = *std::max_element(logits, logits + classes);
    double total = 0, labelled = NAN;  // `labelled` stays NaN for a label that is out of range.
    for (Index c = 0; c < classes; ++c) {
      total += e[c] = std::exp(logits[c] - most);
      if (c == labels[b]) labelled = logits[c] - most;
    }
    for (Index c = 0; c < classes; ++c) logits[c] = (e[c] / total - (c == labels[b])) / rows;
    loss += std::log(total) - labelled;
  }
  return loss / rows;
}

// Four rows at a time are added in single precision, and those sums in double.
void sum_rows(const float* values, Index rows, Index columns, float* out) {
  std::vector<double> totals(columns);
  for (; rows >= 4; rows -= 4, values += 4 * columns) {
    const float *second = values + columns, *third = second + columns, *fourth = third + columns;
    for (Index c = 0; c < columns; ++c)
      totals[c] += (values[c] + second[c]) + (third[c] + fourth[c]);
  }
  for (; rows > 0; --rows, values += columns) {
    for (Index c = 0; c < columns; ++c) totals[c] += values[c];
  }
  std::copy(totals.begin(), totals.end(), out);
}

// Hands out runs of scratch memory. Without a start it only counts them.
struct Arena {
  float* start;
  Index used = 0;

  float* take(Index floats) {
    const Index at = std::exchange(used, used + round_up(floats, 16));
    return start ? start + at : nullptr;
  }
};

// The fields are those of the tuple with this name in kernels/arguments.py.
struct LayerDraw {
  Seed weights_seed, units_seed, winners_seed, sticks_seed;
  float temperature, winner_kl_weight;
};
using DrawTuple = std::tuple<Seed, Seed, Seed, Seed, float, float>;

// A layer's entry is empty if it is dense.
using Shapes = std::vector<std::optional<ConvShape>>;

// A layer on one batch. The backward pass writes the gradient of its input over that input, and the
// gradient of the drawn weights where that of their means will be.
class LayerRun {
 public:
  LayerRun(const ChainLayer& layer, const std::optional<ConvShape>& shape, Index rows, int threads,
           Arena& arena)
      : layer_(layer), shape_(shape), rows_(rows), threads_(threads) {
    const GatedWeights& w = layer.values;
    const Index outputs = layer.outputs();
    weight_ = arena.take(outputs * w.inputs), spreads_ = arena.take(outputs * w.inputs);
    gate_noise_ = arena.take(w.blocks * w.gates);
    if (!shape) {
      h_ = arena.take(rows * outputs), out_ = arena.take(rows * outputs);
      if (!layer.units.logits) return;
      unit_draws_ = arena.take(rows * layer.units.size());
      gated_x_ = arena.take(rows * w.inputs), ungated_out_ = arena.take(rows * outputs);
      return;
    }
    const ConvMemory memory = kernels().convolution_memory(*shape, threads);
    h_ = arena.take(memory.tape), out_ = arena.take(memory.output);
    bias_ = arena.take(outputs), bias_spreads_ = arena.take(outputs);
    shared_scratch = memory.scratch;
  }

  // This many floats are needed only during a call of `forward` or `backward`.
  Index shared_scratch = 0;

  float* forward(const float* x, const DrawTuple& draw, float* scratch) {
    x_ = x, scratch_ = scratch;
    draw_ = std::apply([](auto... fields) { return LayerDraw{fields...}; }, draw);
    kernels().gated_weights_forward(layer_.values, gates(), weight_, spreads_, threads_);
    const double winner_kl = shape_        ? convolve()
                             : unit_draws_ ? multiply_units()
                                           : multiply(x, out_);
    if (layer_.competes()) *layer_.winner_kl = winner_kl / rows_;
    return out_;
  }

  // The output holds its gradient, and `grad_x` is the input or null. Returns the weighted KL.
  double backward(float* grad_x, double kl_weight) const {
    const float grad_kl = draw_.winner_kl_weight / rows_;
    double of_units = 0;
    if (unit_draws_) {
      of_units = multiply_units_backward(grad_kl, grad_x, kl_weight);
    } else {
      shape_ ? convolve_backward(grad_kl, grad_x) : multiply_backward(x_, grad_kl, grad_x);
    }
    return of_units + posterior_backward(kl_weight);
  }

 private:
  GateNoise gates() const { return {draw_.weights_seed, draw_.temperature, false, gate_noise_}; }
  WinnerNoise winners() const { return {draw_.winners_seed, draw_.temperature, true}; }
  Blocks blocks() const { return {h_, rows_ * layer_.values.blocks, layer_.values.rows, 1}; }

  // This, `multiply_units` and `convolve` return the summed KL of the winners.
  double multiply(const float* x, float* out) const {
    const Index inputs = layer_.values.inputs, outputs = layer_.outputs();
    kernels().linear({x, weight_, layer_.bias, rows_, inputs, outputs, false, false}, h_, threads_);
    float kl = 0;
    if (layer_.competes()) {
      kernels().compete_forward(blocks(), winners(), out, &kl, threads_);
    } else {
      std::transform(h_, h_ + rows_ * outputs, out,
                     [relu = layer_.relu](float h) { return relu && h <= 0 ? 0 : h; });
    }
    return kl;
  }

  void multiply_backward(const float* x, float grad_kl, float* grad_x) const {
    const Index inputs = layer_.values.inputs, outputs = layer_.outputs();
    float* grad = out_;
    if (layer_.competes()) {
      kernels().compete_backward(blocks(), winners(), grad, grad_kl, grad, threads_);
    } else if (layer_.relu) {
      std::transform(h_, h_ + rows_ * outputs, grad, grad,
                     [](float h, float g) { return h <= 0 ? 0 : g; });
    }
    if (layer_.bias) sum_rows(grad, rows_, outputs, layer_.grad_bias);
    kernels().linear({grad, x, nullptr, outputs, rows_, inputs, true, true}, layer_.grads.mean,
                     threads_);
    if (!grad_x) return;
    kernels().linear({grad, weight_, nullptr, rows_, outputs, inputs, false, true}, grad_x,
                     threads_);
  }

  GatedSide input_side() const {
    const UnitGates& units = layer_.units;
    return {x_, unit_draws_, rows_, units.inputs, 1, units.size()};
  }

  GatedSide output_side() const {
    const UnitGates& units = layer_.units;
    float* draws = unit_draws_ + units.inputs;
    return {ungated_out_, draws, rows_, units.blocks, units.competitors, units.size()};
  }

  Relaxation unit_noise() const {
    const UnitGates& units = layer_.units;
    return {units.logits, rows_, units.size(), 1, draw_.units_seed, units.prior.temperature};
  }

  double multiply_units() const {
    kernels().concrete_forward(unit_noise(), false, unit_draws_, threads_);
    input_side().multiply(gated_x_);
    const double kl = multiply(gated_x_, layer_.units.blocks ? ungated_out_ : out_);
    output_side().multiply(out_);
    return kl;
  }

  // Returns the weighted KL of the unit gates.
  double multiply_units_backward(float grad_kl, float* grad_x, double kl_weight) const {
    const UnitGates& units = layer_.units;
    output_side().multiply_backward(out_);
    multiply_backward(gated_x_, grad_kl, gated_x_);
    input_side().multiply_backward(gated_x_);
    if (grad_x) std::copy_n(gated_x_, rows_ * units.inputs, grad_x);
    kernels().concrete_backward(unit_noise(), unit_draws_, units.grad_logits, threads_);
    return units.add_kl(kl_weight);
  }

  // Turns the gradient of the drawn weights into those of their posterior, and adds those of its
  // weighted KL, which it returns.
  double posterior_backward(double kl_weight) const {
    const Index n = layer_.values.blocks;
    const bool has_gates = layer_.values.gates > 0;
    const Kumaraswamy sticks{layer_.log_a, layer_.log_b, n, draw_.sticks_seed, layer_.alpha};
    std::vector<float> prior(2 * n), grad_prior(2 * n);
    float of_sticks = 0, of_gates;
    if (has_gates) kernels().kumaraswamy_forward(sticks, prior.data(), &of_sticks, threads_);
    const GatedDraw draw{gates(), layer_.grads.mean, spreads_};
    const GatedKl kl{prior.data(), layer_.weighted, static_cast<float>(kl_weight), &of_gates,
                     grad_prior.data()};
    kernels().gated_gradients(layer_.values, &draw, &kl, layer_.grads, threads_);
    if (!has_gates) return of_gates;
    kernels().kumaraswamy_backward(sticks, grad_prior.data(), kl_weight, layer_.grad_log_a,
                                   layer_.grad_log_b, threads_);
    if (shape_ && layer_.bias) gate_bias_backward();
    return of_gates + kl_weight * of_sticks;
  }

  // A convolution's bias is behind its block's gate, as a weight with no variance.
  GatedWeights gated_bias(const std::vector<float>& log_std) const {
    const GatedWeights& w = layer_.values;
    return {layer_.bias, log_std.data(), w.logits, w.blocks, w.rows, 1, w.gates};
  }

  Convolution convolution() const {
    const float* bias = layer_.bias ? bias_ : nullptr;
    return {*shape_, x_, weight_, bias, draw_.winners_seed, draw_.temperature};
  }

  double convolve() const {
    if (layer_.bias) {
      const std::vector<float> log_std(layer_.outputs(), -INFINITY);
      kernels().gated_weights_forward(gated_bias(log_std), gates(), bias_, bias_spreads_, threads_);
    }
    return kernels().convolution_forward(convolution(), out_, h_, scratch_, threads_);
  }

  void convolve_backward(float grad_kl, float* grad_x) const {
    kernels().convolution_backward(convolution(), out_, grad_kl, h_,
                                   {grad_x, layer_.grads.mean, layer_.grad_bias}, scratch_,
                                   threads_);
  }

  void gate_bias_backward() const {
    std::vector<float> unused(layer_.outputs()), grad_logits(layer_.values.blocks);
    const GatedDraw draw{gates(), layer_.grad_bias, bias_spreads_};
    kernels().gated_gradients(gated_bias(unused), &draw, nullptr,
                              {layer_.grad_bias, unused.data(), grad_logits.data()}, threads_);
    for (Index k = 0; k < layer_.values.blocks; ++k) layer_.grads.logits[k] += grad_logits[k];
  }

  const ChainLayer& layer_;
  const std::optional<ConvShape> shape_;
  const Index rows_;
  const int threads_;
  LayerDraw draw_;
  const float* x_ = nullptr;
  // `h_` holds a dense layer's outputs before they compete, or a convolution's tape.
  float *weight_, *spreads_, *gate_noise_, *h_, *out_;
  float *bias_ = nullptr, *bias_spreads_ = nullptr, *scratch_ = nullptr;
  float *unit_draws_ = nullptr, *gated_x_ = nullptr, *ungated_out_ = nullptr;
};

class ChainLoss {
 public:
  explicit ChainLoss(std::vector<ChainLayer> layers) : layers_(std::move(layers)) {}

  Index scratch_size(Index rows, const Shapes& shapes, int threads) const {
    Arena arena{nullptr};
    Index shared = 0;
    for (const LayerRun& run : lay_out(rows, shapes, threads, arena)) {
      shared = std::max(shared, run.shared_scratch);
    }
    return arena.used + shared;
  }

  // Returns the negative log-likelihood and the weighted KL. The last layer is dense.
  std::array<double, 2> run(A x, A labels, Index rows, const Shapes& shapes,
                            const std::vector<DrawTuple>& draws, double kl_weight, A scratch,
                            int threads) const {
    Arena arena{scratch};
    std::vector<LayerRun> runs = lay_out(rows, shapes, threads, arena);
    std::vector<float*> states{x};
    for (std::size_t k = 0; k < runs.size(); ++k) {
      states.push_back(runs[k].forward(states[k], draws.at(k), arena.start + arena.used));
    }
    const double nll = cross_entropy(states.back(), labels, rows, layers_.back().outputs());
    double kl = 0;
    for (Index k = runs.size() - 1; k >= 0; --k) {
      kl += runs[k].backward(k ? states[k] : nullptr, kl_weight);
    }
    return {nll, kl};
  }

 private:
  std::vector<LayerRun> lay_out(Index rows, const Shapes& shapes, int threads, Arena& arena) const {
    std::vector<LayerRun> runs;
    for (const ChainLayer& layer : layers_) {
      runs.emplace_back(layer, shapes.at(runs.size()), rows, threads, arena);
    }
    return runs;
  }

  const std::vector<ChainLayer> layers_;
};

}  // namespace

void bind_chain(py::module_& m) {
  using namespace py::literals;
  py::class_<ChainLayer>(m, "ChainLayer")
      .def(py::init(&make_layer), "values"_a, "grads"_a, "winner_kl"_a, "blocks"_a, "competitors"_a,
           "inputs"_a, "gates"_a, "relu"_a, "weighted"_a, "alpha"_a, "gated_blocks"_a,
           "unit_prior"_a);
  py::class_<ChainLoss>(m, "ChainLoss")
      .def(py::init<std::vector<ChainLayer>>())
      .def("scratch_size", &ChainLoss::scratch_size)
      .def("run", &ChainLoss::run, "x"_a, "labels"_a, "rows"_a, "shapes"_a, "draws"_a,
           "kl_weight"_a, "scratch"_a, "threads"_a, kNoGil);
}

}  // namespace fastsb
