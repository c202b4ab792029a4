// Numbers each combination of thread, stream, pool and turn, so that an event carries all four in one field.
#pragma once
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <map>
#include <memory_resource>
#include <mutex>
#include <utility>

#include "journal.h"

namespace gpuviz {

using PoolId = std::pair<uint64_t, uint64_t>;
constexpr PoolId kDefaultPool{0, 0};

class Origins {
 public:
  explicit Origins(Journal& journal) : journal_(journal) {}

  [[gnu::cold, gnu::noinline]] uint32_t id(uint64_t thread, uint64_t stream, PoolId pool, uint32_t turn = 0) {
    std::lock_guard<std::mutex> guard(lock_);
    auto [entry, added] = ids_.try_emplace({thread, stream, pool.first, pool.second, turn}, ids_.size() + 1);
    if (added) journal_.add("origins", entry->second, thread, stream, pool.first, pool.second, turn);
    return entry->second;
  }

  // An origin is kept for good, here and in Python, because a block can outlive its thread. So that a job which starts
  // threads without end does not fill memory with them, later threads share the origins of thread 0, which is unknown.
  uint64_t id_for_new_thread() {
    std::lock_guard<std::mutex> guard(lock_);
    return ids_.size() < kMostWithThreadIds ? syscall(SYS_gettid) : 0;
  }

  void clear() {
    std::lock_guard<std::mutex> guard(lock_);
    ids_.clear();
  }

 private:
  static constexpr size_t kMostWithThreadIds = 1 << 14;
  Journal& journal_;
  std::mutex lock_;
  std::pmr::unsynchronized_pool_resource pool_;  // stacks.h says why the tables have their own pool.
  std::pmr::map<std::array<uint64_t, 5>, uint32_t> ids_{&pool_};
};

// Remembers the origin of one thread's last event, which is nearly always that of its next.
class ThreadOrigin {
 public:
  explicit ThreadOrigin(Origins& all) : all_(all), thread_(all.id_for_new_thread()) {}

  uint32_t on(uint64_t stream, PoolId pool) {
    if (!last_ || stream != stream_ || pool != pool_) {
      last_ = all_.id(thread_, stream, pool);
      stream_ = stream;
      pool_ = pool;
    }
    return last_;
  }
  uint32_t on_host() { return on(0, kDefaultPool); }
  uint32_t last_with_turn(uint32_t turn) { return all_.id(thread_, stream_, pool_, turn); }

 private:
  uint32_t last_ = 0;
  uint64_t stream_ = 0;
  PoolId pool_;
  Origins& all_;
  const uint64_t thread_;
};

}  // namespace gpuviz
