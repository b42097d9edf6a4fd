// A whole dense network, or an ensemble of them, as a list of operations. Its definition is
// kernels/reference/_network.py, and kernels/cpu/_operations.py writes this flat form of it.
//
// Every value is a sheet of unit-major rows, as in the stack. Value 0 is the input, operation i
// makes value i + 1, and the last value is the output.
#pragma once

#include <vector>

#include "stack/plan.h"

namespace fastsb {

// These two have the order of FUNCTIONS and LIKELIHOODS in kernels/network.py.
enum class Function {
  kAffine,
  kLeakyRelu,
  kClamp,
  kElu,
  kSoftplus,
  kGelu,
  kGeluTanh,
  kSilu,
  kMish,
  kTanh,
  kSigmoid,
  kLogSigmoid,
  kSoftsign,
  kHardswish,
  kHardsigmoid,
  kClip,
  kThreshold,
  kHardshrink,
  kLog,
  kSqrt,
  kReciprocal,
  kExp,
};
enum class Likelihood { kGaussian, kCategorical, kResidualScale, kBernoulli, kHeteroscedastic };

// How one column of x is read between the knots first + [0, last + 1] of the table.
struct Knots {
  Index column, first, last;
  float stretch, strength, dropout, divisor;
};

// The features are x's first `dense` columns, then `channels` for each `grids` entries of `knots`.
struct Embedding {
  Index dense = 0, channels = 0, grids = 0, table_rows = 0;
  const float* whitener = nullptr;
  float jitter = 0;
  std::vector<Knots> knots;

  Index columns() const { return grids ? knots.size() / grids : 0; }
  Index features() const { return dense + columns() * channels; }
};

enum class MaskKind {
  kOnes,
  kGiven,    // The caller passes masks for the units, as prediction does.
  kFactors,  // The caller passes one layer of masks for each row, as torch's dropout needs.
  kSticks,
  kBernoulli,
  kConcrete,
  kIbp,
};

// A distribution over `layers` layers of masks.
struct Masks {
  MaskKind kind = MaskKind::kOnes;
  Index layers = 1, width = 0;
  bool per_sample = true;  // If it is false, the samples share one draw.
  // These are ln a and ln b, or a Concrete dropout's logits and nothing.
  const float *first = nullptr, *second = nullptr;
  float *grad_first = nullptr, *grad_second = nullptr;
  double temperature = 1;
  double rate = 1;   // This is the sticks' greatest keep rate, or a Bernoulli's p.
  double alpha = 1;  // This is IBP dropout's concentration, or Concrete dropout's length scale.
  // The sticks' prior has one pair of values for all the sticks, or one for each.
  std::vector<double> prior_alpha, prior_beta;
  // If it is positive, a = softplus(first) + softplus_floor, and b follows from `second` likewise.
  double softplus_floor = 0;
  double kl_scale = 1, layer_cost = 0;
  Index free_layers = 0;
  Index stack = 0;  // A Concrete dropout's KL term reads the weights of this operation.

  bool per_row() const { return kind == MaskKind::kFactors || kind >= MaskKind::kBernoulli; }
  bool learns() const { return grad_first || grad_second; }
  // A cap on the keep rate is a fixed stick before the first, whose masks are drawn but not used.
  Index hidden_layers() const { return kind == MaskKind::kSticks && rate < 1; }
  Index seeds_per_draw() const { return kind == MaskKind::kIbp ? 2 : kind >= MaskKind::kSticks; }
};

// The last three kinds may part the samples, which then go on one group after another.
enum class Kind {
  kLinear,
  kEmbed,  // Makes the features. The table and the gains' logarithms are `weight` and `gain`.
  kActivate,
  kPRelu,  // The slopes are `gain`.
  kScale,
  kBatchNorm,
  kLayerNorm,
  kLogSoftmax,
  kAdd,
  kMultiply,
  kJoin,
  kUnits,
  kMask,   // With one source y it gives z y. With a second, h, it gives h + z (y - a h).
  kBlock,  // Passes its source on. Samples with dead masks skip to the kMask at `block_end`.
  kStack,
};

struct Operation {
  Kind kind;
  std::vector<Index> sources;
  Index width;
  // Each member has an entry in these three.
  std::vector<LayerArrays> values, grads;
  std::vector<RunningStats> stats;
  Index layers = 1;
  // These sizes count the values in one layer of one member.
  Index weight_size = 0, vector_size = 0;
  bool needs_gradient = false;

  Function function = Function::kAffine;
  Activation activation = Activation::kLeakyRelu;
  float a = 0, b = 0;  // A stack's slope and kAdd's factor are `a`.
  float eps = 0, cutoff = -1;
  double momentum = -1;  // A negative momentum averages all the batches evenly.
  bool transposed = false, centred = true, norm = false, fixed = false, layer_norm = false;
  Index groups = 1, start = 0;
  // The operation reads this entry of the network's masks, from this layer on.
  Index masks = -1, layer = 0;
  Index block_end = 0;

  bool parts_samples() const { return kind >= Kind::kMask; }
};

struct Network {
  Index inputs, members;
  bool separate_calls;
  std::vector<Operation> operations;
  std::vector<Masks> masks;
  Embedding embedding;

  Index output() const { return operations.size(); }
  Index width(Index value) const { return value ? operations[value - 1].width : inputs; }
  Index outputs() const { return width(output()); }
  bool embeds() const { return operations[0].kind == Kind::kEmbed; }
  bool needs_gradient(Index value) const { return value && operations[value - 1].needs_gradient; }
};

}  // namespace fastsb
