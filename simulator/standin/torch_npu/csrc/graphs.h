// Records PyTorch's operators for a graph, and runs them again. _graphs.py does the same for the vendor's.
#pragma once

#include <torch/custom_class.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "operators.h"

namespace standin {

// What a kernel is given at capture: an address and a shape. Only pageable host memory is taken by value.
Tensor as_captured(const Tensor& t) {
  if (t.is_cpu() && !is_pinned(t.storage().data())) return t.clone();
  return tensor_over(t.storage(), t.is_cpu() ? DispatchKey::CPU : DispatchKey::PrivateUse1, t);
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) map_tensors(value, [&](const Tensor& t) { return found.emplace_back(t); });
  return found;
}

// A CPU kernel allocates its results anew, but later kernels of the graph read the addresses from the capture.
void deliver(at::TensorList captured, at::TensorList results) {
  TORCH_INTERNAL_ASSERT(captured.size() == results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (captured[i].is_alias_of(results[i])) continue;
    wrote(host_alias(captured[i]).copy_(host_alias(results[i])), /*computed=*/false);
  }
}

struct Kernel {
  c10::OperatorHandle op;
  torch::jit::Stack arguments;
  std::vector<Tensor> results;
};

// Consecutive operators of one graph.
struct Kernels : torch::CustomClassHolder {
  std::vector<Kernel> kernels;

  void replay() {
    for (const Kernel& kernel : kernels) {
      torch::jit::Stack stack = kernel.arguments;
      run_kernel(kernel.op, &stack);
      for (const IValue& result : stack)
        if (result.isCustomClass()) result.toCustomClass<c10d::Work>()->wait();  // A collective is asynchronous.
      deliver(kernel.results, tensors_in(stack));
    }
  }
};

// A card runs nothing during capture. The stand-in has to, to learn the results' shapes, and then undoes the writes.
class Recorder {
 public:
  void back_up(const Tensor& t) {
    Storage storage = host_alias(t).storage();
    if (backups_.contains(storage.data())) return;
    backups_.emplace(storage.data(), Backup{storage, {static_cast<const char*>(storage.data()), storage.nbytes()}});
  }

  void record(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const auto& schema = op.schema();
    const bool is_collective = schema.name().starts_with("c10d::");  // Their schemas do not say what they write.
    Kernel kernel{op, torch::jit::last(*stack, schema.arguments().size()).vec()};
    for (size_t i = 0; i < kernel.arguments.size(); ++i) {
      if (!is_collective && !schema.is_mutable({c10::SchemaArgType::input, i})) continue;
      for (const Tensor& t : tensors_in(kernel.arguments[i]))
        if (t.numel() > 0) back_up(t);
    }
    run_kernel(op, stack);  // It may resize an `out` argument, so addresses are taken afterwards.
    for (IValue& argument : kernel.arguments) argument = map_tensors(argument, as_captured);
    for (const Tensor& t : tensors_in(torch::jit::last(*stack, schema.returns().size())))
      kernel.results.push_back(as_captured(t));
    recorded_.push_back(std::move(kernel));
  }

  // The operators recorded since the last call.
  c10::intrusive_ptr<Kernels> take() {
    auto taken = c10::make_intrusive<Kernels>();
    taken->kernels.swap(recorded_);
    return taken;
  }

  void undo_writes() {
    for (auto& [_, backup] : std::exchange(backups_, {}))
      backup.bytes.copy(static_cast<char*>(backup.storage.mutable_data()), backup.bytes.size());
  }

 private:
  struct Backup {
    Storage storage;
    std::string bytes;
  };

  std::unordered_map<const void*, Backup> backups_;
  std::vector<Kernel> recorded_;
};
thread_local Recorder recorder;

void run_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (is_view_or_allocation(op.schema())) return call_cpu_kernel(op, stack);
  if (graph_mode == GraphMode::kCapturing) return recorder.record(op, stack);
  run_kernel(op, stack);
}

}  // namespace standin
