#include "learner/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "core/error.h"

namespace arctune::learner {
namespace {

// tables[k][b] is the remainder of the byte b and k zero bytes, so that a round takes 8 bytes.
constexpr auto kCrcTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
      table[byte] = crc;
    }
  }
  return tables;
}();

struct Descriptor {
  explicit Descriptor(int opened) : number(opened) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
  const int number;
};

template <class Call>
auto retrying(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

void require(bool succeeded, const char* verb, const std::string& path) {
  if (!succeeded)
    fail("Cannot ", verb, " ", path, ": ", std::generic_category().message(errno), ".");
}

void write_all(int file, std::string_view data, const std::string& path) {
  while (!data.empty()) {
    const ssize_t done = retrying([&] { return write(file, data.data(), data.size()); });
    require(done > 0, "write", path);
    data.remove_prefix(done);
  }
}

bool ends_in(const std::filesystem::path& path, const std::string& ending) {
  std::string found(ending.size(), '\0');
  const auto size = static_cast<std::streamsize>(found.size());
  return std::ifstream(path).seekg(-size, std::ios::end).read(found.data(), size) &&
         found == ending;
}

}  // namespace

uint32_t crc32(std::string_view data, uint32_t before) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  uint32_t crc = ~before;
  for (; data.size() >= 8; data.remove_prefix(8)) {
    uint64_t word;
    std::memcpy(&word, data.data(), 8);
    word ^= crc;
    crc = 0;
    for (int k = 0; k < 8; ++k) crc ^= kCrcTables[7 - k][word >> 8 * k & 255];
  }
  for (const unsigned char byte : data) crc = crc >> 8 ^ kCrcTables[0][(crc ^ byte) & 255];
  return ~crc;
}

bool exists(const std::string& path) {
  struct stat status;
  if (lstat(path.c_str(), &status) == 0) return true;
  require(errno == ENOENT, "read", path);
  return false;
}

std::string read_file(const std::string& path) {
  const Descriptor file(
      open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));  // a pipe would wait
  struct stat status;
  require(file.number >= 0 && fstat(file.number, &status) == 0, "read", path);
  if (!S_ISREG(status.st_mode)) fail("Cannot read ", path, ": it is not a plain file.");
  std::string data(status.st_size, '\0');
  for (size_t size = 0; size < data.size();) {
    const ssize_t done =
        retrying([&] { return read(file.number, &data[size], data.size() - size); });
    require(done >= 0, "read", path);
    size += done;
    if (!done) data.resize(size);
  }
  return data;
}

void replace_file(const std::string& path, const std::vector<std::string_view>& parts,
                  std::string& ending) {
  const auto target = std::filesystem::weakly_canonical(std::filesystem::absolute(path));
  const Descriptor folder(open(target.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  require(folder.number >= 0, "write", path);
  // Writers take turns, so one name serves all drafts, and killed ones leave at most one behind.
  retrying([&] { return flock(folder.number, LOCK_EX); });  // some file systems have no locks
  const auto draft = target.parent_path() / ("." + target.filename().string() + ".draft");
  unlink(draft.c_str());
  try {
    struct stat old;
    const bool replaces = stat(target.c_str(), &old) == 0;
    if (replaces && !(S_ISREG(old.st_mode) && ends_in(target, ending))) {
      fail("Cannot write ", path, ": another learner has changed it. ",
           "Open it again, or move it away to save this one's state.");
    }
    const Descriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    require(file.number >= 0, "write", path);
    if (replaces) fchmod(file.number, old.st_mode & 0777);
    for (const std::string_view part : parts) write_all(file.number, part, path);
    require(fsync(file.number) == 0 && rename(draft.c_str(), target.c_str()) == 0, "write", path);
    ending = parts.back();
    require(fsync(folder.number) == 0 || errno == EINVAL, "write", path);
  } catch (...) {
    unlink(draft.c_str());
    flock(folder.number, LOCK_UN);
    throw;
  }
  flock(folder.number, LOCK_UN);  // a forked child may hold the descriptor too
}

void check_format(std::string_view data, std::string_view kind, const std::string& path) {
  const std::string start = text("arctune ", kind, " ");
  const std::string_view line = data.substr(0, data.substr(0, 32).find('\n'));
  if (line.size() <= start.size() || line.substr(0, start.size()) != start) return;
  const std::string_view format = line.substr(start.size());
  if (format != "1" && format.find_first_not_of("0123456789") == format.npos) {
    fail(path, " is of format ", format, ", and this release reads format 1.");
  }
}

Manifest::Manifest(const std::string& folder) : folder_(folder) {
  const std::string file = path("manifest.txt"), data = read_file(file);
  check_format(data, "bundle", file);
  const auto expect = [&](bool holds) {
    if (!holds) fail(file, " is damaged, or is not a bundle's manifest.");
  };
  constexpr std::string_view kFirst = "arctune bundle 1\n";
  constexpr size_t kLastSize = 13;
  expect(data.size() > kFirst.size() + kLastSize && data.substr(0, kFirst.size()) == kFirst);
  const std::string body = data.substr(0, data.size() - kLastSize);
  char last[kLastSize + 1];
  std::snprintf(last, sizeof last, "end %08x\n", crc32(body));
  expect(data.substr(body.size()) == last);

  std::istringstream lines(body.substr(kFirst.size()));
  lines.imbue(std::locale::classic());
  std::string word, name;
  expect(lines >> word >> std::hex >> id && word == "id");
  expect(lines >> word >> std::dec >> rows && word == "rows" && rows > 0 && rows < 1'000'000'000);
  while (lines >> word >> name) {
    auto& [size, crc] = files_[name];
    expect(word == "file" && lines >> std::dec >> size >> std::hex >> crc);
  }
}

std::string Manifest::contents(const std::string& name) const {
  const auto listed = files_.find(name);
  if (listed == files_.end()) fail(path("manifest.txt"), " does not list ", name, ".");
  std::string data = read_file(path(name));
  if (data.size() != listed->second.first || crc32(data) != listed->second.second) {
    fail(path(name), " is damaged, or belongs to another bundle.");
  }
  return data;
}

}  // namespace arctune::learner
