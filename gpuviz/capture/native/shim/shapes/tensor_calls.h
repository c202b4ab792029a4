// Sees the sizes and dtype with which torch creates or reshapes a tensor, whether or not operators are being watched.
//
// The allocator is told only a number of bytes, and a RecordFunction callback is too slow to leave on. But nearly every
// tensor gets its memory in one of a few functions, so torch's calls to those pass through here and go on unchanged.
#pragma once
#include <ATen/core/Tensor.h>

#include "../redirect.h"
#include "shape_watch.h"

namespace gpuviz::tensor_calls {

using at::IntArrayRef;
using at::Tensor;
using MemoryFormat = std::optional<c10::MemoryFormat>;

inline void note_reshape(const Tensor& tensor, IntArrayRef sizes) {
  guarded([&] {
    // The fields are read directly, because a tensor subclass could run Python code for the usual accessors.
    const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
    if (!storage) return;
    shape_watch::reshaped(uint64_t(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get()), sizes);
  });
}

inline at::TensorBase empty(IntArrayRef sizes, c10::Allocator* allocator, c10::DispatchKeySet keys,
                            c10::ScalarType dtype, MemoryFormat format) {
  Creating creating(sizes, dtype);
  return original<empty>(sizes, allocator, keys, dtype, format);
}

inline at::TensorBase empty_strided(IntArrayRef sizes, IntArrayRef strides, c10::Allocator* allocator,
                                    c10::DispatchKeySet keys, c10::ScalarType dtype) {
  Creating creating(sizes, dtype);
  return original<empty_strided>(sizes, strides, allocator, keys, dtype);
}

inline const Tensor& resize_cpu(const Tensor& tensor, IntArrayRef sizes, MemoryFormat format) {
  note_reshape(tensor, sizes);
  Creating creating(sizes, tensor.scalar_type());
  return original<resize_cpu>(tensor, sizes, format);
}

inline const Tensor& resize_cuda(const Tensor& tensor, IntArrayRef sizes, MemoryFormat format) {
  note_reshape(tensor, sizes);
  Creating creating(sizes, tensor.scalar_type());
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
      Redirect::to<resize_cpu>("_ZN2at6native7resize_ERKNS_6TensorEN3c108ArrayRefIlEE"
                               "St8optionalINS4_12MemoryFormatEE"),
      Redirect::to<resize_cuda>("_ZN2at6native12resize_cuda_ERKNS_6TensorEN3c108ArrayRefIlEE"
                                "St8optionalINS4_12MemoryFormatEE"),
  };
};
inline const Redirects* redirects = nullptr;

inline void find() { redirects = new Redirects; }

// A block whose creation goes unseen gets no shape. An unseen reshape would not show, so creation depends on those.
inline void watch(bool on) {
  bool sees_reshapes = true;
  for (const Redirect& redirect : redirects->reshaping) sees_reshapes &= redirect.set(on);
  for (const Redirect& redirect : redirects->creating) redirect.set(on && sees_reshapes);
}

}  // namespace gpuviz::tensor_calls
