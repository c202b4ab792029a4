// Names nn.Module objects by their path in the model, with no module hook.
//
// The tracker sees only an address, and gives it a number and its class's name. As soon as it is safe, with the GIL
// held, the outermost module on that stack is adopted: its tree is named and weakly referenced, so that a reused
// address is never mistaken for a module that died.
#pragma once
#include <algorithm>
#include <atomic>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "../transport/journal.h"
#include "python_frames.h"

namespace gpuviz {

class Modules {
 public:
  explicit Modules(Journal& journal) : journal_(journal) {}

  // Rises whenever an address may have come to mean another module.
  std::atomic<uint32_t> epoch{1};
  static inline PyTypeObject* base_class = nullptr;
  static inline PyCodeObject* call_impl = nullptr;
  static inline PyObject* on_death = nullptr;

  // Needs no GIL. `module` must be on the calling thread's stack. Sets `unnamed` if it has no path yet.
  uint32_t identify(PyObject* module, bool& unnamed) {
    std::lock_guard<std::mutex> guard(lock_);
    auto found = entries_.find(module);
    unnamed = found == entries_.end() || !found->second.weak;
    if (!unnamed || (found != entries_.end() && found->second.type == Py_TYPE(module))) return found->second.id;
    auto chain = running();
    bool inside_new_model = false;
    for (auto outer = chain.rbegin(); outer != chain.rend(); ++outer) {
      Entry& entry = entries_[*outer];
      if (entry.weak || entry.type == Py_TYPE(*outer)) continue;
      entry = first_sight(*outer, inside_new_model);
      inside_new_model = true;
      unnamed_.push_back(*outer);
    }
    return entries_[module].id;
  }

  // Modules that have no path yet, outermost first. They may have been freed, so never dereference them.
  struct Unnamed {
    PyObject* module;
    PyTypeObject* type;
  };
  std::vector<Unnamed> unnamed() {
    std::lock_guard<std::mutex> guard(lock_);
    auto adopted = [&](PyObject* module) { return !entries_.count(module) || entries_[module].weak; };
    unnamed_.erase(std::remove_if(unnamed_.begin(), unnamed_.end(), adopted), unnamed_.end());
    std::vector<Unnamed> found;
    for (PyObject* module : unnamed_) found.push_back({module, entries_[module].type});
    return found;
  }

  void give_up_on(PyObject* address) {
    std::lock_guard<std::mutex> guard(lock_);
    if (auto found = entries_.find(address); found != entries_.end() && !found->second.weak) drop(found);
  }

  // The rest need the GIL.

  void adopt_callers() {
    auto callers = running();
    for (auto module = callers.rbegin(); module != callers.rend(); ++module) adopt(*module);
    // A layer that was added after its model was named still needs its path.
    if (callers.size() > 1 && is_root(callers.front())) name_tree(callers.back(), kWithoutPaths);
  }

  void adopt(PyObject* module) {
    if (!is_adopted(module)) name_tree(module, kAll);
  }

  // Numbers whatever in this model has not run. What has run keeps its name.
  void adopt_rest(PyObject* model) { name_tree(model, kNotAdopted); }

  // The number of each adopted module, and a weak reference to it.
  PyObject* adopted() {
    std::vector<std::pair<uint32_t, PyObject*>> found;
    {
      std::lock_guard<std::mutex> guard(lock_);
      for (const auto& [module, entry] : entries_)
        if (entry.weak) found.emplace_back(entry.id, Py_NewRef(entry.weak));
    }
    PyObject* list = PyList_New(0);
    for (auto [id, weak] : found) {
      PyObject* pair = Py_BuildValue("IN", id, weak);
      if (list && pair) PyList_Append(list, pair);
      Py_XDECREF(pair);
    }
    return list;
  }

  // Every module in the heap. gc.get_referrers would compare each reference with each of a thousand classes.
  static PyObject* in_heap(PyObject* get_objects) {
    PyObject* found = PyList_New(0);
    // No Python code runs while this list exists, so no other thread meets an object with a reference too many.
    PyObject* all = found ? PyObject_CallNoArgs(get_objects) : nullptr;
    for (Py_ssize_t i = 0; all && i < PyList_GET_SIZE(all); ++i)
      if (PyObject* object = PyList_GET_ITEM(all, i); PyObject_TypeCheck(object, base_class))
        PyList_Append(found, object);
    Py_XDECREF(all);
    return found;
  }

  // Weak references to the adopted modules that are inside no other.
  PyObject* roots() {
    std::vector<PyObject*> found;
    {
      std::lock_guard<std::mutex> guard(lock_);
      for (const auto& [module, entry] : entries_)
        if (entry.weak && entry.path.empty()) found.push_back(Py_NewRef(entry.weak));
    }
    PyObject* list = PyList_New(0);
    for (PyObject* weak : found) {
      if (list) PyList_Append(list, weak);
      Py_DECREF(weak);
    }
    return list;
  }

  void died(PyObject* weak) {
    {
      std::lock_guard<std::mutex> guard(lock_);
      auto found = addresses_.find(weak);
      if (found == addresses_.end()) return;
      drop(entries_.find(found->second));
      addresses_.erase(found);
    }
    Py_DECREF(weak);
  }

  void clear() {
    std::unordered_map<PyObject*, PyObject*> references;
    {
      std::lock_guard<std::mutex> guard(lock_);
      references.swap(addresses_);
      entries_ = {};
      classes_ = {};
      unnamed_ = {};
      last_id_ = 0;
      ++epoch;
    }
    for (auto [weak, module] : references) Py_DECREF(weak);
  }

 private:
  static constexpr uint32_t kMaxIds = 1 << 19;
  // A class that is built and dropped this often, like a loss made anew each step, shares one number.
  static constexpr int kThrowawayDeaths = 16;
  static constexpr int kMaxDepth = 200;

  enum Naming { kAll, kWithoutPaths, kNotAdopted };  // Which modules of a tree are given their paths in it.

  struct Class {
    std::string name;
    uint32_t shared_id = 0;
    int deaths = 0;
  };
  struct Entry {
    uint32_t id = 0;
    PyTypeObject* type = nullptr;
    Class* kind = nullptr;
    PyObject* weak = nullptr;
    std::string path{};  // It is empty for a root.
  };
  using Entries = std::unordered_map<PyObject*, Entry>;

  Journal& journal_;
  std::mutex lock_;
  Entries entries_;
  std::unordered_map<PyObject*, PyObject*> addresses_;  // by weak reference
  std::unordered_map<std::string, Class> classes_;
  std::vector<PyObject*> unnamed_;
  uint32_t last_id_ = 0;

  // Modules with a method on this thread's stack, innermost first: `forward` may have been called directly.
  static std::vector<PyObject*> running() {
    std::vector<PyObject*> found;
    python::for_each_frame([&](const python::Frame& frame) {
      if (frame.first_argument && PyObject_TypeCheck(frame.first_argument, base_class))
        found.push_back(frame.first_argument);
    });
    return found;
  }

  uint32_t new_id(const std::string& name) {
    if (last_id_ == kMaxIds) return 0;
    ++last_id_;
    journal_.add("modules", last_id_, json_string(name));
    return last_id_;
  }

  Entry first_sight(PyObject* module, bool expects_path = false) {
    std::string name = escaped(Py_TYPE(module)->tp_name);
    Class& kind = classes_[name];
    kind.name = name;
    return {kind.shared_id && !expects_path ? kind.shared_id : new_id(name), Py_TYPE(module), &kind};
  }

  void drop(Entries::iterator entry) {
    Class& kind = *entry->second.kind;
    if (entry->second.path.empty()) {
      ++kind.deaths;
      if (kind.deaths == kThrowawayDeaths) kind.shared_id = new_id(kind.name);
    }
    entries_.erase(entry);
    ++epoch;
  }

  bool is_adopted(PyObject* module) {
    std::lock_guard<std::mutex> guard(lock_);
    auto found = entries_.find(module);
    return found != entries_.end() && found->second.weak;
  }

  bool is_root(PyObject* module) {
    std::lock_guard<std::mutex> guard(lock_);
    auto found = entries_.find(module);
    return found != entries_.end() && found->second.path.empty() && !found->second.kind->shared_id;
  }

  void name_tree(PyObject* root, Naming naming) {
    std::unordered_set<PyObject*> visited;
    name_subtree(root, "", naming, visited, 0);
    PyErr_Clear();
  }

  void name_subtree(PyObject* module, const std::string& path, Naming naming, std::unordered_set<PyObject*>& visited,
                    int depth) {
    if (depth > kMaxDepth || !PyObject_TypeCheck(module, base_class) || !visited.insert(module).second) return;
    name(module, path, naming);
    // Straight from the dictionaries: attribute access could run the user's code.
    PyObject* attributes = PyObject_GenericGetDict(module, nullptr);
    PyObject* children = attributes ? PyDict_GetItemString(attributes, "_modules") : nullptr;
    PyObject* items = children && PyDict_Check(children) ? PyDict_Items(children) : nullptr;
    for (Py_ssize_t i = 0; items && i < PyList_GET_SIZE(items); ++i) {
      PyObject* item = PyList_GET_ITEM(items, i);
      PyObject* key = PyTuple_GET_ITEM(item, 0);
      if (PyUnicode_Check(key))
        name_subtree(PyTuple_GET_ITEM(item, 1), (path.empty() ? "" : path + '.') + escaped(key), naming, visited,
                     depth + 1);
    }
    Py_XDECREF(items);
    Py_XDECREF(attributes);
  }

  void name(PyObject* module, const std::string& path, Naming naming) {
    // Made before locking: it may start a garbage collection, which calls died().
    PyObject* weak = is_adopted(module) ? nullptr : PyWeakref_NewRef(module, on_death);
    std::lock_guard<std::mutex> guard(lock_);
    Entry& entry = entries_[module];
    if (!entry.weak && entry.type != Py_TYPE(module)) entry = first_sight(module);
    if (weak && !entry.weak) {
      entry.weak = weak;
      addresses_[weak] = module;
    }
    bool keeps_name = naming == kNotAdopted ? !weak : naming == kWithoutPaths && !entry.path.empty();
    if (path.empty() || path == entry.path || keeps_name) return;
    entry.path = path;
    if (entry.id && entry.id != entry.kind->shared_id) return journal_.add("modules", entry.id, json_string(path));
    entry.id = new_id(path);
    ++epoch;
  }
};

}  // namespace gpuviz
