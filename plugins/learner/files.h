// Whole files with checksums, and a bundle's manifest.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace arctune::learner {

// zlib's CRC-32, going on from that of the bytes `before`.
uint32_t crc32(std::string_view data, uint32_t before = 0);

// Whether the name is taken, even by a link to nothing. Fails where that cannot be told.
bool exists(const std::string& path);

std::string read_file(const std::string& path);

// After a crash or a power cut, `path` is the old file or the whole new one. An old one
// must end in `ending`, which becomes the last of `parts`: any other is another writer's work.
void replace_file(const std::string& path, const std::vector<std::string_view>& parts,
                  std::string& ending);

// Fails if `text` starts as a file of this `kind` does, but names another format.
void check_format(std::string_view text, std::string_view kind, const std::string& path);

class Manifest {
 public:
  explicit Manifest(const std::string& folder);

  std::string path(const std::string& name) const { return folder_ + "/" + name; }
  // Fails unless the file is the one that is listed.
  std::string contents(const std::string& name) const;

  uint32_t id = 0;
  int64_t rows = 0;  // the most in one run

 private:
  std::string folder_;
  std::map<std::string, std::pair<uint64_t, uint32_t>> files_;  // size and checksum
};

}  // namespace arctune::learner
