// Interns Python stacks as a tree of frames, and (stack, module, phase) as owners.
#pragma once
#include <atomic>
#include <memory_resource>
#include <unordered_map>
#include <vector>

#include "../transport/journal.h"
#include "python_frames.h"

namespace gpuviz {

enum Phase : uint32_t { kNoPhase, kForward, kBackward, kOptimizer };

class Stacks {
 public:
  static constexpr size_t kMaxFrames = 256;
  static constexpr size_t kMaxEntries = 1 << 19;  // past this, new stacks and owners are unknown

  explicit Stacks(Journal& journal) : journal_(journal) {}

  // Rises whenever a hash of instruction pointers may have come to mean another stack.
  std::atomic<uint32_t> epoch{1};

  uint32_t intern_current() {
    std::vector<python::Frame> frames;
    python::for_each_frame([&](const python::Frame& frame) { frames.push_back(frame); });
    return intern_frames(std::move(frames));
  }

  // They are innermost first.
  uint32_t intern_frames(std::vector<python::Frame> frames) {
    if (frames.size() > kMaxFrames) {
      frames.erase(frames.begin() + kMaxFrames / 2 + 1, frames.end() - (kMaxFrames / 2 - 1));
      frames[kMaxFrames / 2].code = nullptr;
    }
    std::lock_guard<std::mutex> guard(lock_);
    uint32_t node = 0;
    for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
      uint32_t id = frame->code ? frame_id(frame->code, frame->offset) : frame_id("", "...", 0);
      node = intern(nodes_, uint64_t(node) << 32 | id, "stacks", node, id);
      if (!id || !node) return 0;
    }
    return node;
  }

  // The innermost frame that says more about a block of a backward pass than its forward line does, or 0.
  uint32_t telling_frame() {
    uint32_t id = 0;
    python::for_each_frame([&](const python::Frame& frame) {
      if (id || !is_telling(escaped(frame.code->co_filename))) return;
      std::lock_guard<std::mutex> guard(lock_);
      id = frame_id(frame.code, frame.offset);
    });
    return id;
  }

  [[gnu::cold, gnu::noinline]] uint32_t extend(uint32_t stack, uint32_t frame) {
    std::lock_guard<std::mutex> guard(lock_);
    return intern(nodes_, uint64_t(stack) << 32 | frame, "stacks", stack, frame);
  }

  static uint64_t owner_key(uint32_t stack, uint32_t module, Phase phase) {
    return uint64_t(stack) << 32 | module << 2 | phase;
  }

  [[gnu::cold, gnu::noinline]] uint32_t owner(uint32_t stack, uint32_t module, Phase phase) {
    std::lock_guard<std::mutex> guard(lock_);
    return intern(owners_, owner_key(stack, module, phase), "owners", stack, module, phase);
  }

  void forget(PyCodeObject* code) {
    std::lock_guard<std::mutex> guard(lock_);
    if (frames_by_code_.erase(code)) ++epoch;
  }

  void clear() {
    std::lock_guard<std::mutex> guard(lock_);
    frames_by_code_.clear();
    frames_by_text_.clear();
    nodes_.clear();
    owners_.clear();
    ++epoch;
  }

 private:
  Journal& journal_;
  std::mutex lock_;
  // These tables grow in the middle of a training step. Taken from malloc one by one, their entries would stay among
  // the step's short-lived objects and fragment the job's heap, which slows every later step by a few percent.
  std::pmr::unsynchronized_pool_resource pool_;
  std::pmr::unordered_map<PyCodeObject*, std::pmr::unordered_map<int, uint32_t>> frames_by_code_{&pool_};
  std::pmr::unordered_map<std::pmr::string, uint32_t> frames_by_text_{&pool_};
  std::pmr::unordered_map<uint64_t, uint32_t> nodes_{&pool_}, owners_{&pool_};

  // FSDP's hooks, or code that torch.compile generated. FX calls that <eval_with_key>.N, and Inductor uses a hash.
  static bool is_telling(const std::string& file) {
    constexpr size_t kHashLength = 52;
    std::string name = file.substr(file.rfind('/') + 1);
    bool is_hash = name[0] == 'c' && name.find_first_of("._") == kHashLength;
    return is_hash || !file.rfind("<eval_with_key>", 0) || file.find("/torch/distributed/fsdp/") != file.npos;
  }

  template <class Table, class... Fields>
  uint32_t intern(Table& table, const typename Table::key_type& key, const char* name, const Fields&... fields) {
    if (auto found = table.find(key); found != table.end()) return found->second;
    if (table.size() >= kMaxEntries) return 0;
    uint32_t id = table.size() + 1;
    table.emplace(key, id);
    journal_.add(name, id, fields...);
    return id;
  }

  uint32_t frame_id(const std::string& file, const std::string& function, int line) {
    std::pmr::string key(file + '"' + function + '"' + std::to_string(line));
    return intern(frames_by_text_, key, "frames", json_string(file), line, json_string(function));
  }

  uint32_t frame_id(PyCodeObject* code, int offset) {
    uint32_t& id = frames_by_code_[code][offset];
    if (!id) id = frame_id(escaped(code->co_filename), escaped(code->co_name), python::line_at(code, offset));
    return id;
  }
};

}  // namespace gpuviz
