// Numbers the forms that models' inputs and DataLoaders take, and notes each once.
#pragma once
#include <c10/core/ScalarType.h>

#include <unordered_map>
#include <vector>

#include "../transport/journal.h"

namespace gpuviz {

// The tensors that one call was given.
struct Inputs {
  static constexpr int kMostDescribed = 16;
  uint64_t hash = 0;
  int64_t elements = 0;
  int tensors = 0;
  std::vector<int64_t> described;  // For each of the first few: its dtype, its number of dimensions, and its sizes.
};

struct LoaderForm {
  int64_t batch, workers;  // The batch is -1 if it is unknown.
  bool own_collate, pins, keeps_workers;
};

class Forms {
 public:
  explicit Forms(Journal& journal) : journal_(journal) {}

  // It is 0 if there are too many, unless this is the most that the module has been given.
  uint32_t number(const Inputs& inputs, uint32_t module) {
    std::lock_guard<std::mutex> guard(lock_);
    int64_t& most = most_elements_[module];
    size_t room = inputs.elements > most ? kMostInputsWithRecords : kMostInputs;
    most = std::max(most, inputs.elements);
    if (auto found = inputs_.find(inputs.hash); found != inputs_.end()) return found->second;
    if (inputs_.size() >= room) return 0;
    uint32_t id = inputs_.size() + 1;
    inputs_.emplace(inputs.hash, id);
    journal_.add("inputs", id, as_json(inputs.described));
    return id;
  }

  // Loaders of different data sets are kept apart, until there are too many.
  uint32_t number(const LoaderForm& form, const void* data_set) {
    std::string fields = (form.batch < 0 ? "null" : std::to_string(form.batch)) + ',' + std::to_string(form.workers);
    for (bool flag : {form.own_collate, form.pins, form.keeps_workers}) fields += flag ? ",true" : ",false";
    std::string key = fields + std::to_string(uintptr_t(data_set));
    std::lock_guard<std::mutex> guard(lock_);
    if (loaders_.size() >= kMostLoaders && !loaders_.count(key)) key = fields;
    auto [entry, is_new] = loaders_.try_emplace(key, loaders_.size() + 1);
    if (is_new) journal_.add("loaders", entry->second, Json{fields});
    return entry->second;
  }

  void clear() {
    std::lock_guard<std::mutex> guard(lock_);
    inputs_ = {};
    most_elements_ = {};
    loaders_ = {};
  }

 private:
  static constexpr size_t kMostInputs = 2048, kMostInputsWithRecords = 1 << 15, kMostLoaders = 256;
  Journal& journal_;
  std::mutex lock_;
  std::unordered_map<uint64_t, uint32_t> inputs_;
  std::unordered_map<uint32_t, int64_t> most_elements_;  // By module.
  std::unordered_map<std::string, uint32_t> loaders_;

  static Json as_json(const std::vector<int64_t>& described) {
    std::string text;
    for (auto at = described.begin(); at != described.end();) {
      text += (text.empty() ? "[\"" : ",[\"") + std::string(c10::getDtypeNames(c10::ScalarType(*at++)).first) + "\",[";
      for (int64_t left = *at++; left; --left) text += std::to_string(*at++) + (left > 1 ? "," : "");
      text += "]]";
    }
    return {'[' + text + ']'};
  }
};

}  // namespace gpuviz
