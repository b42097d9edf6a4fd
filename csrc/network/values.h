// One thread's view of the values of one member, on one batch or one chunk of rows.
//
// A thread owns the same run of units in every sheet of a given width, as in a stack's walk. The
// team meets before an operation that reads other threads' units. In training the padding of each
// value and of each gradient is zero.
#pragma once

#include "network/call.h"
#include "simd/math.h"
#include "stack/products.h"

namespace fastsb::FASTSB_ISA {

struct Slot {
  ListedRows value;
  Rows gradient;
  bool has_gradient;  // Something has been added to the gradient since the value was made.
  Index same_as;      // A value that only passes another on has that one's number here.
};

struct Values {
  NetworkCall& call;
  Index member_number;
  float* scratch;
  Slot* slots;  // The slots belong to this thread.
  Team team;
  const Network& net = call.net;
  Member& member = call.members[member_number];
  const Index columns = member.columns, stride = member.stride;

  Range owned(Index width) const { return team.share(width, kUnitGrain); }
  Range owned_columns() const { return team.share(columns, kRowGrain); }
  Rows sheet(Index offset) const { return {scratch + offset, stride}; }
  ListedRows listed(Rows rows) const { return {rows.start, member.in_order.data()}; }
  Slot& slot(Index value) const { return slots[slots[value].same_as]; }
  ListedRows source(const Operation& op, Index i = 0) const { return slot(op.sources[i]).value; }
  Rows spare(Index value) const { return sheet(call.sheets[value].spare); }

  void place(Index value, ListedRows rows, Rows gradient) const {
    slots[value] = {rows, gradient, false, value};
  }
  void pass_on(Index value, Index source) const { slots[value].same_as = slots[source].same_as; }
  // Returns the sheet that the value is to be written to.
  Rows start_value(Index value) const {
    const Sheets& at = call.sheets[value];
    place(value, listed(sheet(at.value)), sheet(at.gradient));
    return sheet(at.value);
  }
  // Returns a value's gradient, whose rows this thread may then add to.
  Rows gradient(Index value) const {
    Slot& own = slot(value);
    if (!std::exchange(own.has_gradient, true)) {
      const Range units = owned(net.width(value));
      std::fill_n(own.gradient(units.begin), units.size() * stride, 0.0f);
    }
    return own.gradient;
  }

  template <class Body>
  FASTSB_INLINE void for_columns(Body body) const {
    for (Index b = 0, end = columns; b < end; b += kLanes) body(b);
  }
  // Each of this thread's units u becomes row_of(u)(b) in each vector b.
  template <class RowOf>
  FASTSB_INLINE void write(Rows out, Index width, RowOf row_of) const {
    const Range units = owned(width);
    for (Index u = units.begin; u < units.end; ++u) {
      for_columns([row = out(u), term = row_of(u)](Index b)
                      FASTSB_LAMBDA { store(row + b, term(b)); });
    }
  }
  // Adds row_of(u)(b) to the gradient of a value, if that needs one.
  template <class RowOf>
  FASTSB_INLINE void add_gradient(Index value, RowOf row_of) const {
    if (!net.needs_gradient(value)) return;
    const bool adds = std::exchange(slot(value).has_gradient, true);
    const Rows g = slot(value).gradient;
    if (!adds) return write(g, net.width(value), row_of);
    write(g, net.width(value), [&](Index u) FASTSB_LAMBDA {
      return [row = g(u), term = row_of(u)](Index b)
                 FASTSB_LAMBDA { return load(row + b) + term(b); };
    });
  }

  // Returns the sum of term(b) over a row. Short chains keep the error from growing with the batch.
  template <class Term>
  FASTSB_INLINE double row_sum(Term term) const {
    double total = 0;
    for (Index b = 0, end = columns; b < end;) {
      Vec part{};
      for (int step = 0; step < 32 && b < end; ++step, b += kLanes) part += term(b);
      total += sum(part);
    }
    return total;
  }
  double dot(const float* left, const float* right) const {
    return row_sum([=](Index b) FASTSB_LAMBDA { return load(left + b) * load(right + b); });
  }
  double row_total(const float* row) const {
    return row_sum([=](Index b) FASTSB_LAMBDA { return load(row + b); });
  }
  // Returns v with zeros in the padding.
  FASTSB_INLINE Vec trim(Index b, Vec v) const { return first_lanes(v, member.batch - b); }

  void clear_padding(Rows rows, Index width) const {
    if (!call.learns || member.batch == columns) return;
    const Range units = owned(width);
    for (Index u = units.begin; u < units.end; ++u) {
      for (Index b = member.batch / kLanes * kLanes; b < columns; b += kLanes) {
        store(rows(u) + b, trim(b, load(rows(u) + b)));
      }
    }
  }
};

// A row of values, as the term of `write` or `add_gradient`.
FASTSB_INLINE auto row_term(const float* row) {
  return [row](Index b) FASTSB_LAMBDA { return load(row + b); };
}

// These run the operations that do not part the samples. A batch norm's moments are at `moments`.
void run_forward(const Values& values, Index operation, float* moments);
void run_backward(const Values& values, Index operation, const float* moments);
// These run a path's `partial_linear`, whose other units are zero.
void partial_linear_forward(const Values& values, const Path& path);
void partial_linear_backward(const Values& values, const Path& path);
// These apply one sample's masks.
void mask_forward(const Values& values, Index operation, Index sample);
void mask_backward(const Values& values, Index operation, Index sample);

}  // namespace fastsb::FASTSB_ISA
