// An ordered map from addresses to numbers, in short sorted runs. With many live blocks, most of a replay
// would otherwise go into following and allocating the nodes of a std::map.
#pragma once
#include <algorithm>
#include <cstdint>
#include <vector>

namespace gpuviz {

class AddressIndex {
 public:
  struct Entry {
    uint64_t address;
    size_t number;
  };

  size_t size() const { return size_; }

  // Returns null if the address is absent. The pointer is valid only until the next change.
  const Entry* at_or_after(uint64_t address) const {
    auto [run, place] = locate(address);
    if (place < runs_[run].size()) return &runs_[run][place];
    return run + 1 < runs_.size() ? &runs_[run + 1].front() : nullptr;
  }

  const Entry* find(uint64_t address) const {
    const Entry* entry = at_or_after(address);
    return entry && entry->address == address ? entry : nullptr;
  }

  void set(uint64_t address, size_t number) {
    auto [run, place] = locate(address);
    std::vector<Entry>& entries = runs_[run];
    if (place < entries.size() && entries[place].address == address) {
      entries[place].number = number;
      return;
    }
    entries.insert(entries.begin() + place, {address, number});
    ++size_;
    if (entries.size() == kLongestRun) split(run);
  }

  void erase(uint64_t address) {
    auto [run, place] = locate(address);
    std::vector<Entry>& entries = runs_[run];
    if (place == entries.size() || entries[place].address != address) return;
    entries.erase(entries.begin() + place);
    --size_;
    if (!entries.empty() || runs_.size() == 1) return;
    runs_.erase(runs_.begin() + run);
    floors_.erase(floors_.begin() + std::max<size_t>(run, 1));
  }

  template <class Visit>
  void in_order(Visit visit) const {
    for (const auto& entries : runs_)
      for (const Entry& entry : entries) visit(entry);
  }

 private:
  static constexpr size_t kLongestRun = 128;
  std::vector<std::vector<Entry>> runs_{1};  // A run is empty only if it is the only one.
  std::vector<uint64_t> floors_{0};          // The lowest address that belongs in each run.
  size_t size_ = 0;
  mutable size_t run_ = 0, place_ = 0;  // Where `locate` last found an address.

  // The run in which an address belongs, and its place there. It tries the previous place, and the next, first.
  std::pair<size_t, size_t> locate(uint64_t address) const {
    if (run_ >= runs_.size() || address < floors_[run_] || (run_ + 1 < runs_.size() && address >= floors_[run_ + 1]))
      run_ = count_while(floors_, [&](uint64_t floor) { return floor <= address; }) - 1;
    const std::vector<Entry>& entries = runs_[run_];
    auto is_lower = [&](const Entry& entry) { return entry.address < address; };
    auto belongs_at = [&](size_t place) {
      return place <= entries.size() && (!place || is_lower(entries[place - 1])) &&
             (place == entries.size() || !is_lower(entries[place]));
    };
    if (!belongs_at(place_) && !belongs_at(++place_)) place_ = count_while(entries, is_lower);
    return {run_, place_};
  }

  // std::partition_point, but with no branch to mispredict.
  template <class Item, class Test>
  static size_t count_while(const std::vector<Item>& items, Test test) {
    if (items.empty()) return 0;
    size_t first = 0;
    for (size_t count = items.size(); count > 1; count -= count / 2)
      first += test(items[first + count / 2 - 1]) * (count / 2);
    return first + test(items[first]);
  }

  void split(size_t run) {
    std::vector<Entry> upper;
    upper.reserve(kLongestRun);
    upper.assign(runs_[run].begin() + kLongestRun / 2, runs_[run].end());
    runs_[run].resize(kLongestRun / 2);
    floors_.insert(floors_.begin() + run + 1, upper.front().address);
    runs_.insert(runs_.begin() + run + 1, std::move(upper));
  }
};

}  // namespace gpuviz
