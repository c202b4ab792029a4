// Passes over a batch of events. In NumPy they would hold the GIL for long enough to slow the job.
#pragma once
#include <algorithm>
#include <numeric>
#include <vector>

#include "event.h"

namespace gpuviz {

constexpr int kDeviceSlots = 256;

// For each device slot the index of its first real event, or -1; then the indices of OOMs, cuts and steps.
inline std::vector<int64_t> survey(const Event* rows, size_t count) {
  std::vector<int64_t> found(kDeviceSlots, -1);
  for (size_t i = 0; i < count; ++i) {
    uint8_t action = rows[i].action, slot = rows[i].device;
    if (action < kCut && action != kSnapshot && found[slot] < 0) found[slot] = i;
    if (action == kOom || action == kCut || action == kStep) found.push_back(i);
  }
  return found;
}

// Moves the allocator's events on wanted devices to the front, and returns their number.
inline size_t compact(Event* rows, size_t count, const uint8_t* wanted) {
  return std::remove_if(rows, rows + count,
                        [&](const Event& row) { return row.action >= kCut || !wanted[uint8_t(row.device)]; }) -
         rows;
}

// The width in bytes of each stored column, in the order of STORED in __init__.py.
constexpr size_t kStoredWidths[] = {8, 8, 8, 8, 4, 4, 1, 1};

// Lays the stored columns out one after another. They leave out what replay can recover: a free's size and owner,
// and the nanoseconds that order events with the same time.
inline std::vector<uint8_t> to_columns(const Event* rows, size_t count, int64_t time_unit) {
  std::vector<uint8_t> bytes(count * std::accumulate(std::begin(kStoredWidths), std::end(kStoredWidths), size_t{0}));
  int64_t *time = reinterpret_cast<int64_t*>(bytes.data()), *address = time + count;
  int64_t *requested = address + count, *slack = requested + count;
  uint32_t *owner = reinterpret_cast<uint32_t*>(slack + count), *origin = owner + count;
  uint8_t *device = reinterpret_cast<uint8_t*>(origin + count), *action = device + count;
  int64_t last_time = 0;
  uint64_t last_address = 0;
  for (size_t i = 0; i < count; ++i) {
    const Event& row = rows[i];
    time[i] = row.time / time_unit - last_time;
    address[i] = row.address - last_address;
    last_time += time[i], last_address = row.address;
    if (row.action != kFreeRequested && row.action != kFreeCompleted)
      requested[i] = row.requested, slack[i] = row.size - row.requested, owner[i] = row.owner;
    origin[i] = row.origin, device[i] = row.device, action[i] = row.action;
  }
  return bytes;
}

// The reverse of to_columns. Sums are unsigned and may wrap around, since a damaged file can hold anything.
inline std::vector<Event> from_columns(const uint8_t* const* columns, size_t count, uint64_t time_unit) {
  auto wide = [&](int column, size_t i) { return reinterpret_cast<const uint64_t*>(columns[column])[i]; };
  auto narrow = [&](int column, size_t i) { return reinterpret_cast<const uint32_t*>(columns[column])[i]; };
  std::vector<Event> rows;
  rows.reserve(count);
  uint64_t time = 0, address = 0;
  for (size_t i = 0; i < count; ++i) {
    time += wide(0, i), address += wide(1, i);
    rows.push_back({int64_t(time * time_unit), address, int64_t(wide(2, i)), int64_t(wide(2, i) + wide(3, i)),
                    narrow(4, i), narrow(5, i), 0, int8_t(columns[6][i]), columns[7][i], 0, 0});
  }
  return rows;
}

}  // namespace gpuviz
