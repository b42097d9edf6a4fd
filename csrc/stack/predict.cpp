// The dense forward pass with fixed statistics and no tape. Rows of the batch are then independent:
// a thread takes kChunk of them through every sample and layer, in five sheets of (width, kChunk).
#include "entry_points.h"
#include "simd/gemm.h"
#include "simd/transpose.h"
#include "stack/activation.h"

namespace fastsb::FASTSB_ISA {
namespace {

constexpr Index kStreamFrom = 1 << 23;  // floats of output

struct Chunk {
  const StackPlan& plan;
  const StackInputs& in;
  const Affine* affines;  // by layer and unit
  float* scratch;
  const float **current, **next;  // each unit's row before and after the running layer
  Index first_row, rows, columns;

  // A unit's state alternates between kEven and kOdd, as a layer reads all rows while it writes.
  enum Sheet { kInput, kFirstLayer, kEven, kOdd, kMasks };
  float* row(Sheet sheet, Index unit) const {
    return scratch + (sheet * plan.width + unit) * kChunk;
  }

  void load_sheet(const float* source, Sheet sheet) const {
    to_unit_major(source + first_row * plan.width, rows, plan.width, {0, columns}, {0, plan.width},
                  [start = row(sheet, 0)](Index u) { return start + u * kChunk; });
  }

  void load_input(Index sample) const {
    load_sheet(in.h + sample * plan.batch * plan.width, kInput);
    for (Index u = 0; u < plan.width; ++u) current[u] = row(kInput, u);
  }

  // Calls emit(unit)(b, normalised activation) for the branch's units.
  template <class Emit>
  void activate(Index layer, const Branch& branch, Emit emit) const {
    const Index width = plan.width, *units = plan.units.data();
    const float* weight = in.weight + layer * width * width;
    product(
        branch.activations, {0, columns}, {0, width}, OneTap{},
        [=](Index i) { return weight + units[i] * width; }, [](Index j) { return j; },
        [state = current](Index j) { return state[j]; },
        [&](Index i) FASTSB_LAMBDA {
          const Index parameter = layer * width + units[i];
          return [affine = affines[parameter], bias = value_or(in.bias, parameter, 0),
                  slope = in.slope, sink = emit(units[i])](Index b, Vec v)
                     FASTSB_LAMBDA { sink(b, affine(leaky(v + bias, slope))); };
        });
  }

  // The sink that masks a unit's activation and adds it to the state.
  template <bool RowMasks>
  FASTSB_INLINE auto residual(const float* masks, Index unit) const {
    const float *source = current[unit], *mask = row(kMasks, unit);
    float* target = row(source == row(kEven, unit) ? kOdd : kEven, unit);
    next[unit] = target;
    const float z = RowMasks ? 0 : masks[unit], cutoff = plan.cutoff;
    return [=](Index b, Vec y) FASTSB_LAMBDA {
      const Vec factor = RowMasks ? apply_cutoff(load(mask + b), cutoff) : splat(z);
      store(target + b, fma(y, factor, load(source + b)));
    };
  }

  template <bool RowMasks>
  void run_layer(Index layer, Index sample) const {
    const bool shared = plan.pooled(layer);
    const Branch& branch = plan.branch(layer, sample);
    const Range live = branch.activations;
    if (live.size() == 0) return;
    const float* masks = in.masks + plan.mask_offset(sample, layer);
    if (RowMasks) load_sheet(masks, kMasks);
    if (!shared) {
      activate(layer, branch, [&](Index u) FASTSB_LAMBDA { return residual<RowMasks>(masks, u); });
    }
    for (Index i = live.begin; i < live.end; ++i) {
      const Index u = plan.units[i];
      if (shared) {
        if (!RowMasks && !is_live(masks[u], plan.cutoff)) continue;
        const auto sink = residual<RowMasks>(masks, u);
        const float* y = row(kFirstLayer, u);
        for (Index b = 0, end = columns; b < end; b += kLanes) sink(b, load(y + b));
      }
      current[u] = next[u];
    }
  }

  void store_output(float* target) const {
    const Index width = plan.width;
    const auto state = [table = current](Index u) { return table[u]; };
    if (plan.samples * plan.batch * width < kStreamFrom) {
      return to_row_major(target, rows, width, {0, columns}, {0, width}, state);
    }
    for (Index b = 0; b < rows; b += kLanes) {
      float* staging = row(kMasks, 0);
      const Index n = std::min<Index>(kLanes, rows - b);
      to_row_major(staging, n, width, {0, kLanes}, {0, width},
                   [&](Index u) { return state(u) + b; });
      stream(staging, n * width, target + b * width);
    }
  }

  void run(Range samples, float* out) const {
    if (plan.shared_input) {
      load_input(0);
      if (plan.depth > 0) {
        activate(0, plan.branch(0, 0), [&](Index u) {
          return [target = row(kFirstLayer, u)](Index b, Vec y) { store(target + b, y); };
        });
      }
    }
    for (Index s = samples.begin; s < samples.end; ++s) {
      if (!plan.shared_input) load_input(s);
      for (Index u = 0; u < plan.width; ++u) current[u] = row(kInput, u);
      for (Index layer = 0; layer < plan.depth; ++layer) {
        plan.row_masks ? run_layer<true>(layer, s) : run_layer<false>(layer, s);
      }
      store_output(out + (s * plan.batch + first_row) * plan.width);
    }
  }
};

}  // namespace

void stack_predict(const StackPlan& plan, const StackInputs& in, float* out, float* scratch) {
  std::vector<Affine> affines;
  affines.reserve(plan.depth * plan.width);
  for (Index i = 0; i < plan.depth * plan.width; ++i) {
    affines.emplace_back(in, i);
  }
  const Index table = 2 * plan.width + 16;  // threads' tables share no cache line
  std::vector<const float*> tables(plan.threads * table);
  parallel(plan.threads, [&](Team team) {
    const float** current = tables.data() + team.rank * table;
    // Pairs of chunk and sample are shared out, so a single chunk still uses every thread.
    const Range mine = team.share(ceil_div(plan.batch, kChunk) * plan.samples);
    for (Index task = mine.begin; task < mine.end;) {
      const Index first_row = task / plan.samples * kChunk, sample = task % plan.samples;
      const Index rows = std::min(kChunk, plan.batch - first_row);
      const Range samples{sample, std::min(plan.samples, sample + mine.end - task)};
      const Chunk chunk{plan,
                        in,
                        affines.data(),
                        scratch + team.rank * plan.predict_scratch_per_thread(),
                        current,
                        current + plan.width,
                        first_row,
                        rows,
                        round_up(rows, kLanes)};
      chunk.run(samples, out);
      task += samples.size();
    }
    finish_streaming();
  });
}

}  // namespace fastsb::FASTSB_ISA
