// Process groups, and the attributes that place an op in one.
#pragma once

#include <vector>

#include "core/op.h"

namespace arctune {

// A null `group` frees the number.
void set_group(int64_t ring_id, const ArctuneGroup* group);

// One op call's way to the other ranks: over device memory and a stream, or over host memory.
class Peers {
 public:
  enum Memory { kHost, kDevice };
  static constexpr int64_t kAnyRank = -1;

  // Raises unless the group exists, and agrees on `rank` and `ranks`.
  Peers(const Call& call, int64_t ring_id, int64_t rank, int64_t ranks, Memory memory,
        void* stream = nullptr);

  // `all` gets `bytes` from each rank, in their order.
  void gather(const void* own, void* all, size_t bytes) const;
  void sum(const float* own, float* total, size_t count) const;

 private:
  void check(int status) const;

  const Op& op_;
  ArctuneCollectives collectives_;
  void* stream_;
};

// Which run of the classes a rank holds.
struct Shard {
  // Its attributes are rank, nranks, ring_id and class_offset, from `first_attribute` on.
  static void check(const Call& call, int first_attribute);

  Shard(const Call& call, int first_attribute)
      : rank(call.integer(first_attribute)),
        ranks(call.integer(first_attribute + 1)),
        ring_id(call.integer(first_attribute + 2)),
        class_offset(call.integer(first_attribute + 3)) {}

  ARCTUNE_HOST_DEVICE bool active() const { return ranks > 1; }

  // A label's place among this rank's `classes`, or -1.
  ARCTUNE_HOST_DEVICE int64_t place_of(int64_t label, int64_t classes) const {
    return label >= class_offset && label - class_offset < classes ? label - class_offset : -1;
  }

  Peers peers(const Call& call, Peers::Memory memory, void* stream = nullptr) const {
    return {call, ring_id, rank, ranks, memory, stream};
  }

  int64_t rank, ranks, ring_id, class_offset;
};

void check_rank_count(const Call& call, int64_t ranks);

}  // namespace arctune
