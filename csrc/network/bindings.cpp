// A network's calls. Each is planned first, so that Python can allocate its scratch memory.
#include "bindings.h"

#include <cmath>

#include "gaussian.h"
#include "network/network.h"
#include "sampling/beta.h"

namespace fastsb {
namespace {

// Lays out the scratch memory for planned members, and returns its size.
Index allocate(const Network& net, NetworkBatch& batch, int threads) {
  const bool learns = batch.grads;
  const Embedding& embedding = net.embedding;
  const Index features = net.features(), rows = learns ? batch.rows : batch.members[0].plan.batch;
  Index end = 0, walk = 0, tape = 0, work = 0;
  const auto take = [&](Index size) {
    size = round_up(size, kRowGrain);
    return (end += size) - size;
  };
  for (Member& member : batch.members) {
    member.moments = take(member.plan.moments_size());
    member.weight = take(net.embeds * net.width * features);
    walk = std::max(walk, member.plan.scratch(true, learns).size);
    tape = std::max(tape, member.plan.tape_rows_size());
    work += member.plan.moments_size() / kMoments * net.width * batch.rows;
  }
  batch.first_worker = end, end = 0;
  const Index tasks = learns ? net.members : batch.members[0].plan.chunks();
  batch.workers = useful_threads(std::min<Index>(threads, tasks), work, 1 << 19);

  NetworkScratch& at = batch.at;
  const Index knots = rows * embedding.knots.size();
  at.pitch = round_up(rows, kRowGrain) | kRowGrain;
  at.dense = take(rows * round_up(embedding.dense, kRowGrain));
  at.shares = take(2 * knots), at.knots = take(knots);
  at.walk = take(walk), at.tape = take(tape);
  // It also holds the embedding's noise.
  at.staging = take(std::max(rows * (round_up(features, kRowGrain) + kRowGrain), 2 * knots));
  at.weights = take(net.embeds * features * round_up(net.width, kRowGrain));
  at.feature_gradient = take(learns * net.embeds * features * at.pitch);
  at.weight_gradient = take(learns * net.embeds * features * net.width);
  at.table_gradient = take(learns * embedding.table_rows * round_up(embedding.channels, kRowGrain));
  at.rows = take((2 * net.outputs + 2) * at.pitch);
  at.worker_size = end;
  return batch.first_worker + batch.workers * at.worker_size;
}

StackShape shape_of(const Network& net, Index samples, Index rows) {
  const InputLayer input = net.mask_input ? InputLayer::kMasked : InputLayer::kUnmasked;
  return {samples,   net.layers + net.mask_input,
          net.width, rows,
          true,      false,
          true,      net.cutoff,
          input,     net.features()};
}

class Prediction {
 public:
  Prediction(const Network& net, A x, Index rows, A masks, Index samples, A out, int threads)
      : net_(net) {
    batch_.x = x, batch_.rows = rows, batch_.out = out;
    const StackShape shape = shape_of(net, samples, rows);
    const Grid grid(chunk_rows(rows, net.width, 1, false), 1, 1, 0, net.width);
    for (Index g = 0; g < net.members; ++g) {
      const float* own = static_cast<float*>(masks) + g * samples * shape.layers * net.width;
      batch_.members.push_back({{shape, grid, own, Pass::kForward, 1}, {}, own, 0, 0});
    }
    scratch_size = allocate(net, batch_, threads);
  }

  void run(A scratch) { kernels().network_predict(net_, batch_, scratch); }

  Index scratch_size;

 private:
  const Network& net_;
  NetworkBatch batch_{};
};

// The negative ELBO of one batch after another, with its gradients in the same arrays.
class Loss {
 public:
  Loss(const Network& net, NetworkArrays grads, int likelihood, Index samples, float temperature,
       std::array<double, 2> prior, double kl_scale, double layer_cost, Index free_layers)
      : net_(net),
        grads_(std::move(grads)),
        samples_(samples),
        sticks_(net.layers + net.mask_input),
        temperature_(temperature),
        prior_(prior),
        kl_scale_(kl_scale),
        layer_cost_(layer_cost),
        free_layers_(free_layers),
        masks_(net.members * samples * sticks_ * net.width),
        grad_masks_(masks_.size()),
        depths_(net.members * samples),
        stale_(net.members, net.layers) {
    batch_.likelihood = static_cast<Likelihood>(likelihood);
    batch_.grads = &grads_, batch_.grad_masks = grad_masks_.data();
  }

  // Draws the structures, and returns the size of the scratch memory; -1 for invalid sticks.
  Index plan(A x, A y, A weights, Index rows, Seed seed, int threads) {
    const Sticks& sticks = drawn_.emplace(net_.values.log_a, net_.values.log_b, sticks_, true);
    if (!sticks.valid()) return -1;
    const bool classes = batch_.likelihood == Likelihood::kCategorical;
    batch_.x = x, batch_.rows = rows, batch_.weights = weights, batch_.seed = seed;
    batch_.y = classes ? A{0} : y, batch_.labels = classes ? y : A{0};
    kernels().structure_forward(structure(), false, masks_.data(), depths_.data(), 1);
    batch_.members.clear();
    for (Index g = 0; g < net_.members; ++g) {
      std::vector<Index> own(rows);
      Index n = 0;
      for (Index b = 0; b < rows; ++b) {
        own[n] = b, n += !batch_.weights || batch_.weights[b * net_.members + g] != 0;
      }
      const float* masks = masks_.data() + g * samples_ * sticks_ * net_.width;
      StackPlan plan(shape_of(net_, samples_, n), {n, 1, 1, 0, net_.width}, masks, Pass::kFused,
                     net_.members == 1 ? threads : 1);
      batch_.members.push_back({std::move(plan), std::move(own), masks, 0, 0, stale_[g]});
    }
    return allocate(net_, batch_, threads);
  }

  // The negative log-likelihood and the weighted KL.
  std::array<double, 2> run(A scratch, double kl_weight) {
    for (size_t s = 0; s < depths_.size(); ++s) {
      std::fill_n(&grad_masks_[s * sticks_ * net_.width], depths_[s] * net_.width, 0.0f);
    }
    kernels().network_loss(net_, batch_, scratch);
    double nll = 0;
    for (Index g = 0; g < net_.members; ++g) {
      const Member& member = batch_.members[g];
      const float* moments = static_cast<float*>(scratch) + member.moments;
      track(member.plan, moments, net_.stats[g]);
      if (net_.input_stats.mean) track_input(moments);
      nll += member.loss, stale_[g] = member.plan.depth - 1;
    }
    if (batch_.likelihood == Likelihood::kGaussian) {
      const double count = net_.outputs * total_weight();
      *grads_.log_scale = static_cast<float>(count - 2 * nll);
      nll += count * (*net_.values.log_scale + kLogRootTwoPi);
    }
    return {nll, differentiate_sticks(kl_weight)};
  }

 private:
  Structure structure() const {
    return {drawn_->a.data(), drawn_->b.data(), net_.members * samples_, sticks_, net_.width,
            batch_.seed,      temperature_};
  }

  double total_weight() const {
    if (!batch_.weights) return net_.members;
    double total = 0;
    for (Index i = 0; i < batch_.rows * net_.members; ++i) total += batch_.weights[i];
    return total / batch_.rows;
  }

  // As torch's batch norm does. The input layer's activations come first, and are all there.
  void track_input(const float* moments) const {
    const RunningStats& stats = net_.input_stats;
    const double unbias = batch_.rows / (batch_.rows - 1.0);
    for (Index u = 0; u < net_.width; ++u, moments += kMoments) {
      stats.mean[u] += kNormMomentum * (moments[kMean] - stats.mean[u]);
      stats.var[u] += kNormMomentum * (unbias * moments[kVariance] - stats.var[u]);
    }
    ++*stats.count;
  }

  double differentiate_sticks(double kl_weight) const {
    kernels().structure_backward(structure(), depths_.data(), grad_masks_.data(), grads_.log_a,
                                 grads_.log_b, 1);
    std::vector<float> a(sticks_), b(sticks_);
    float kl;
    beta_kl(
        {drawn_->a.data(), drawn_->b.data(), sticks_, prior_[0], prior_[1], kl_weight * kl_scale_},
        &kl, a.data(), b.data());
    for (Index k = 0; k < sticks_; ++k) grads_.log_a[k] += a[k], grads_.log_b[k] += b[k];
    drawn_->chain(grads_.log_a, grads_.log_b);
    return kl + charge_for_size(kl_weight * layer_cost_);
  }

  // cost E[pi_j] for each layer j that is not free. Its gradient in ln a_k, for k <= j, is that
  // times 1 - E[nu_k].
  double charge_for_size(double cost) const {
    if (cost == 0) return 0;
    const auto mean = [&](Index k) { return 1 / (1 + double{drawn_->b[k]} / drawn_->a[k]); };
    std::vector<double> rates(sticks_);
    for (Index k = 0; k < sticks_; ++k) rates[k] = mean(k) * (k ? rates[k - 1] : 1);
    double total = 0;
    for (Index k = sticks_ - 1; k >= 0; --k) {
      if (k >= free_layers_) total += cost * rates[k];
      const float gradient = static_cast<float>((1 - mean(k)) * total);
      grads_.log_a[k] += gradient, grads_.log_b[k] -= gradient;
    }
    return total;
  }

  const Network& net_;
  const NetworkArrays grads_;
  const Index samples_, sticks_;
  const float temperature_;
  const std::array<double, 2> prior_;
  const double kl_scale_, layer_cost_;
  const Index free_layers_;
  std::vector<float> masks_, grad_masks_;
  std::vector<std::int64_t> depths_, stale_;
  std::optional<Sticks> drawn_;
  NetworkBatch batch_{};
};

using Four = std::array<A, 4>;
using Stats = std::array<A, 3>;
using KnotsFields = std::tuple<Index, Index, Index, float, float, float, float>;

NetworkArrays make_arrays(Four input, std::vector<Four> stacks, A head_weight, A head_bias, A log_a,
                          A log_b, A log_scale, A table, A log_gain) {
  std::vector<LayerArrays> each;
  for (const Four& stack : stacks) each.push_back(layer_arrays(stack));
  return {layer_arrays(input), each,  head_weight, head_bias, log_a, log_b,
          log_scale,           table, log_gain};
}

Embedding make_embedding(Index dense, Index channels, Index grids, Index table_rows, A whitener,
                         float jitter, std::vector<KnotsFields> fields) {
  std::vector<Knots> knots;
  for (const auto& [column, first, last, stretch, strength, dropout, divisor] : fields) {
    knots.push_back({column, first, last, stretch, strength, dropout, divisor});
  }
  return {dense, channels, grids, table_rows, whitener, jitter, knots};
}

Network make_network(NetworkArrays values, Stats input_stats, std::vector<Stats> stats,
                     std::optional<Embedding> embedding, Index inputs, Index width, Index layers,
                     Index outputs, bool mask_input, float slope, float cutoff) {
  std::vector<RunningStats> each;
  for (const Stats& own : stats) each.push_back(running_stats(own));
  const Index members = values.stacks.size();
  return {members,
          inputs,
          width,
          layers,
          outputs,
          embedding.has_value(),
          embedding.value_or(Embedding{}),
          mask_input,
          each.at(0).mean != nullptr,
          slope,
          cutoff,
          values,
          running_stats(input_stats),
          each};
}

}  // namespace

void bind_network(py::module_& m) {
  using namespace py::literals;
  py::class_<NetworkArrays>(m, "NetworkArrays")
      .def(py::init(&make_arrays), "input"_a, "stacks"_a, "head_weight"_a, "head_bias"_a, "log_a"_a,
           "log_b"_a, "log_scale"_a, "table"_a, "log_gain"_a);
  py::class_<Embedding>(m, "Embedding")
      .def(py::init(&make_embedding), "dense"_a, "channels"_a, "grids"_a, "table_rows"_a,
           "whitener"_a, "jitter"_a, "knots"_a);
  py::class_<Network>(m, "Network")
      .def(py::init(&make_network), "values"_a, "input_stats"_a, "stats"_a, "embedding"_a,
           "inputs"_a, "width"_a, "layers"_a, "outputs"_a, "mask_input"_a, "slope"_a, "cutoff"_a);
  py::class_<Prediction>(m, "NetworkPrediction")
      .def(py::init<const Network&, A, Index, A, Index, A, int>(), "network"_a, "x"_a, "rows"_a,
           "masks"_a, "samples"_a, "out"_a, "threads"_a, py::keep_alive<1, 2>())
      .def_readonly("scratch_size", &Prediction::scratch_size)
      .def("run", &Prediction::run, kNoGil);
  py::class_<Loss>(m, "NetworkLoss")
      .def(py::init<const Network&, NetworkArrays, int, Index, float, std::array<double, 2>, double,
                    double, Index>(),
           "network"_a, "grads"_a, "likelihood"_a, "samples"_a, "temperature"_a, "prior"_a,
           "kl_scale"_a, "layer_cost"_a, "free_layers"_a, py::keep_alive<1, 2>())
      .def("plan", &Loss::plan, "x"_a, "y"_a, "weights"_a, "rows"_a, "seed"_a, "threads"_a, kNoGil)
      .def("run", &Loss::run, "scratch"_a, "kl_weight"_a, kNoGil);
}

}  // namespace fastsb
