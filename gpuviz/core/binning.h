// Reduces a history to what a screen can show, without losing a spike.
#pragma once
#include <algorithm>
#include <unordered_map>
#include <utility>
#include <vector>

#include "replay.h"

namespace gpuviz {

// An owner's live bytes changed by `bytes` between the previous sample and this one.
struct Change {
  int64_t bytes;
  uint32_t sample, owner;
};

// Keeps the level at `start`, each bin's highest level, and the last level before each empty bin.
inline std::vector<Level> sample(const std::vector<Level>& levels, int64_t start, int64_t end, int bins) {
  auto after = [&](int64_t time) {
    return std::upper_bound(levels.begin(), levels.end(), time, [](int64_t t, const Level& l) { return t < l.time; });
  };
  auto level = after(start), stop = after(end);
  std::vector<Level> samples;
  if (level != levels.begin()) samples.push_back({start, level[-1].allocated, level[-1].reserved});
  double scale = bins / (double(end - start) + 1);
  auto bin_of = [&](const Level& l) { return int64_t(double(l.time - start) * scale); };
  while (level < stop) {
    int64_t bin = bin_of(*level);
    Level top = *level;
    for (; level < stop && bin_of(*level) == bin; ++level) {
      if (level->allocated > top.allocated) top = {level->time, level->allocated, top.reserved};
      top.reserved = std::max(top.reserved, level->reserved);
    }
    const Level& last = level[-1];
    bool idle_follows = level == stop || bin_of(*level) > bin + 1;
    if (!idle_follows || last.time != top.time || last.reserved != top.reserved) samples.push_back(top);
    if (idle_follows) samples.push_back(last);
  }
  return samples;
}

inline std::vector<Change> changes(const std::vector<Delta>& deltas, const Level* samples, size_t count) {
  std::vector<Change> result;
  struct Net {
    int64_t bytes = 0;
    bool listed = false;
  };
  std::unordered_map<uint32_t, Net> net;
  std::vector<std::pair<uint32_t, Net*>> touched;
  auto delta = deltas.begin();
  for (uint32_t index = 0; index < count; ++index) {
    for (; delta != deltas.end() && delta->time <= samples[index].time; ++delta) {
      Net& entry = net[delta->owner];
      entry.bytes += delta->bytes;
      if (!std::exchange(entry.listed, true)) touched.emplace_back(delta->owner, &entry);
    }
    std::sort(touched.begin(), touched.end());  // A fixed order compresses far better.
    for (auto [owner, entry] : touched) {
      if (entry->bytes) result.push_back({entry->bytes, index, owner});
      *entry = {};
    }
    touched.clear();
  }
  return result;
}

// Live bytes of the `kept` largest groups at each sample. The first row holds the groups' numbers; -1 pads it.
inline std::vector<int64_t> stack(const Change* rows, size_t count, const int32_t* group_of, size_t owners,
                                  size_t samples, size_t kept) {
  struct Group {
    int64_t live = 0, highest = 0;
    int column = -1;
  };
  int32_t last_group = 0;
  auto group = [&](const Change& row) { return row.owner < owners ? std::max(0, group_of[row.owner]) : 0; };
  for (size_t i = 0; i < count; ++i) last_group = std::max(last_group, group(rows[i]));
  std::vector<Group> groups(last_group + 1);
  for (size_t begin = 0, end = 0; begin < count; begin = end) {
    for (; end < count && rows[end].sample == rows[begin].sample; ++end)
      groups[group(rows[end])].live += rows[end].bytes;
    for (size_t i = begin; i < end; ++i) {
      Group& entry = groups[group(rows[i])];
      entry.highest = std::max(entry.highest, entry.live);
    }
  }
  std::vector<int32_t> ranked;
  for (int32_t id = 0; id <= last_group; ++id)
    if (groups[id].highest > 0) ranked.push_back(id);
  std::stable_sort(ranked.begin(), ranked.end(), [&](int a, int b) { return groups[a].highest > groups[b].highest; });
  std::vector<int64_t> table((samples + 1) * kept);
  for (size_t column = 0; column < kept; ++column) {
    table[column] = column < ranked.size() ? ranked[column] : -1;
    if (column < ranked.size()) groups[ranked[column]].column = column;
  }
  int64_t* values = table.data() + kept;
  for (size_t i = 0; i < count; ++i)
    if (int column = groups[group(rows[i])].column; column >= 0 && rows[i].sample < samples)
      values[rows[i].sample * kept + column] += rows[i].bytes;
  for (size_t i = kept; i < samples * kept; ++i) values[i] += values[i - kept];
  return table;
}

}  // namespace gpuviz
