// Lines for GPUVIZ_DEBUG=1, which wait here for the controller. Repeats are counted, so the log cannot grow.
#pragma once
#include <map>
#include <mutex>
#include <string>

namespace gpuviz {

class DebugLog {
 public:
  // The line is `text` followed by `detail`. Both must be literals.
  void add(const char* text, const char* detail = "") {
    std::lock_guard<std::mutex> guard(lock_);
    ++counts_[{text, detail}];
  }

  std::string take() {
    std::lock_guard<std::mutex> guard(lock_);
    std::string lines;
    for (auto& [line, count] : counts_) {
      if (!count) continue;
      lines.append(line.first).append(line.second);
      if (count > 1) lines.append(" (").append(std::to_string(count)).append(" times)");
      lines += '\n';
      count = 0;
    }
    return lines;
  }

 private:
  std::mutex lock_;
  std::map<std::pair<const char*, const char*>, uint64_t> counts_;
};

}  // namespace gpuviz
