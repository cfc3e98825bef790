#include "learner/state_file.h"

#include <cstring>
#include <deque>

#include "learner/files.h"

namespace arctune::learner {
namespace {

constexpr std::string_view kMagic = "arctune state 1\n";

size_t padding(size_t size) { return -size % 8; }

struct Reader {
  void expect(bool holds) const {
    if (!holds) fail(path, " is damaged, or is not a learner's state.");
  }

  std::string_view take(uint64_t size) {
    expect(size <= rest.size() && size + padding(size) <= rest.size());
    const std::string_view taken = rest.substr(0, size);
    rest.remove_prefix(size + padding(size));
    return taken;
  }

  uint64_t number() {
    uint64_t value;
    std::memcpy(&value, take(8).data(), 8);
    return value;
  }

  std::string_view rest;
  const std::string& path;
};

struct Writer {
  void number(uint64_t value) {
    parts.emplace_back(reinterpret_cast<const char*>(&numbers.emplace_back(value)), 8);
  }

  void sized(std::string_view bytes) {
    number(bytes.size());
    parts.push_back(bytes);
    parts.emplace_back("\0\0\0\0\0\0\0", padding(bytes.size()));
  }

  std::vector<std::string_view> parts{kMagic};
  std::deque<uint64_t> numbers;  // which stay where they are
};

}  // namespace

Pool decode_state(const Runtime& runtime, std::string_view data, uint32_t id,
                  const std::string& path) {
  check_format(data, "state", path);
  Reader in{data, path};
  in.expect(in.take(kMagic.size()) == kMagic && in.rest.size() >= 8);
  const size_t body = data.size() - 8;
  in.expect(Reader{data.substr(body), path}.number() == crc32(data.substr(0, body)));
  in.rest.remove_suffix(8);
  if (in.number() != id) fail(path, " belongs to another bundle.");

  Pool state;
  for (uint64_t count = in.number(); count; --count) {
    const std::string name(in.take(in.number()));
    const int64_t type = in.number();
    Shape shape;
    for (uint64_t rank = in.number(); rank; --rank) shape.push_back(in.number());
    const std::string_view bytes = in.take(in.number());
    try {
      in.expect(bytes.size() == byte_size(type, shape));
      state[name] = runtime.copy(type, shape, bytes.data());
    } catch (const std::runtime_error&) {
      in.expect(false);
    }
  }
  return state;
}

void write_state(const Runtime& runtime, const Pool& state, uint32_t id, const std::string& path,
                 std::string& checksum) {
  Writer out;
  out.number(id);
  out.number(state.size());
  for (const auto& entry : state) {
    const View view = runtime.view(state, entry.first);
    out.sized(entry.first);
    out.number(view.type);
    out.number(view.shape.size());
    for (const int64_t extent : view.shape) out.number(extent);
    out.sized(view.bytes);
  }
  uint32_t crc = 0;
  for (const std::string_view part : out.parts) crc = crc32(part, crc);
  out.number(crc);
  replace_file(path, out.parts, checksum);
}

}  // namespace arctune::learner
