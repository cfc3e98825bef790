// Runs arctune.h's calls for a Python process of another architecture. See remote_library.py.
// usage: runner DESCRIPTOR, of the file that both processes map.
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

#include "arctune.h"

namespace {

// Pointers among the arguments lead into the mapped file.
struct Request {
  char function[16];
  int64_t first, second;
};

enum Reply : int64_t { kNull, kBytes, kGather, kSum };

std::map<int64_t, int32_t> group_sizes;

void send(Reply kind, const void* data, size_t bytes, int64_t ring_id = 0) {
  const int64_t header[] = {kind, static_cast<int64_t>(bytes), ring_id};
  std::fwrite(header, sizeof header, 1, stdout);
  if (bytes) std::fwrite(data, bytes, 1, stdout);
  std::fflush(stdout);
}

// Python makes the exchange, and answers with its status and result.
int receive(void* result, size_t bytes) {
  int32_t status = 0;
  const bool whole =
      std::fread(&status, sizeof status, 1, stdin) == 1 && std::fread(result, bytes, 1, stdin) == 1;
  return whole ? status : -1;
}

int all_gather(const void* own, void* all, size_t bytes, int, void* communicator, void*) {
  const auto ring_id = reinterpret_cast<int64_t>(communicator);
  send(kGather, own, bytes, ring_id);
  return receive(all, bytes * group_sizes.at(ring_id));
}

int all_reduce(const void* own, void* total, size_t count, int, int, void* communicator, void*) {
  send(kSum, own, count * sizeof(float), reinterpret_cast<int64_t>(communicator));
  return receive(total, count * sizeof(float));
}

const char* set_group(int64_t ring_id, const ArctuneGroup* given) {
  if (!given) return arctune_set_group(ring_id, nullptr);
  const ArctuneCollectives relay{reinterpret_cast<void*>(ring_id), all_gather, all_reduce,
                                 [](int) { return "the relay failed"; }};
  const ArctuneGroup group{given->rank, given->size, relay, {}};
  group_sizes[ring_id] = group.size;
  return arctune_set_group(ring_id, &group);
}

const char* answer(const Request& request) {
  const std::string name = request.function;
  const auto [first, second] = std::pair(request.first, request.second);
  if (name == "run_cpu") return arctune_run_cpu(reinterpret_cast<ArctuneCall*>(first), second);
  if (name == "describe") return arctune_describe();
  if (name == "select_isa") return arctune_select_isa(reinterpret_cast<char*>(first));
  if (name == "set_threshold") return arctune_set_threshold(reinterpret_cast<char*>(first), second);
  if (name == "set_group") return set_group(first, reinterpret_cast<ArctuneGroup*>(second));
  std::abort();
}

}  // namespace

int main(int count, char** arguments) {
  const int file = count == 2 ? std::atoi(arguments[1]) : -1;
  struct stat status;
  if (fstat(file, &status) != 0) return 2;
  void* memory = mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) return 2;
  send(kBytes, &memory, sizeof memory);
  for (Request request; std::fread(&request, sizeof request, 1, stdin) == 1;) {
    const char* message = answer(request);
    send(message ? kBytes : kNull, message, message ? std::strlen(message) : 0);
  }
}
