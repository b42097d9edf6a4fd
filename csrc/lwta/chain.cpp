// The negative ELBO of a classifier made of dense SB-LWTA layers, with every gradient. Its
// definition is kernels/reference/_chain.py. It calls the layers' own kernels in turn, on one block
// of scratch memory, and the likelihood's gradient is added to the KL's where that lies.
#include <algorithm>
#include <cmath>
#include <vector>

#include "bindings.h"

namespace fastsb {
namespace {

struct ChainLayer {
  GatedWeights values;
  const float *bias, *log_a, *log_b;
  GatedGrads grads;
  float *grad_bias, *grad_log_a, *grad_log_b, *winner_kl;
  bool relu, weighted;
  double alpha;

  Index outputs() const { return values.blocks * values.rows; }
  Index weights() const { return outputs() * values.inputs; }
  bool competes() const { return values.rows > 1; }
};

// mean, log_std, logits, bias, log_a and log_b
using Arrays = std::array<A, 6>;

ChainLayer make_layer(Arrays v, Arrays g, A winner_kl, Index blocks, Index competitors,
                      Index inputs, bool relu, bool weighted, double alpha) {
  const GatedWeights values{v[0], v[1], v[2], blocks, competitors, inputs, inputs};
  return {values, v[3], v[4],      v[5], {g[0], g[1], g[2]}, g[3],
          g[4],   g[5], winner_kl, relu, weighted,           alpha};
}

// Replaces the logits by the gradient of their mean cross-entropy, which it returns.
double cross_entropy(float* logits, const std::int64_t* labels, Index rows, Index classes) {
  double loss = 0;
  std::vector<double> e(classes);
  for (Index b = 0; b < rows; ++b, logits += classes) {
    const double most = *std::max_element(logits, logits + classes);
    double total = 0, own = NAN;  // which stays for a label that is out of range
    for (Index c = 0; c < classes; ++c) {
      total += e[c] = std::exp(logits[c] - most);
      if (c == labels[b]) own = logits[c] - most;
    }
    for (Index c = 0; c < classes; ++c) logits[c] = (e[c] / total - (c == labels[b])) / rows;
    loss += std::log(total) - own;
  }
  return loss / rows;
}

void sum_rows(const float* values, Index rows, Index columns, float* out) {
  std::vector<double> totals(columns);
  for (Index b = 0; b < rows; ++b, values += columns) {
    for (Index c = 0; c < columns; ++c) totals[c] += values[c];
  }
  std::copy(totals.begin(), totals.end(), out);
}

// One layer's seeds of its weights, winners and sticks, its temperature, and its winners' weight.
using LayerDraw = std::tuple<Seed, Seed, Seed, float, float>;

// A layer on one batch. Its scratch memory holds the drawn weights, their spreads, and its outputs
// before and after the activation. The weights' gradient takes their place.
struct LayerRun {
  const ChainLayer& layer;
  LayerDraw draw;
  Index rows;
  int threads;
  const float* x;
  float* weight;
  float* spreads = weight + padded(layer.weights());
  float* h = spreads + padded(layer.weights());
  float* out = h + padded(rows * layer.outputs());

  static Index padded(Index n) { return round_up(n, 16); }
  static Index size(const ChainLayer& layer, Index rows) {
    return 2 * padded(layer.weights()) + 2 * padded(rows * layer.outputs());
  }
  GateNoise gates() const { return {std::get<0>(draw), std::get<3>(draw), false}; }
  WinnerNoise winners() const { return {std::get<1>(draw), std::get<3>(draw), true}; }
  Blocks blocks() const { return {h, rows * layer.values.blocks, layer.values.rows, 1}; }

  void forward() const {
    const Index n = rows * layer.outputs();
    kernels().gated_weights_forward(layer.values, gates(), weight, spreads, threads);
    kernels().linear(
        {x, weight, layer.bias, rows, layer.values.inputs, layer.outputs(), false, false}, h,
        threads);
    if (layer.competes()) {
      kernels().compete_forward(blocks(), winners(), out, layer.winner_kl, threads);
      *layer.winner_kl /= rows;
    } else {
      std::transform(h, h + n, out, [&](float v) { return layer.relu && v <= 0 ? 0 : v; });
    }
  }

  // The weighted KL, whose gradients it writes.
  double kl(double weight) const {
    const Index n = layer.values.blocks;
    const Kumaraswamy sticks{layer.log_a, layer.log_b, n, std::get<2>(draw), layer.alpha};
    std::vector<float> prior(2 * n), grad_prior(2 * n);
    float of_sticks, of_gates;
    kernels().kumaraswamy_forward(sticks, prior.data(), &of_sticks, threads);
    kernels().gated_kl(layer.values, prior.data(), layer.weighted, weight, &of_gates, layer.grads,
                       grad_prior.data(), threads);
    kernels().kumaraswamy_backward(sticks, grad_prior.data(), weight, layer.grad_log_a,
                                   layer.grad_log_b, threads);
    return of_gates + weight * of_sticks;
  }

  // `grad` is that of `out`, and is used up. `grad_x` may be null.
  void backward(float* grad, float* grad_x) const {
    const Index inputs = layer.values.inputs, outputs = layer.outputs();
    if (layer.competes()) {
      kernels().compete_backward(blocks(), winners(), grad, std::get<4>(draw) / rows, grad,
                                 threads);
    }
    for (Index i = 0; layer.relu && i < rows * outputs; ++i) grad[i] = h[i] <= 0 ? 0 : grad[i];
    if (layer.bias) sum_rows(grad, rows, outputs, layer.grad_bias);
    if (grad_x) {
      kernels().linear({grad, weight, nullptr, rows, outputs, inputs, false, true}, grad_x,
                       threads);
    }
    kernels().linear({grad, x, nullptr, outputs, rows, inputs, true, true}, weight, threads);
    GatedGrads grads = layer.grads;
    grads.adds = true;
    kernels().gated_weights_backward(layer.values, gates(), weight, spreads, grads, threads);
  }
};

class ChainLoss {
 public:
  explicit ChainLoss(std::vector<ChainLayer> layers) : layers_(std::move(layers)) {}

  Index scratch_size(Index rows) const {
    Index size = 2 * gradient_size(rows);
    for (const ChainLayer& layer : layers_) size += LayerRun::size(layer, rows);
    return size;
  }

  // The negative log-likelihood and the weighted KL.
  std::array<double, 2> run(A x, A labels, Index rows, const std::vector<LayerDraw>& draws,
                            double kl_weight, A scratch, int threads) const {
    float *grad = scratch, *spare = grad + gradient_size(rows);
    float* free = spare + gradient_size(rows);
    std::vector<LayerRun> runs;
    for (const ChainLayer& layer : layers_) {
      const float* input = runs.empty() ? static_cast<float*>(x) : runs.back().out;
      runs.push_back({layer, draws.at(runs.size()), rows, threads, input, free});
      runs.back().forward();
      free += LayerRun::size(layer, rows);
    }
    std::copy_n(runs.back().out, rows * layers_.back().outputs(), grad);
    const double nll = cross_entropy(grad, labels, rows, layers_.back().outputs());
    double kl = 0;
    for (Index k = runs.size() - 1; k >= 0; --k, std::swap(grad, spare)) {
      kl += runs[k].kl(kl_weight);
      runs[k].backward(grad, k ? spare : nullptr);
    }
    return {nll, kl};
  }

 private:
  Index gradient_size(Index rows) const {
    Index widest = 0;
    for (const ChainLayer& layer : layers_) widest = std::max(widest, layer.outputs());
    return LayerRun::padded(rows * widest);
  }

  const std::vector<ChainLayer> layers_;
};

}  // namespace

void bind_chain(py::module_& m) {
  using namespace py::literals;
  py::class_<ChainLayer>(m, "ChainLayer")
      .def(py::init(&make_layer), "values"_a, "grads"_a, "winner_kl"_a, "blocks"_a, "competitors"_a,
           "inputs"_a, "relu"_a, "weighted"_a, "alpha"_a);
  py::class_<ChainLoss>(m, "ChainLoss")
      .def(py::init<std::vector<ChainLayer>>())
      .def("scratch_size", &ChainLoss::scratch_size)
      .def("run", &ChainLoss::run, "x"_a, "labels"_a, "rows"_a, "draws"_a, "kl_weight"_a,
           "scratch"_a, "threads"_a, kNoGil);
}

}  // namespace fastsb
