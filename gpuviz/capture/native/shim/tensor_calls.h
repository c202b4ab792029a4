// Redirects the calls with which torch creates or reshapes a tensor. They go on unchanged.
//
// The allocator is told only a number of bytes, and a RecordFunction callback is too slow to leave on. But nearly every
// tensor gets its memory in one of a few functions. They show its sizes and dtype, and their return is the step timer's
// chance to call CUDA: the allocator's lock is free again, and the operator has not launched its kernel yet.
#pragma once
#include <ATen/core/Tensor.h>

#include "redirect.h"
#include "shapes/shape_watch.h"
#include "timing/steps.h"

namespace gpuviz::tensor_calls {

using at::IntArrayRef;
using at::Tensor;
using MemoryFormat = std::optional<c10::MemoryFormat>;

// It lasts for one call that may allocate.
struct Allocating : Creating {
  using Creating::Creating;
  ~Allocating() { step_timer->allocator_returned(); }
};

inline void note_reshape(const Tensor& tensor, IntArrayRef sizes) {
  if (!Creating::sees_reshapes.load(std::memory_order_relaxed)) return;
  guarded([&] {
    // The fields are read directly, because a tensor subclass could run Python code for the usual accessors.
    const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
    if (!storage) return;
    shape_watch::reshaped(uint64_t(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get()), sizes);
  });
}

inline at::TensorBase empty(IntArrayRef sizes, c10::Allocator* allocator, c10::DispatchKeySet keys,
                            c10::ScalarType dtype, MemoryFormat format) {
  if (sizes.empty() && dtype == c10::kLong) guarded(fetches::may_be_a_seed);
  Allocating allocating(sizes, dtype);
  return original<empty>(sizes, allocator, keys, dtype, format);
}

inline at::TensorBase empty_strided(IntArrayRef sizes, IntArrayRef strides, c10::Allocator* allocator,
                                    c10::DispatchKeySet keys, c10::ScalarType dtype) {
  Allocating allocating(sizes, dtype);
  return original<empty_strided>(sizes, strides, allocator, keys, dtype);
}

inline const Tensor& resize_cpu(const Tensor& tensor, IntArrayRef sizes, MemoryFormat format) {
  note_reshape(tensor, sizes);
  Allocating allocating(sizes, tensor.scalar_type());
  return original<resize_cpu>(tensor, sizes, format);
}

inline const Tensor& resize_cuda(const Tensor& tensor, IntArrayRef sizes, MemoryFormat format) {
  note_reshape(tensor, sizes);
  Allocating allocating(sizes, tensor.scalar_type());
  return original<resize_cuda>(tensor, sizes, format);
}

inline Tensor view(const Tensor& tensor, IntArrayRef sizes) {
  note_reshape(tensor, sizes);
  return original<view>(tensor, sizes);
}

inline Tensor unsafe_view(const Tensor& tensor, IntArrayRef sizes) {
  note_reshape(tensor, sizes);
  return original<unsafe_view>(tensor, sizes);
}

inline Tensor reshape_alias(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides) {
  note_reshape(tensor, sizes);
  return original<reshape_alias>(tensor, sizes, strides);
}

struct Redirects {
  std::vector<Redirect> reshaping{
      Redirect::to<view>("_ZN2at6native4viewERKNS_6TensorEN3c108ArrayRefIlEE"),
      Redirect::to<unsafe_view>("_ZN2at6native12_unsafe_viewERKNS_6TensorEN3c108ArrayRefIlEE"),
      Redirect::to<reshape_alias>("_ZN2at6native14_reshape_aliasERKNS_6TensorEN3c108ArrayRefIlEES6_"),
  };
  std::vector<Redirect> creating{
      Redirect::to<empty>("_ZN2at6detail13empty_genericEN3c108ArrayRefIlEEPNS1_9AllocatorENS1_14DispatchKeySetE"
                          "NS1_10ScalarTypeESt8optionalINS1_12MemoryFormatEE"),
      Redirect::to<empty_strided>("_ZN2at6detail21empty_strided_genericEN3c108ArrayRefIlEES3_PNS1_9AllocatorE"
                                  "NS1_14DispatchKeySetENS1_10ScalarTypeE"),
  };
  std::vector<Redirect> resizing{
      Redirect::to<resize_cpu>("_ZN2at6native7resize_ERKNS_6TensorEN3c108ArrayRefIlEE"
                               "St8optionalINS4_12MemoryFormatEE"),
      Redirect::to<resize_cuda>("_ZN2at6native12resize_cuda_ERKNS_6TensorEN3c108ArrayRefIlEE"
                                "St8optionalINS4_12MemoryFormatEE"),
  };
};
inline const Redirects* redirects = nullptr;

inline void find() { redirects = new Redirects; }

// What the redirects are needed for. They are changed only with the GIL held.
inline bool for_shapes = false, for_timing = false;

inline bool set_all(const std::vector<Redirect>& group, bool on) {
  bool all_set = true;
  for (const Redirect& redirect : group) all_set &= redirect.set(on);
  return all_set;
}

// Returns whether new tensors are seen. Few get their memory by being resized, so those calls are not essential.
inline bool set_allocating() {
  set_all(redirects->resizing, for_shapes || for_timing);
  return set_all(redirects->creating, for_shapes || for_timing);
}

inline void watch_for_shapes(bool on) {
  if (on == for_shapes) return;
  for_shapes = on;
  bool all_set = set_all(redirects->reshaping, on);
  Creating::sees_reshapes = on && all_set;
  set_allocating();
}

// Returns whether the step timer will hear of each new tensor.
inline bool watch_for_timing(bool on) {
  if (on == for_timing) return on;
  for_timing = on;
  bool sees_creations = set_allocating();
  return on && sees_creations;
}

}  // namespace gpuviz::tensor_calls
