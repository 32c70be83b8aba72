// Random generators. As in torch_npu, the whole state is a 64-bit seed and an offset.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/PhiloxRNGEngine.h>

#include <cstring>

#include "device.h"

namespace standin {

struct Generator : c10::GeneratorImpl {
  uint64_t state[2] = {c10::default_rng_seed_val, 0};

  explicit Generator(DeviceIndex chip)
      : GeneratorImpl(resolve(chip), c10::DispatchKeySet(DispatchKey::PrivateUse1)) {}
  static c10::DeviceType device_type() { return kNPU; }

  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t get_offset() const override { return state[1]; }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state[1] = offset;
  }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state[0];
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, at::kByte);
    std::memcpy(bytes.data_ptr(), state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(state, bytes.data(), sizeof state);
  }
  GeneratorImpl* clone_impl() const override {
    auto* copy = new Generator(device().index());
    std::memcpy(copy->state, state, sizeof state);
    return copy;
  }

  // One random operator's numbers: a function of (seed, offset) alone.
  // The offset moves by a fixed step, however many numbers get drawn.
  at::Generator next_host_generator() {
    std::lock_guard lock(mutex_);
    at::Philox4_32 philox(state[0], 0, state[1] / 4);
    state[1] += 12;
    return at::detail::createCPUGenerator(philox());
  }
};

const at::Generator& default_generator(DeviceIndex chip) {
  static auto* all = [] {
    auto* made = new std::vector<at::Generator>;
    for (DeviceIndex each = 0; each < kChips; ++each) made->push_back(at::make_generator<Generator>(each));
    return made;
  }();
  return all->at(resolve(chip).index());
}

}  // namespace standin
