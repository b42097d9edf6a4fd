// One call of a network: its masks, the paths that its samples take, and where their rows lie.
//
// Samples run together for as long as their masks agree. A path is a run of operations on one such
// group. It ends at the output, or at an operation that parts the group into further paths. The
// paths are walked depth first, forward on the way down and backward on the way up, so each value
// needs one sheet however many samples there are.
#pragma once

#include <memory>
#include <optional>

#include "network/network.h"
#include "sampling/beta.h"

namespace fastsb {

// The masks (members, samples, layers, rows, width) of one call. Masks for the units have one row.
struct MaskValues {
  const float* start = nullptr;
  Index sample_stride = 0, layer_stride = 0;
  std::vector<float> drawn, grads;
  std::vector<std::int64_t> depths;
  // Each call of the model has its own masks, and they lie one after another.
  std::vector<std::uint64_t> seeds;
  std::optional<Sticks> sticks;
  std::vector<float> logits, uniforms, slopes;
};

struct Path {
  // These operations run in a line. The next one, if there is one, parts the samples.
  Range operations;
  Range samples;     // These are positions in the member's `samples`.
  Index moments;     // The moments of the path's batch norms start at this offset.
  Index end;         // The path's descendants follow it, up to this path.
  Index stack = -1;  // The path ends in this entry of the member's `stacks`.
  // This linear layer computes only these entries of the member's `live_units`.
  Index partial_linear = -1;
  Range live{};
};

// A stack on the samples of one path.
struct StackCall {
  Index operation;
  // These copies are empty if the masks are read in place.
  std::vector<float> gathered, gathered_grads;
  const float* masks;
  float* grad_masks;
  std::optional<StackPlan> plan;
  Index moments;
  std::vector<Index> path_of_leaf;  // This has an entry for each node.
};

struct Member {
  std::vector<Index> rows;  // The member learns from these rows of the batch.
  Index batch, columns, stride;
  std::vector<Index> in_order;  // These are the offsets of evenly spaced rows.
  std::vector<Path> paths;
  std::vector<Index> samples, live_units;
  std::vector<StackCall> stacks;
  std::vector<float> moments;
  // These count each operation's layers that have gradients in this call, and that had in the last.
  std::vector<Index> reached, stale;
  std::vector<double> losses;  // A Gaussian has one for each output, without the normalising term.
};

// These are the offsets of an operation's sheets in a worker's scratch memory. A stack's are those
// of its walk and of its tape.
struct Sheets {
  Index value, gradient, spare;
};

// The data of a step. With `numbers`, the batch is those rows of x, y and the weights.
struct Batch {
  const float *x, *y;
  const std::int64_t* labels;
  const float* weights;  // (rows, members), or null
  const std::int64_t* numbers;
  Index rows;

  Index row(Index i) const { return numbers ? numbers[i] : i; }
};

class NetworkCall {
 public:
  NetworkCall(const Network& net, Index samples, bool learns);

  const Network& net;
  const Index samples;  // Each member has this many samples.
  const bool learns;
  Batch batch{};
  std::vector<MaskValues> masks;
  std::vector<Member> members;

  // Training reads these.
  Likelihood likelihood = Likelihood::kGaussian;
  const float* log_scale = nullptr;
  bool scale_per_output = false;
  std::uint64_t embedding_seed = 0;
  // Prediction writes (members, samples, rows, outputs) here.
  float* out = nullptr;

  // Threads take whole members or whole chunks of rows. Only a lone member's step is shared.
  int workers = 1, team = 1;
  int sure_team = 1;           // This many threads pay even if the cores are slow to exchange rows.
  Index work = 0;              // This estimates the operations of the forward pass.
  std::vector<Sheets> sheets;  // Each value has an entry.
  Index staging, targets, dense, shares, knots;

  // Finds the paths for the batch and the masks, and lays out the scratch memory.
  void plan(int threads);
  // Adds the step's batch statistics to the running ones.
  void track() const;
  // Adds the gradients of the masks that stacks have gathered to those of the drawn masks.
  void return_mask_gradients();

  Index target_rows() const;
  float* scratch(int worker) const { return scratch_.get() + worker * worker_size_; }
  // Returns the offset of a sample's masks for an operation's first layer.
  Index mask_offset(const Operation& op, Index member, Index sample) const {
    const MaskValues& values = masks[op.masks];
    return (member * samples + sample) * values.sample_stride +
           (net.masks[op.masks].hidden_layers() + op.layer) * values.layer_stride;
  }
  const float* masks_of(const Operation& op, Index member, Index sample) const {
    return masks[op.masks].start + mask_offset(op, member, sample);
  }
  // Returns whether a sample leaves out the block that `op` opens.
  bool skips(const Operation& op, Index member, Index sample) const;

 private:
  struct Free {
    void operator()(float* memory) const { ::operator delete(memory, std::align_val_t{64}); }
  };

  void add_path(Index member, Index first_operation, Range samples, int threads);
  void list_live_units(Index member, Path& path);
  void part_by_masks(Index member, Index operation, Range samples, int threads);
  void add_stack(Index member, Index path, int threads);
  void gather_masks(Index member, Range samples, StackCall& stack, StackShape& shape);
  void lay_out(int threads);
  void track(Index member, Index only_sample) const;

  std::vector<Index> masked_linears_;  // Each operation has an entry, as `masked_linear` gives it.
  Index worker_size_ = 0, capacity_ = 0;
  std::unique_ptr<float, Free> scratch_;
};

}  // namespace fastsb
