// Host tensors over device memory, which is how CPU kernels come to serve the device.
#pragma once

#include "memory.h"

namespace standin {

Storage make_storage(c10::DataPtr data, size_t size, c10::Allocator* owner) {
  return Storage(Storage::use_byte_size_t(), size, std::move(data), owner, /*resizable=*/true);
}

void copy_geometry(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

Tensor tensor_over(Storage storage, DispatchKey key, const Tensor& like) {
  Tensor t = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  copy_geometry(t, like);
  return t;
}

// The pairs of device object and host alias that belong to one operator call.
struct Aliases {
  Device device = resolve(-1);
  c10::SmallVector<std::pair<Storage, Storage>, 4> storages;
  c10::SmallVector<std::pair<Tensor, Tensor>, 4> tensors;

  Storage to_host(const Storage& s) {
    for (auto& [npu, host] : storages)
      if (npu.is_alias_of(s)) return host;
    device = s.device();
    c10::DataPtr data(s.mutable_data(), new Storage(s), [](void* p) { delete static_cast<Storage*>(p); }, at::kCPU);
    return storages.emplace_back(s, make_storage(std::move(data), s.nbytes(), c10::GetCPUAllocator())).second;
  }
  Tensor to_host(const Tensor& t) {
    for (auto& [npu, host] : tensors)
      if (npu.is_same(t)) return host;
    return tensors.emplace_back(t, tensor_over(to_host(t.storage()), DispatchKey::CPU, t)).second;
  }
  Storage to_device(const Storage& s) {
    auto take = [&] { return adopt(s.set_data_ptr({nullptr, at::kCPU}), s.nbytes(), device); };
    for (auto& [npu, host] : storages) {
      if (!host.is_alias_of(s)) continue;
      if (npu.nbytes() != s.nbytes()) {  // the kernel resized it
        npu.set_data_ptr_noswap(take());
        npu.set_nbytes(s.nbytes());
      }
      return npu;
    }
    return storages.emplace_back(make_storage(take(), s.nbytes(), &allocator), s).first;
  }
  Tensor to_device(const Tensor& t) {
    for (auto& [npu, host] : tensors)
      if (host.is_same(t)) return npu;
    for (auto& [npu, host] : tensors) {
      if (!host.is_alias_of(t)) continue;
      // A view is an inference tensor only if its base is one.
      Tensor view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, Storage(npu.storage()),
                                                             npu.key_set(), t.dtype());
      copy_geometry(view, t);
      return view;
    }
    return tensor_over(to_device(t.storage()), DispatchKey::PrivateUse1, t);
  }
  // Carry over what resize_, set_ and out= did to the aliases.
  void write_back() {
    for (auto& [npu, host] : tensors) {
      Storage storage = to_device(host.storage());
      if (!storage.is_alias_of(npu.storage())) npu.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      if (npu.sizes() != host.sizes() || npu.strides() != host.strides() ||
          npu.storage_offset() != host.storage_offset())
        copy_geometry(npu, host);
    }
  }
};

template <class F>
IValue map_tensors(const IValue& value, const F& f) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(f(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, f));
  return mapped;
}

Tensor host_alias(const Tensor& t) { return Aliases().to_host(t); }

}  // namespace standin
