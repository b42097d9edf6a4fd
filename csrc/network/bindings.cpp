// A network's description and its calls: prediction, a loss with its gradients, and training.
#include "bindings.h"

#include <cmath>

#include "gaussian.h"
#include "network/call.h"
#include "optimizer.h"
#include "threads/trial.h"

namespace fastsb {
namespace {

// `given` has an entry for each of the network's masks, which is null for those that are ones.
void predict(const Network& net, A x, Index rows, const std::vector<A>& given, Index samples, A out,
             int threads) {
  NetworkCall call(net, samples, false);
  call.batch.x = x, call.batch.rows = rows, call.out = out;
  for (size_t i = 0; i < net.masks.size(); ++i) {
    const Masks& spec = net.masks[i];
    if (spec.kind != MaskKind::kGiven) continue;
    MaskValues& values = call.masks[i];
    values.start = given.at(i), values.layer_stride = spec.width;
    values.sample_stride = spec.layers * spec.width;
  }
  call.plan(threads);
  kernels().network_predict(call);
}

// One sample, under the masks of the network's only stack.
void predict_plain(const Network& net, A x, Index rows, A masks, A out, int threads) {
  constexpr Index kFewRows = 8;
  if (rows <= kFewRows && kernels().network_predict_rows(net, x, rows, masks, out)) return;
  predict(net, x, rows, {masks}, 1, out, threads);
}

// The terms are the negative log-likelihood and the KL term.
using Terms = std::pair<double, double>;

// Computes the negative ELBO of one batch after another, with its gradients in the same arrays.
class Loss {
 public:
  Loss(const Network& net, int likelihood, Index samples, A log_scale, A grad_log_scale,
       Index scales, float least_log_scale, Index seeds_per_step)
      : call_(net, samples, true),
        log_scale_(log_scale),
        grad_log_scale_(grad_log_scale),
        scales_(scales),
        least_log_scale_(least_log_scale),
        seeds_per_step_(seeds_per_step) {
    call_.likelihood = static_cast<Likelihood>(likelihood);
    call_.log_scale = log_scale_, call_.scale_per_output = scales > 1;
  }

  // The parameters are in the optimiser's order. One that has `users` is updated only in the steps
  // that reach one of those operations.
  struct Updates {
    const Optimizer* optimizer;
    std::vector<A> params, grads;
    std::vector<std::vector<Index>> users;
  };

  // Returns the terms of each step that it took. It stops after a loss that is not finite, which
  // it does not apply, and before a step whose sticks are not valid. Without `updates` it leaves
  // the parameters as they are.
  std::vector<Terms> run(A x, A y, A weights, A numbers, const std::vector<Index>& sizes, A seeds,
                         std::vector<A> factors, const std::vector<double>& learning_rates,
                         const std::vector<double>& kl_weights, const Updates* updates,
                         int threads) {
    const Network& net = call_.net;
    const bool classes = call_.likelihood == Likelihood::kCategorical;
    Batch& batch = call_.batch;
    batch = {x, classes ? A{0} : y, classes ? y : A{0}, weights, numbers, 0};
    std::vector<Terms> history;
    const std::int64_t* seed = seeds;
    for (size_t step = 0; step < sizes.size(); ++step, seed += seeds_per_step_) {
      batch.rows = sizes[step];
      take_factors(factors);
      if (!kernels().network_draw(call_, seed, threads)) break;
      call_.embedding_seed = seeds_per_step_ ? seed[0] ^ 1 : 0;
      call_.plan(threads);
      const TeamTrial trial(call_.sure_team, call_.team, 3 * call_.work);
      const int update_threads = call_.team > 1 ? trial.threads : threads;
      call_.team = trial.threads;
      const auto [nll, kl] = history.emplace_back(evaluate(kl_weights.at(step)));
      if (!std::isfinite(nll + kl) || !updates) break;
      update(*updates, learning_rates.at(step), update_threads);
      if (batch.numbers) {
        batch.numbers += batch.rows;
        continue;
      }
      batch.x += batch.rows * net.inputs;
      classes ? void(batch.labels += batch.rows)
              : void(batch.y += batch.rows * call_.target_rows());
      if (batch.weights) batch.weights += batch.rows * net.members;
    }
    return history;
  }

 private:
  // Points the dropouts at this step's factors, and moves `factors` on to the next step's.
  void take_factors(std::vector<A>& factors) {
    size_t taken = 0;
    for (size_t i = 0; i < call_.masks.size(); ++i) {
      const Masks& spec = call_.net.masks[i];
      if (spec.kind != MaskKind::kFactors) continue;
      MaskValues& values = call_.masks[i];
      values.start = factors.at(taken), values.layer_stride = call_.batch.rows * spec.width;
      values.sample_stride = spec.per_sample * values.layer_stride;
      const Index size = (spec.per_sample ? call_.samples : 1) * values.layer_stride;
      factors[taken++].value += size * sizeof(float);
    }
  }

  Terms evaluate(double kl_weight) {
    for (Index i = 0; i < scales_; ++i) {
      if (log_scale_[i] < least_log_scale_) log_scale_[i] = least_log_scale_;
    }
    kernels().network_loss(call_);
    call_.track();
    call_.return_mask_gradients();
    return {total_nll(), kernels().network_kl(call_, kl_weight)};
  }

  // Adds up the members' terms, with a Gaussian's normalising term and the gradient of its scale.
  double total_nll() const {
    const Batch& batch = call_.batch;
    const Index members = call_.net.members, terms = call_.members[0].losses.size();
    double weight = batch.weights ? 0 : members, nll = 0, gradient = 0;
    for (Index i = 0; batch.weights && i < batch.rows; ++i) {
      for (Index g = 0; g < members; ++g) weight += batch.weights[batch.row(i) * members + g];
    }
    if (batch.weights) weight /= batch.rows;
    for (Index o = 0; o < terms; ++o) {
      double loss = 0;
      for (const Member& member : call_.members) loss += member.losses[o];
      nll += loss;
      if (!scales_) continue;
      const Index scale = call_.scale_per_output * o;
      nll += weight * (log_scale_[scale] + kLogRootTwoPi);
      gradient = (call_.scale_per_output ? 0 : gradient) + weight - 2 * loss;
      if (grad_log_scale_) grad_log_scale_[scale] = static_cast<float>(gradient);
    }
    return nll;
  }

  void update(const Updates& updates, double lr, int threads) const {
    std::vector<A> grads = updates.grads;
    for (size_t i = 0; i < grads.size(); ++i) {
      bool reached = updates.users.at(i).empty();
      for (Index operation : updates.users[i]) {
        for (const Member& member : call_.members) reached |= member.reached.at(operation) > 0;
      }
      if (!reached) grads[i] = A{0};
    }
    updates.optimizer->step(updates.params, grads, lr, threads);
  }

  NetworkCall call_;
  float *const log_scale_, *const grad_log_scale_;
  const Index scales_;
  const float least_log_scale_;
  const Index seeds_per_step_;
};

using Four = std::array<A, 4>;
using KnotsFields = std::tuple<Index, Index, Index, float, float, float, float>;

Operation make_operation(Kind kind, std::vector<Index> sources, Index width,
                         const std::vector<Four>& values, const std::vector<Four>& grads,
                         const std::vector<std::array<A, 3>>& stats) {
  Operation op;
  op.kind = kind, op.sources = std::move(sources), op.width = width;
  for (const Four& arrays : values) op.values.push_back(layer_arrays(arrays));
  for (const Four& arrays : grads) op.grads.push_back(layer_arrays(arrays));
  for (const auto& arrays : stats) op.stats.push_back(running_stats(arrays));
  return op;
}

Masks make_masks(MaskKind kind, Index layers, Index width, const Four& arrays) {
  Masks masks;
  masks.kind = kind, masks.layers = layers, masks.width = width;
  masks.first = arrays[0], masks.second = arrays[1];
  masks.grad_first = arrays[2], masks.grad_second = arrays[3];
  return masks;
}

Embedding make_embedding(Index dense, Index channels, Index grids, Index table_rows, A whitener,
                         float jitter, const std::vector<KnotsFields>& fields) {
  std::vector<Knots> knots;
  for (const auto& [column, first, last, stretch, strength, dropout, divisor] : fields) {
    knots.push_back({column, first, last, stretch, strength, dropout, divisor});
  }
  return {dense, channels, grids, table_rows, whitener, jitter, knots};
}

Network make_network(Index inputs, Index members, bool separate_calls,
                     std::vector<Operation> operations, std::vector<Masks> masks,
                     std::optional<Embedding> embedding) {
  return {inputs,           members,
          separate_calls,   std::move(operations),
          std::move(masks), embedding.value_or(Embedding{})};
}

void bind_description(py::module_& m) {
  using namespace py::literals;
  py::enum_<Kind>(m, "OperationKind")
      .value("linear", Kind::kLinear)
      .value("embed", Kind::kEmbed)
      .value("activate", Kind::kActivate)
      .value("prelu", Kind::kPRelu)
      .value("scale", Kind::kScale)
      .value("batch_norm", Kind::kBatchNorm)
      .value("layer_norm", Kind::kLayerNorm)
      .value("log_softmax", Kind::kLogSoftmax)
      .value("add", Kind::kAdd)
      .value("multiply", Kind::kMultiply)
      .value("join", Kind::kJoin)
      .value("units", Kind::kUnits)
      .value("mask", Kind::kMask)
      .value("block", Kind::kBlock)
      .value("stack", Kind::kStack);
  py::enum_<MaskKind>(m, "MaskKind")
      .value("ones", MaskKind::kOnes)
      .value("given", MaskKind::kGiven)
      .value("factors", MaskKind::kFactors)
      .value("sticks", MaskKind::kSticks)
      .value("bernoulli", MaskKind::kBernoulli)
      .value("concrete", MaskKind::kConcrete)
      .value("ibp", MaskKind::kIbp);
#define FASTSB_FIELD(Type, name) def_readwrite(#name, &Type::name)
  py::class_<Operation>(m, "NetworkOperation")
      .def(py::init(&make_operation))
      .def_property("function", nullptr,
                    [](Operation& op, int number) { op.function = static_cast<Function>(number); })
      .def_property(
          "activation", nullptr,
          [](Operation& op, int number) { op.activation = static_cast<Activation>(number); })
      .FASTSB_FIELD(Operation, layers)
      .FASTSB_FIELD(Operation, weight_size)
      .FASTSB_FIELD(Operation, vector_size)
      .FASTSB_FIELD(Operation, needs_gradient)
      .FASTSB_FIELD(Operation, a)
      .FASTSB_FIELD(Operation, b)
      .FASTSB_FIELD(Operation, eps)
      .FASTSB_FIELD(Operation, cutoff)
      .FASTSB_FIELD(Operation, momentum)
      .FASTSB_FIELD(Operation, transposed)
      .FASTSB_FIELD(Operation, centred)
      .FASTSB_FIELD(Operation, norm)
      .FASTSB_FIELD(Operation, fixed)
      .FASTSB_FIELD(Operation, layer_norm)
      .FASTSB_FIELD(Operation, groups)
      .FASTSB_FIELD(Operation, start)
      .FASTSB_FIELD(Operation, masks)
      .FASTSB_FIELD(Operation, layer)
      .FASTSB_FIELD(Operation, block_end);
  py::class_<Masks>(m, "NetworkMasks")
      .def(py::init(&make_masks))
      .FASTSB_FIELD(Masks, per_sample)
      .FASTSB_FIELD(Masks, temperature)
      .FASTSB_FIELD(Masks, rate)
      .FASTSB_FIELD(Masks, alpha)
      .FASTSB_FIELD(Masks, prior_alpha)
      .FASTSB_FIELD(Masks, prior_beta)
      .FASTSB_FIELD(Masks, softplus_floor)
      .FASTSB_FIELD(Masks, kl_scale)
      .FASTSB_FIELD(Masks, layer_cost)
      .FASTSB_FIELD(Masks, free_layers)
      .FASTSB_FIELD(Masks, stack);
#undef FASTSB_FIELD
  py::class_<Embedding>(m, "Embedding")
      .def(py::init(&make_embedding), "dense"_a, "channels"_a, "grids"_a, "table_rows"_a,
           "whitener"_a, "jitter"_a, "knots"_a);
}

}  // namespace

void bind_network(py::module_& m) {
  using namespace py::literals;
  bind_description(m);
  py::class_<Network>(m, "Network")
      .def(py::init(&make_network), "inputs"_a, "members"_a, "separate_calls"_a, "operations"_a,
           "masks"_a, "embedding"_a)
      .def("predict", &predict, kNoGil)
      .def("predict_plain", &predict_plain, kNoGil);
  py::class_<Loss::Updates>(m, "NetworkUpdates")
      .def(py::init<const Optimizer*, std::vector<A>, std::vector<A>,
                    std::vector<std::vector<Index>>>(),
           "optimizer"_a, "params"_a, "grads"_a, "users"_a, py::keep_alive<1, 2>());
  py::class_<Loss>(m, "NetworkLoss")
      .def(py::init<const Network&, int, Index, A, A, Index, float, Index>(), "network"_a,
           "likelihood"_a, "samples"_a, "log_scale"_a, "grad_log_scale"_a, "scales"_a,
           "least_log_scale"_a, "seeds_per_step"_a, py::keep_alive<1, 2>())
      .def("run", &Loss::run, kNoGil);
}

}  // namespace fastsb
