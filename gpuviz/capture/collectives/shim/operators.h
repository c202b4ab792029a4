// Reads what an operator's arguments mean from its schema, so that new operators and arguments need no change here.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>

namespace gpuviz {

struct Operator {
  std::string name;  // As torch.distributed spells it. Variants of one operation share a name.
  int group = -1, input = -1, output = -1, peer = -1, async = -1, count = 0;
  uint8_t number = 0;
  bool point_to_point = false, is_scatter = false, is_barrier = false;
  // An operator of symmetric memory gives its group by name, and runs a kernel of its own on the caller's stream.
  bool is_symmetric = false;
  bool is_composite = false;  // It uses other streams too, or computes, so its times are only bounds.
  bool is_unsized = false;    // What it sends is a product that it computes, and no argument.

  static std::optional<Operator> from(const c10::FunctionSchema& schema) {
    if (schema.name().starts_with("c10d::") && schema.overload_name().empty()) return of_c10d(schema);
    if (schema.name().starts_with("symm_mem::")) return of_symmetric_memory(schema);
    return std::nullopt;
  }

 private:
  // Only those that the whole group calls. A put, a get or a signal is one rank's own business.
  static std::optional<Operator> of_symmetric_memory(const c10::FunctionSchema& schema) {
    Operator op;
    const auto& arguments = schema.arguments();
    op.count = arguments.size();
    for (int i = 0; i < op.count; ++i) {
      const std::string& name = arguments[i].name();
      if (name == "group_name")
        op.group = i;
      else if (name == "root")
        op.peer = i;
      else if (name == "out" || name == "output" || name == "out_tile")
        op.output = i;
    }
    std::string_view own = schema.name();
    for (const char* name : {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce"})
      if (op.name.empty() && own.find(name) != own.npos) op.name = name;
    if (op.group <= 0 || op.name.empty()) return std::nullopt;
    op.input = 0;
    op.is_symmetric = true;
    op.is_composite = own.find("::fused_") != own.npos || own.find("::_low_contention") != own.npos;
    op.is_unsized = own.find("matmul_reduce_scatter") != own.npos;
    return op;
  }

  static std::optional<Operator> of_c10d(const c10::FunctionSchema& schema) {
    Operator op;
    const auto& arguments = schema.arguments();
    op.count = arguments.size();
    for (int i = 0; i < op.count; ++i) {
      const std::string& name = arguments[i].name();
      if (name == "process_group")
        op.group = i;
      else if (name.starts_with("output") && op.output < 0 && op.group < 0)
        op.output = i;
      else if (op.group < 0)
        op.input = i;
      else if (name == "root_rank" || name == "src" || name == "dst")
        op.peer = i;
      else if (name == "async_op")
        op.async = i;
    }
    if (op.group < 0 || op.input < 0) return std::nullopt;
    if (op.output < 0) op.output = op.input;
    op.name = schema.name().substr(sizeof "c10d::" - 1);
    static constexpr std::pair<const char*, const char*> kNames[] = {{"allreduce", "all_reduce"},
                                                                     {"allgather", "all_gather"},
                                                                     {"alltoall", "all_to_all"},
                                                                     {"reduce_scatter", "reduce_scatter"},
                                                                     {"barrier", "barrier"},
                                                                     {"broadcast", "broadcast"},
                                                                     {"gather", "gather"},
                                                                     {"scatter", "scatter"},
                                                                     {"reduce", "reduce"},
                                                                     {"send", "send"},
                                                                     {"recv", "recv"}};
    for (auto [part, name] : kNames)
      if (op.name.find(part) != std::string::npos) {
        op.name = name;
        break;
      }
    op.point_to_point = op.name == "send" || op.name == "recv";
    op.is_scatter = op.name == "scatter";
    op.is_barrier = op.name == "barrier";
    return op;
  }
};

// Figures only: no reference to a tensor is kept.
struct Payload {
  int64_t bytes = 0, address = 0;
  std::optional<c10::Device> device;
  c10::ScalarType dtype = c10::ScalarType::Undefined;

  explicit Payload(const c10::IValue& value) { add(value); }

  std::string dtype_name() const { return std::string(c10::getDtypeNames(dtype).first); }

 private:
  void add(const c10::IValue& value) {
    if (value.isList())
      for (const auto& element : value.toListRef()) add(element);
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const at::Tensor& tensor = value.toTensor();
    bytes += tensor.numel() * tensor.element_size();
    if (device) return;
    device = tensor.device();
    dtype = tensor.scalar_type();
    if (tensor.is_cuda() && tensor.has_storage()) address = int64_t(tensor.const_data_ptr());
  }
};

}  // namespace gpuviz
