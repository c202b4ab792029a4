// Follows the operators that are running on one thread, and matches their outputs to the blocks allocated meanwhile.
//
// A block's operator is the innermost one that does more than allocate, such as aten::addmm. Its shape comes from the
// outermost one that returns it, since that is the tensor which the user sees.
#pragma once
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include <cstring>
#include <vector>

#include "shapes.h"

namespace gpuviz {

class OperatorStack {
 public:
  struct Block {
    Kind kind;
    uint32_t origin;
    uint64_t address;
    size_t depth;
    Observation seen{};
  };

  OperatorStack() {
    running_.reserve(64);
    blocks_.reserve(kMostBlocks);
  }
  bool empty() const { return running_.empty(); }

  void enter(const at::RecordFunction& function) {
    const char* name = function.name();
    // Ranges that are not operators have no outputs, and some of them end on another thread.
    if (!strstr(name, "::") || !strncmp(name, "autograd::", 10)) return;
    Operator& entered = running_.emplace_back(Operator{&function, only_allocates(name)});
    if (strlen(name) < entered.name.size()) strcpy(entered.name.data(), name);
    asked_for_ = form_asked_for(name, function.inputs());
  }

  template <class Report>
  void leave(const at::RecordFunction& function, Report report) {
    auto found = std::find_if(running_.rbegin(), running_.rend(), [&](auto& each) { return each.range == &function; });
    if (found == running_.rend()) return;
    size_t depth = running_.rend() - found;
    running_.resize(depth - 1);
    asked_for_ = {};
    for (auto block = blocks_.rbegin(); block != blocks_.rend() && block->depth >= depth; ++block) {
      block->depth = depth - 1;
      if (block->address) describe(*block, function.outputs());
    }
    if (!running_.empty()) return;
    for (const Block& block : blocks_) report(block);
    blocks_.clear();
  }

  // `address` is 0 for a request that ran out of memory.
  template <class Report>
  void allocated(const Kind& kind, uint32_t origin, uint64_t address, Report report) {
    for (Block& earlier : blocks_)
      if (earlier.address == address) earlier.address = 0;  // It has been freed.
    if (blocks_.size() == kMostBlocks) {
      report(blocks_.front());
      blocks_.erase(blocks_.begin());
    }
    Block& block = blocks_.emplace_back(Block{kind, origin, address, running_.size()});
    auto working = std::find_if(running_.rbegin(), running_.rend(), [](auto& each) { return !each.only_allocates; });
    block.seen.operator_name = (working == running_.rend() ? running_.front() : *working).name;
    if (asked_for_.bytes() == kind.requested) block.seen.form = asked_for_;
  }

 private:
  static constexpr size_t kMostBlocks = 64;  // A foreach operator makes more, and the oldest are reported early.
  struct Operator {
    const void* range;
    bool only_allocates;
    OperatorName name{};
  };
  std::vector<Operator> running_;
  std::vector<Block> blocks_;
  Form asked_for_;  // The arguments of the aten::empty that is running. A failed request has no output to read.

  static bool only_allocates(const char* name) {
    return !strncmp(name, "aten::empty", 11) || !strncmp(name, "aten::new_empty", 15) ||
           !strncmp(name, "aten::resize_", 13);
  }

  template <class Sizes>
  static Form form_of(c10::ScalarType dtype, const Sizes& sizes) {
    Form form{dtype};
    if (sizes.size() > Form::kMaxDimensions) return form;
    form.dimensions = sizes.size();
    for (size_t i = 0; i < sizes.size(); ++i) form.sizes[i] = sizes[i];
    return form;
  }

  static Form form_asked_for(const char* name, c10::ArrayRef<const c10::IValue> inputs) {
    size_t dtype_at = 0;
    if (!strcmp(name, "aten::empty")) dtype_at = 1;
    if (!strcmp(name, "aten::empty_strided")) dtype_at = 2;
    if (!dtype_at || inputs.size() < 6 || !inputs[0].isIntList()) return {};
    const c10::IValue& dtype = inputs[dtype_at];
    if (!dtype.isInt() && !dtype.isNone()) return {};
    return form_of(dtype.isInt() ? dtype.toScalarType() : c10::get_default_dtype_as_scalartype(),
                   inputs[0].toIntList());
  }

  static void describe(Block& block, c10::ArrayRef<c10::IValue> outputs) {
    for (const c10::IValue& output : outputs) {
      if (output.isTensorList()) describe(block, output.toListRef());
      if (!output.isTensor()) continue;
      // The fields are read directly, because a tensor subclass could run Python code for the usual accessors.
      const c10::TensorImpl* tensor = output.unsafeToTensorImpl();
      const c10::Storage& storage = tensor->unsafe_storage();
      if (!storage || tensor->is_python_dispatch() || tensor->is_nested() || tensor->has_symbolic_sizes_strides())
        continue;
      if (uint64_t(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get()) != block.address) continue;
      Form form = form_of(c10::typeMetaToScalarType(tensor->dtype()), tensor->sizes_default());
      if (form.bytes() == block.kind.requested) block.seen.form = form;
    }
  }
};

}  // namespace gpuviz
