// A convolution, the competition of its filters or a ReLU, and max pooling, with their gradients.
// Each group of images goes through all three while it is in the cache. The definition is
// kernels/reference/_convolution.py, and lwta/conv_layout.h describes the memory.
#include <numeric>

#include "entry_points.h"
#include "lwta/conv_layout.h"
#include "lwta/tiles.h"

namespace fastsb::FASTSB_ISA {
namespace {

// A tile's planes stay in L1 over a run of this many pixels, and the input under them in L2.
constexpr Index kPixelsAtOnce = 96;

// What all the groups of one call share.
struct Plan : ConvLayout {
  const Convolution& call;
  const Offsets taps = ConvLayout::taps(), corners = ConvLayout::corners();
  const Offsets windows = ConvLayout::windows();
  const Offsets inputs = input_places(), outputs = output_places();

  explicit Plan(const Convolution& call) : ConvLayout(call.shape), call(call) {}
};

int team_size(const ConvLayout& layout, int threads) {
  const Index work = layout.groups * layout.filters * layout.pixels * (layout.depth + 64);
  return useful_threads(threads, work, 1 << 17);
}

// One group of images, as one thread of the team that computes it sees it.
struct Group {
  const Plan& plan;
  Team team;
  Index number;
  float *input, *block_planes;
  float* grad_input = input + plan.input_size;
  float* output = grad_input + plan.input_size;
  float* spare_tape = output + plan.output_size;
  Index first_image = number * kLanes, images = std::min<Index>(kLanes, plan.images - first_image);

  // Copies the group's part of a caller's array into planes, and back.
  void read(const float* array, const Plan::Offsets& places, float* planes) const {
    const Index n = places.size();
    to_unit_major(array + first_image * n, images, n, {0, kLanes}, team.share(n, kLanes),
                  [planes, at = places.data()](Index i) { return planes + at[i]; });
  }
  void write(const float* planes, const Plan::Offsets& places, float* array) const {
    const Index n = places.size();
    to_row_major(array + first_image * n, images, n, {0, kLanes}, team.share(n, kLanes),
                 [planes, at = places.data()](Index i) { return planes + at[i]; });
  }

  void draw_noise(const Plan::Offsets& places, float* tape) const {
    constexpr Index kRun = 256;
    alignas(64) float noise[kLanes * kRun];
    const Index n = places.size();
    for (Index u = 0; u < plan.noise_per_block; ++u) {
      const auto place = [planes = tape + plan.noise_start + u * plan.pitch,
                          at = places.data()](Index i) { return planes + at[i]; };
      for_runs(team.share(n, kLanes), kRun, kLanes, [&](Range run) {
        for (Index i = 0; i < images; ++i) {
          // The tape comes from main memory while the noise is drawn.
          for (Index j = run.begin + i; j < run.end; j += kLanes) __builtin_prefetch(place(j), 1);
          fill_winner_noise(plan.call.seed, plan.competitors, u, (first_image + i) * n + run.begin,
                            run.size(), noise + i * kRun);
        }
        to_unit_major(noise, images, kRun, {0, kLanes}, {0, run.size()},
                      [=](Index i) { return place(run.begin + i); });
      });
    }
  }

  void convolve(float* h) const {
    const float *x = input, *weight = plan.call.weight, *bias = plan.call.bias;
    const Index *taps = plan.taps.data(), *corners = plan.corners.data();
    const Index depth = plan.depth, pitch = plan.pitch;
    for_runs(team.share(plan.pixels, kTileVectors), kPixelsAtOnce, kTileVectors, [&](Range run) {
      multiply(
          {0, plan.filters}, run, {0, depth},
          [=](Index f, Index i) FASTSB_LAMBDA { return splat(weight[f * depth + i]); },
          [=](Index p, Index i) FASTSB_LAMBDA { return load(x + corners[p] + taps[i]); },
          for_each_sum([=](Index f, Index p, Vec sum) FASTSB_LAMBDA {
            __builtin_prefetch(h + f * pitch + (p + 2 * kTileVectors) * kLanes, 1);
            store(h + f * pitch + p * kLanes, bias ? sum + bias[f] : sum);
          }));
    });
  }

  // Calls body(competition, offset) for each run of pixels of block k.
  template <class Body>
  void for_competitions(const float* tape, Index k, Body body) const {
    const Index size = plan.competitors, n = plan.pixels * kLanes;
    const float* h = tape + k * size * plan.pitch;
    const float* noise = tape + plan.noise_start + k * plan.noise_per_block * plan.pitch;
    for (Index i = 0; i < n; i += kLongestRun) {
      body(Competition{h + i, noise + i, size, plan.pitch, std::min(kLongestRun, n - i),
                       plan.call.temperature, true, block_planes + size * plan.pitch},
           i);
    }
  }

  // Passes on the values of the units of block k that a hard activation keeps.
  void keep_active(const float* tape, Index k, const float* values, float* out) const {
    const float* h = tape + k * plan.competitors * plan.pitch;
    const Index n = plan.pixels * kLanes;
    if (!plan.relu) return keep_largest(h, plan.competitors, plan.pitch, n, values, out);
    for (Index i = 0; i < n; i += kLanes) {
      store(out + i, load(h + i) <= 0.0f ? Vec{} : load(values + i));
    }
  }

  Choices* choices_of(float* tape, Index filter) const {
    return reinterpret_cast<Choices*>(tape + plan.choices_start) + filter * plan.pooled_pixels;
  }

  // As in torch, the first of equal pixels wins, and any NaN does.
  void pool(const float* y, float* out, Choices* choices) const {
    const Index* pixels = plan.windows.data();
    for (Index i = 0; i < plan.pooled_pixels * kLanes; i += kLanes, pixels += plan.window) {
      Vec best = load(y + pixels[0]);
      Ints choice{}, tap{};
      for (Index t = 1; t < plan.window; ++t) {
        const Vec rival = load(y + pixels[t]);
        const Ints better = (rival > best) | (rival != rival);
        tap += 1, best = better ? rival : best, choice = better ? tap : choice;
      }
      store(out + i, best), *choices++ = __builtin_convertvector(choice, Choices);
    }
  }

  void unpool(const float* grad_out, const Choices* choices, float* grad) const {
    std::fill_n(grad, plan.pitch, 0.0f);
    const Index* pixels = plan.windows.data();
    for (Index i = 0; i < plan.pooled_pixels * kLanes; i += kLanes, pixels += plan.window) {
      const Vec g = load(grad_out + i);
      Ints countdown = __builtin_convertvector(*choices++, Ints);
      for (Index t = 0; t < plan.window; ++t, countdown -= 1) {
        store(grad + pixels[t], load(grad + pixels[t]) + (countdown == 0 ? g : Vec{}));
      }
    }
  }

  // Activates and pools block k, and returns the KL of its winners.
  double activate(float* tape, Index k) const {
    const Index first = k * plan.competitors;
    float* y = plan.pools ? block_planes : output + first * plan.pitch;
    double kl = 0;
    if (plan.draws) {
      for_competitions(tape, k, [&](const Competition& competition, Index i) {
        kl += sum(first_lanes(relax_winners(competition, y + i), images));
      });
    } else {
      keep_active(tape, k, tape + first * plan.pitch, y);
    }
    for (Index u = 0; plan.pools && u < plan.competitors; ++u) {
      const Index f = first + u;
      pool(y + u * plan.pitch, output + f * plan.pooled_pitch, choices_of(tape, f));
    }
    return kl;
  }

  // `grad` has a plane for each filter. Without pooling it holds the output's gradient on entry.
  void activate_backward(float* tape, Index k, float grad_kl, float* grad) const {
    const Index first = k * plan.competitors;
    grad += first * plan.pitch;
    for (Index u = 0; plan.pools && u < plan.competitors; ++u) {
      const Index f = first + u;
      unpool(output + f * plan.pooled_pitch, choices_of(tape, f), grad + u * plan.pitch);
    }
    if (!plan.draws) return keep_active(tape, k, grad, grad);
    for_competitions(tape, k, [&](const Competition& competition, Index i) {
      relax_winners_backward(competition, first_lanes(splat(grad_kl), images), grad + i);
    });
  }

  // Writes the gradients of these filters' weights to `out`, and those of their biases after all
  // the weights. A lane sums over a run of pixels, and then the lanes are added up.
  void weight_gradients(Range filters, const float* grad, float* out) const {
    const float* x = input;
    const Index *taps = plan.taps.data(), *corners = plan.corners.data();
    const Index depth = plan.depth, pitch = plan.pitch;
    std::fill(out + filters.begin * depth, out + filters.end * depth, 0.0f);
    for_runs({0, plan.pixels}, kPixelsAtOnce, 1, [&](Range run) {
      multiply(
          filters, {0, depth}, run,
          [=](Index f, Index p) FASTSB_LAMBDA { return load(grad + f * pitch + p * kLanes); },
          [=](Index i, Index p) FASTSB_LAMBDA { return load(x + taps[i] + corners[p]); },
          [=](Index f, Index i, const auto& lanes) FASTSB_LAMBDA {
            constexpr int C = sizeof lanes / sizeof(Vec);
            const Quad dots = sums(lanes[0], lanes[1 % C], lanes[2 % C], lanes[3 % C]);
            Quad totals{};
            std::memcpy(&totals, out + f * depth + i, C * sizeof(float));
            totals += dots;
            std::memcpy(out + f * depth + i, &totals, C * sizeof(float));
          });
    });
    for (Index f = filters.begin; f < filters.end; ++f) {
      out[plan.filters * depth + f] = total(grad + f * pitch, plan.pixels * kLanes);
    }
  }

  // Each pixel adds its gradient to the inputs under its window. The pixels are the outer loop, so
  // that the order of those additions does not depend on how the channels are shared out.
  void input_gradients(const float* grad) const {
    const float* weight = plan.call.weight;
    const Index *taps = plan.taps.data(), *corners = plan.corners.data();
    const Index depth = plan.depth, pitch = plan.pitch, area = depth / plan.channels;
    const Range mine = team.share(plan.channels);
    float* out = grad_input;
    std::fill(out + mine.begin * plan.input_pitch, out + mine.end * plan.input_pitch, 0.0f);
    for_runs({0, plan.pixels}, kTileVectors, 1, [&](Range run) {
      for (Index f = 0; f < plan.filters; ++f)
        prefetch(grad + f * pitch + run.end * kLanes, kPanel);
      multiply(
          {mine.begin * area, mine.end * area}, run, {0, plan.filters},
          [=](Index i, Index f) FASTSB_LAMBDA { return splat(weight[f * depth + i]); },
          [=](Index p, Index f) FASTSB_LAMBDA { return load(grad + f * pitch + p * kLanes); },
          for_each_sum([=](Index i, Index p, Vec sum) FASTSB_LAMBDA {
            float* at = out + taps[i] + corners[p];
            store(at, load(at) + sum);
          }));
    });
  }
};

// Calls body(group) for every group. Each thread takes as many whole groups as the others, and the
// team computes those that are left together.
template <class Body>
void for_groups(const Plan& plan, Team team, float* scratch, Body body) {
  float* mine = scratch + team.rank * plan.thread_scratch;
  float* block_planes = mine + plan.thread_scratch - 3 * plan.competitors * plan.pitch;
  const Index share = plan.groups / team.size;
  if (share > 0 || team.rank == 0) std::fill_n(mine, plan.input_size, 0.0f);
  for (Index g = team.rank * share; g < (team.rank + 1) * share; ++g) {
    body(Group{plan, Team{0, 1}, g, mine, block_planes});
  }
  for (Index g = team.size * share; g < plan.groups; ++g) {
    team.barrier();
    body(Group{plan, team, g, scratch, block_planes});
  }
}

}  // namespace

ConvMemory convolution_memory(const ConvShape& shape, int threads) {
  const ConvLayout layout(shape);
  return {layout.images * layout.filters * layout.pooled_pixels, layout.groups * layout.group_tape,
          team_size(layout, threads) * layout.thread_scratch + layout.groups * layout.group_sums};
}

double convolution_forward(const Convolution& call, float* out, float* tapes, float* scratch,
                           int threads) {
  const Plan plan(call);
  const Plan::Offsets noise_places = plan.noise_places();
  std::vector<double> kl(plan.groups * plan.blocks);
  parallel(team_size(plan, threads), [&](Team team) {
    for_groups(plan, team, scratch, [&](const Group& group) {
      float* tape = tapes ? tapes + group.number * plan.group_tape : group.spare_tape;
      group.read(call.x, plan.inputs, group.input);
      group.team.barrier();
      group.convolve(tape);
      group.draw_noise(noise_places, tape);
      group.team.barrier();
      const Range mine = group.team.share(plan.blocks);
      for (Index k = mine.begin; k < mine.end; ++k) {
        kl[group.number * plan.blocks + k] = group.activate(tape, k);
      }
      group.team.barrier();
      group.write(group.output, plan.outputs, out);
    });
  });
  return std::accumulate(kl.begin(), kl.end(), 0.0);
}

void convolution_backward(const Convolution& call, const float* grad_out, float grad_kl,
                          float* tapes, const ConvGrads& grads, float* scratch, int threads) {
  const Plan plan(call);
  threads = team_size(plan, threads);
  float* sums = scratch + threads * plan.thread_scratch;
  std::vector<double> totals(plan.group_sums);
  parallel(threads, [&](Team team) {
    for_groups(plan, team, scratch, [&](const Group& group) {
      float* grad = plan.pools ? group.spare_tape : group.output;
      group.read(grad_out, plan.outputs, group.output);
      group.read(call.x, plan.inputs, group.input);
      group.team.barrier();
      const Range mine = group.team.share(plan.blocks);
      for_runs(mine, kTileRows, kTileRows, [&](Range some) {
        for (Index k = some.begin; k < some.end; ++k) {
          group.activate_backward(tapes + group.number * plan.group_tape, k, grad_kl, grad);
        }
        group.weight_gradients({some.begin * plan.competitors, some.end * plan.competitors}, grad,
                               sums + group.number * plan.group_sums);
      });
      if (!grads.x) return;
      group.team.barrier();
      group.input_gradients(grad);
      group.team.barrier();
      group.write(group.grad_input, plan.inputs, grads.x);
    });
    team.barrier();
    const Range mine = team.share(plan.group_sums);
    for (Index g = 0; g < plan.groups; ++g) {
      for (Index i = mine.begin; i < mine.end; ++i) totals[i] += sums[g * plan.group_sums + i];
    }
  });
  const auto biases = totals.begin() + plan.filters * plan.depth;
  std::copy(totals.begin(), biases, grads.weight);
  if (grads.bias) std::copy(biases, totals.end(), grads.bias);
}

}  // namespace fastsb::FASTSB_ISA
