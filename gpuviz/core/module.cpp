// Python bindings. Tables cross as bytes, which __init__.py views as NumPy records; loops run without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "batches.h"
#include "binning.h"
#include "layout.h"
#include "replay.h"
#include "simulation.h"
#include "input_checks.h"

namespace nb = nanobind;
using namespace gpuviz;

namespace {

using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig>;
using ConstBytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig>;
using Groups = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig>;

template <class Row>
const Row* rows(const ConstBytes& bytes) {
  return reinterpret_cast<const Row*>(bytes.data());
}

template <class Make>
nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>> table(Make make) {
  using Rows = decltype(make());
  Rows* made;
  {
    nb::gil_scoped_release released;
    made = new Rows(make());
    made->reserve(1);  // An empty array still needs an address.
  }
  nb::capsule owner(made, [](void* rows) noexcept { delete static_cast<Rows*>(rows); });
  return {made->data(), {made->size() * sizeof(typename Rows::value_type)}, owner};
}

}  // namespace

NB_MODULE(_gpuviz_core, module) {
  nb::set_leak_warnings(false);  // The watched program may exit with a recording open.
  nb::class_<Replay>(module, "Replay")
      .def(nb::init<int>())
      .def_ro("events", &Replay::events)
      .def_ro("allocated", &Replay::allocated)
      .def_ro("now", &Replay::now)
      .def_ro("verified_at", &Replay::verified_at)
      .def_ro("drifted", &Replay::drifted)
      .def_prop_ro("reserved", &Replay::reserved)
      .def_prop_ro("live_blocks", &Replay::live_blocks)
      .def_prop_ro("peak",
                   [](const Replay& r) { return nb::make_tuple(r.peak.time, r.peak.allocated, r.peak.reserved); })
      .def("feed",
           [](Replay& r, Bytes events) {
             nb::gil_scoped_release released;
             r.feed(reinterpret_cast<Event*>(events.data()), events.size() / sizeof(Event));
           })
      .def("restore",
           [](Replay& r, ConstBytes events, int64_t time) {
             nb::gil_scoped_release released;
             r.restore(rows<Event>(events), events.size() / sizeof(Event), time);
           })
      .def("successor", &Replay::successor, nb::call_guard<nb::gil_scoped_release>())
      .def("checkpoint", [](const Replay& r) { return table([&] { return r.checkpoint(); }); })
      .def("levels", [](const Replay& r) { return table([&] { return r.levels; }); })
      .def("spans", [](const Replay& r) { return table([&] { return r.spans; }); })
      .def("blocks",
           [](const Replay& r, int64_t start, int64_t end, bool changing) {
             return table([&] {
               std::vector<Block> found;
               for (const Block& block : r.blocks) {
                 bool steady = block.allocated_at <= start && block.free_requested_at > end;
                 if (block.allocated_at <= end && block.freed_at > start && !(changing && steady))
                   found.push_back(block);
               }
               return found;
             });
           })
      .def("tiles",
           [](const Replay& r, ConstBytes segments, int64_t time) {
             return table([&] { return tiles(r.blocks, rows<Span>(segments), segments.size() / sizeof(Span), time); });
           })
      .def("sample", [](const Replay& r, int64_t start, int64_t end,
                        int bins) { return table([&] { return sample(r.levels, start, end, bins); }); })
      .def("changes", [](const Replay& r, ConstBytes samples) {
        return table([&] { return changes(r.deltas, rows<Level>(samples), samples.size() / sizeof(Level)); });
      });
  nb::class_<Simulation>(module, "Simulation")
      .def("__init__",
           [](Simulation* self, bool expandable, int64_t max_split, int64_t rounding, int64_t large_segment,
              std::array<int, 16> divisions, double collect_above, int64_t process_limit, int64_t device_limit,
              bool same_layout, int ties, int64_t pressure_above, std::vector<int32_t> lanes) {
             new (self) Simulation({expandable, max_split, rounding, large_segment, divisions, collect_above,
                                    process_limit, device_limit},
                                   {same_layout, Ties(ties), pressure_above}, std::move(lanes));
           })
      .def("restore",
           [](Simulation& s, ConstBytes events, int64_t time) {
             nb::gil_scoped_release released;
             s.restore(rows<Event>(events), events.size() / sizeof(Event), time);
           })
      .def("feed",
           [](Simulation& s, ConstBytes events, int device, int64_t until) {
             nb::gil_scoped_release released;
             s.feed(rows<Event>(events), events.size() / sizeof(Event), device, until);
           })
      .def("finish",
           [](Simulation& s) {
             s.finish();
             return nb::make_tuple(s.peak_allocated, s.peak_reserved(), s.retries, s.ooms, s.last_oom_at);
           })
      .def("levels", [](const Simulation& s) { return table([&] { return s.levels; }); });
  module.def("segment_size", policy::segment_size);
  module.def("vet_json", [](ConstBytes text) { return vet_json(text.data(), text.size()); });
  module.def("vet_pickle", [](ConstBytes data) { return PickleVetter(data.data(), data.size()).run(); });
  module.def("survey", [](ConstBytes events) {
    return table([&] { return survey(rows<Event>(events), events.size() / sizeof(Event)); });
  });
  module.def("compact", [](Bytes events, nb::ndarray<const uint8_t, nb::shape<kDeviceSlots>, nb::c_contig> wanted) {
    nb::gil_scoped_release released;
    return compact(reinterpret_cast<Event*>(events.data()), events.size() / sizeof(Event), wanted.data());
  });
  module.def("to_columns", [](ConstBytes events, int64_t time_unit) {
    return table([&] { return to_columns(rows<Event>(events), events.size() / sizeof(Event), time_unit); });
  });
  module.def("from_columns", [](std::array<ConstBytes, std::size(kStoredWidths)> columns, uint64_t time_unit) {
    size_t count = columns.back().size();
    std::array<const uint8_t*, std::size(kStoredWidths)> data;
    for (size_t i = 0; i < data.size(); ++i) {
      if (columns[i].size() != count * kStoredWidths[i]) throw nb::value_error("columns differ in length");
      data[i] = columns[i].data();
    }
    return table([&] { return from_columns(data.data(), count, time_unit); });
  });
  module.def("stack", [](ConstBytes changed, Groups groups, size_t samples, size_t kept) {
    return table([&] {
      return stack(rows<Change>(changed), changed.size() / sizeof(Change), groups.data(), groups.size(), samples, kept);
    });
  });
}
