// A whole dense network, or an ensemble of them: input layer, stack, head and likelihood. Its
// definition is kernels/reference/_network.py. The input layer is the first of the stack's tree,
// and the head and the likelihood are its leaves, so one walk gives the loss and every gradient.
#pragma once

#include <vector>

#include "stack/plan.h"

namespace fastsb {

enum class Likelihood { kGaussian, kCategorical, kResidualScale };

// The parameters, or their gradients. Those of the input layer and the head have a members' axis.
struct NetworkArrays {
  LayerArrays input;
  std::vector<LayerArrays> stacks;
  float *head_weight, *head_bias, *log_a, *log_b, *log_scale, *table, *log_gain;
};

// How one column of x is read between the knots first + [0, last + 1] of the table.
struct Knots {
  Index column, first, last;
  float stretch, strength, dropout, divisor;
};

// The features are x's first `dense` columns, then `channels` for each `grids` entries of `knots`.
struct Embedding {
  Index dense, channels, grids, table_rows;
  const float* whitener;
  float jitter;
  std::vector<Knots> knots;

  Index columns() const { return grids ? knots.size() / grids : 0; }
  Index features() const { return dense + columns() * channels; }
};

struct Network {
  Index members, inputs, width, layers, outputs;
  bool embeds;  // the input weight is then (members, features, width), and not (width, inputs)
  Embedding embedding;
  bool mask_input, norm;
  float slope, cutoff;
  NetworkArrays values;
  RunningStats input_stats;  // of torch's batch norm, with one count
  std::vector<RunningStats> stats;

  Index features() const { return embeds ? embedding.features() : inputs; }
};

// Offsets in scratch memory. Rows of the batch are padded to `pitch`.
struct NetworkScratch {
  Index pitch;
  Index dense, shares, knots;  // of a batch or a chunk, for all members
  Index walk, tape, staging, feature_gradient, weights, weight_gradient, table_gradient, rows;
  Index worker_size;
};

struct Member {
  StackPlan plan;
  std::vector<Index> rows;  // of the batch, that it learns from
  const float* masks;
  Index moments, weight;   // offsets in scratch memory
  Index stale_layers = 0;  // of its dW, that may not be zero
  double loss = 0;         // without the Gaussian's normalising term
};

// A call. Without `grads` it predicts.
struct NetworkBatch {
  const float* x;
  Index rows;
  const float* y;
  const std::int64_t* labels;
  const float* weights;  // (rows, members), or null
  Likelihood likelihood;
  std::uint64_t seed;
  const NetworkArrays* grads;
  float* grad_masks;
  float* out;  // (members, samples, outputs, rows)

  std::vector<Member> members;
  NetworkScratch at;
  Index first_worker;
  int workers;
};

}  // namespace fastsb
