// Turns one thread's present Python stack into the ids of a stack, a module and an owner, mostly from its caches.
#pragma once
#include <memory>
#include <optional>

#include "../memo.h"
#include "../tracker.h"

namespace gpuviz {

// What is known about one Python stack in one module.
struct Caller {
  Site site;
  uint32_t epoch = 0;  // The entry is stale unless this is the sum of the stacks' and the modules' epochs.
  uint32_t owner = 0;  // For `phase`, which is the one that it last allocated in.
  uint32_t telling_frame = 0;
  uint8_t phase = kNoPhase;
  bool in_python = false, in_module = false, module_is_innermost = false;
};

class Callers {
 public:
  // The main thread is the one that finalises Python, so it needs no flag.
  explicit Callers(bool on_main_thread)
      : walking_(on_main_thread ? nullptr : tracker->walkers.new_flag()), on_main_thread_(on_main_thread) {
    if (!last_stack_) throw std::bad_alloc();
  }

  // Frames may be read only while one of these exists and is true.
  class Walk {
   public:
    explicit Walk(Callers& callers) : flag_(callers.walking_.get()) {
      if (flag_) flag_->store(true);
    }
    Walk(const Walk&) = delete;
    ~Walk() {
      if (flag_) flag_->store(false, std::memory_order_release);
    }
    explicit operator bool() const { return recording.load(); }

   private:
    Walkers::Flag* const flag_;
  };

  // These three need a Walk. Allocations and operators each come in an order of their own, so each has its own Memo.
  Caller& of_allocation() { return find(allocations_); }
  Caller& of_operator() { return find(operators_); }
  uint64_t hash_now() {
    PyObject* module;
    return gpuviz_hash_frames(last_stack_.get(), Modules::call_impl, &module);
  }

  uint64_t hash_of_last_caller() const { return last_hash_; }

  // `module` must be on this thread's stack.
  uint32_t identify(PyObject* module) const {
    bool unnamed = false;
    uint32_t id = tracker->modules.identify(module, unnamed);
    if (unnamed) queue_adoption();
    return id;
  }

  uint32_t owner(Caller& caller, Phase phase) {
    if (!caller.owner || caller.phase != phase) [[unlikely]] {
      caller.owner = owner(owners_, caller.site, phase);
      caller.phase = phase;
    }
    return caller.owner;
  }

  // The forward line, followed by the telling frame (stacks.h) if there is one.
  uint32_t backward_owner(Site forward_line, uint32_t telling_frame) {
    if (telling_frame) {
      uint32_t& extended = extended_stacks_[mix(forward_line.stack, telling_frame)];
      if (!extended) extended = tracker->stacks.extend(forward_line.stack, telling_frame);
      forward_line.stack = extended;
    }
    return owner(backward_owners_, forward_line, kBackward);
  }

 private:
  struct KnownStack {
    uint32_t epoch = 0, id = 0, telling_frame = 0;
    bool module_is_innermost = false;
  };

  const std::shared_ptr<Walkers::Flag> walking_;
  const std::unique_ptr<GpuvizLastStack, decltype(&free)> last_stack_{gpuviz_new_last_stack(), free};
  uint64_t last_hash_ = 0;
  Memo<Caller> allocations_;
  Caller no_frames_;
  Memo<uint32_t> backward_owners_, owners_, extended_stacks_;
  Memo<Caller> operators_;
  Memo<KnownStack> stacks_;
  const bool on_main_thread_;

  Caller& find(Memo<Caller>& memo) {
    PyObject* module;
    last_hash_ = gpuviz_hash_frames(last_stack_.get(), Modules::call_impl, &module);
    if (!last_hash_) return no_frames_;
    Caller& caller = memo[mix(last_hash_, uintptr_t(module))];
    uint32_t epoch = tracker->stacks.epoch + tracker->modules.epoch;
    if (caller.epoch != epoch) describe(caller, module, epoch);
    return caller;
  }

  static uint32_t owner(Memo<uint32_t>& memo, Site site, Phase phase) {
    uint64_t key = Stacks::owner_key(site.stack, site.module, phase);
    if (!key) return 0;
    uint32_t& id = memo[key];
    if (!id) id = tracker->stacks.owner(site.stack, site.module, phase);
    return id;
  }

  [[gnu::cold, gnu::noinline]] void describe(Caller& caller, PyObject* module, uint32_t epoch) {
    // Unless their deaths are seen, the address of a code object or a module may have come to mean another one.
    KnownStack stack = allowed.code_dealloc ? known_stack(module) : KnownStack();
    Site site{stack.id, module && allowed.module_references ? identify(module) : 0};
    if (site.key() != caller.site.key()) caller.owner = 0;
    caller.site = site;
    caller.epoch = epoch;
    caller.telling_frame = stack.telling_frame;
    caller.in_python = true;
    caller.in_module = module != nullptr;
    caller.module_is_innermost = stack.module_is_innermost;
  }

  KnownStack known_stack(PyObject* module) {
    Stacks& all = tracker->stacks;
    KnownStack& stack = stacks_[last_hash_];
    uint32_t epoch = all.epoch;
    if (stack.epoch != epoch)
      stack = {epoch, all.intern_current(), all.telling_frame(), module && is_module_innermost()};
    return stack;
  }

  // Whether a module was called after the innermost backward pass began. A module's own code can start one too.
  static bool is_module_innermost() {
    std::optional<bool> found;
    python::for_each_frame([&](const python::Frame& frame) {
      if (found) return;
      if (frame.code == Modules::call_impl)
        found = true;
      else if (escaped(frame.code->co_name) == "_engine_run_backward")
        found = false;
    });
    return found.value_or(false);
  }

  // The interpreter runs a pending call as this operator returns, while the module is still on the stack.
  // It does so for the main thread only; the controller searches for other threads' modules.
  void queue_adoption() const {
    if (!on_main_thread_ || tracker->adoption_queued.exchange(true)) return;
    auto adopt = [](void*) {
      tracker->adoption_queued = false;
      guarded([] { tracker->modules.adopt_callers(); });
      return 0;
    };
    if (Py_AddPendingCall(adopt, nullptr) < 0) tracker->adoption_queued = false;
  }
};

}  // namespace gpuviz
