#include "core/group.h"

#include <map>
#include <mutex>
#include <optional>

#include "core/checks.h"

namespace arctune {
namespace {

constexpr int64_t kMostRanks = 1 << 16;
constexpr int kBytesType = 0, kFloat32Type = 7, kSum = 0;  // NCCL's numbers

std::mutex mutex;
std::map<int64_t, ArctuneGroup> groups;

std::optional<ArctuneGroup> find_group(int64_t ring_id) {
  const std::lock_guard lock(mutex);
  const auto found = groups.find(ring_id);
  return found == groups.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

void set_group(int64_t ring_id, const ArctuneGroup* group) {
  const std::lock_guard lock(mutex);
  if (!group) return static_cast<void>(groups.erase(ring_id));
  if (ring_id < 0) fail("ring_id: expected a value of at least 0, got ", ring_id);
  if (group->rank < 0 || group->rank >= group->size) {
    fail("rank: expected a value in [0, ", group->size, "), got ", group->rank);
  }
  if (!groups.emplace(ring_id, *group).second) fail("ring_id ", ring_id, " already names a group");
}

Peers::Peers(const Call& call, int64_t ring_id, int64_t rank, int64_t ranks, Memory memory,
             void* stream)
    : op_(*call.op), stream_(stream) {
  const std::optional<ArctuneGroup> group = find_group(ring_id);
  if (!group) reject(call, "ring_id", "the number of an open process group", text(ring_id));
  if (ranks != group->size) {
    reject(call, "nranks", text(group->size, ", the size of its group"), text(ranks));
  }
  if (rank != kAnyRank && rank != group->rank) {
    reject(call, "rank", text(group->rank, ", this process's rank in its group"), text(rank));
  }
  collectives_ = memory == kHost ? group->cpu : group->cuda;
  if (!collectives_.all_gather || !collectives_.all_reduce || !collectives_.error_string) {
    reject(call, "ring_id", text("a group that was opened for ", memory == kHost ? "cpu" : "cuda"),
           text(ring_id));
  }
}

void Peers::gather(const void* own, void* all, size_t bytes) const {
  if (!bytes) return;
  check(collectives_.all_gather(own, all, bytes, kBytesType, collectives_.communicator, stream_));
}

void Peers::sum(const float* own, float* total, size_t count) const {
  if (!count) return;
  check(collectives_.all_reduce(own, total, count, kFloat32Type, kSum, collectives_.communicator,
                                stream_));
}

void Peers::check(int status) const {
  if (status == 0) return;
  const char* reason = collectives_.error_string(status);
  fail(op_.name, ": the exchange with the other ranks failed: ", reason ? reason : text(status));
}

void Shard::check(const Call& call, int first_attribute) {
  const Shard shard(call, first_attribute);
  check_rank_count(call, shard.ranks);
  if (shard.rank < 0 || shard.rank >= shard.ranks) {
    reject(call, "rank", text("a value in [0, ", shard.ranks, "), as nranks is ", shard.ranks),
           text(shard.rank));
  }
  if (!shard.active() && shard.class_offset != 0) {
    reject(call, "class_offset", "0, as nranks is 1", text(shard.class_offset));
  }
}

void check_rank_count(const Call& call, int64_t ranks) {
  if (ranks < 1 || ranks > kMostRanks)
    reject(call, "nranks", text("1 to ", kMostRanks), text(ranks));
}

}  // namespace arctune
