// Names and other small facts, as JSON rows that wait for the controller beside the ring's events.
#pragma once
#include <Python.h>

#include <atomic>
#include <cstdio>
#include <mutex>
#include <string>
#include <string_view>

namespace gpuviz {

struct Json {
  std::string text;
};

inline void append_escaped(std::string& out, uint32_t character) {
  if (character >= 0x10000) {
    append_escaped(out, 0xD800 + ((character - 0x10000) >> 10));
    append_escaped(out, 0xDC00 + (character & 0x3FF));
  } else if (character < 0x20 || character > 0x7E || character == '"' || character == '\\') {
    char escape[8];
    out.append(escape, snprintf(escape, sizeof escape, "\\u%04x", character));
  } else {
    out += char(character);
  }
}

// Reads the string in place, so it needs no GIL.
inline std::string escaped(PyObject* text) {
  std::string out;
  for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); ++i) append_escaped(out, PyUnicode_READ_CHAR(text, i));
  return out;
}

inline std::string escaped(std::string_view utf8) {
  std::string out;
  for (unsigned char byte : utf8) {
    if (byte >= 0x80)
      out += char(byte);
    else
      append_escaped(out, byte);
  }
  return out;
}

inline Json json_string(const std::string& escaped_text) { return {'"' + escaped_text + '"'}; }

class Journal {
 public:
  template <class... Fields>
  void add(const char* table, const Fields&... fields) {
    std::string row = std::string("[\"") + table + '"';
    for (const std::string& field : {text(fields)...}) row.append(",").append(field);
    std::lock_guard<std::mutex> guard(lock_);
    rows_ += row + "],";
  }

  void add_row(std::string_view row) {
    std::lock_guard<std::mutex> guard(lock_);
    if (rows_.size() < kMaxBytes)
      rows_.append(row).append(",");
    else
      ++dropped;
  }
  std::atomic<uint64_t> dropped{0};

  // Rows not yet released, less the first `skipped` bytes.
  std::string unread(size_t skipped = 0) {
    std::lock_guard<std::mutex> guard(lock_);
    return rows_.substr(std::min(skipped, rows_.size()));
  }

  void release(size_t bytes) {
    std::lock_guard<std::mutex> guard(lock_);
    rows_.erase(0, bytes);
  }

 private:
  static constexpr size_t kMaxBytes = 32 << 20;  // This bounds add_row. Names are bounded where they are made.
  std::mutex lock_;
  std::string rows_;

  static const std::string& text(const Json& json) { return json.text; }
  static std::string text(int64_t number) { return std::to_string(number); }
};

}  // namespace gpuviz
