// Errors are exceptions inside the library, and become messages at each C boundary.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace arctune {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw std::runtime_error(text(parts...));
}

}  // namespace arctune
