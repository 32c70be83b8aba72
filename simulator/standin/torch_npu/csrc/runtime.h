// Devices, streams and events, in the form that PyTorch asks of a backend.
#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>

#include <chrono>

#include "capture.h"
#include "counters.h"
#include "generator.h"
#include "streams.h"

namespace standin {

void wait_for(const Clock& moment) {
  check_not_capturing("wait for the device");
  ++counters.synchronisations;
  streams.finish(moment);
}

void wait_for_current_stream() { wait_for(streams.now(number_of(current_stream()))); }

struct Event {
  Clock moment;
  std::chrono::steady_clock::time_point time;
};

Event& event_at(void* handle) { return *static_cast<Event*>(handle); }

struct Guard : c10::impl::NoOpDeviceGuardImpl<kNPU> {
  DeviceIndex deviceCount() const noexcept override { return kChips; }
  Device getDevice() const override { return resolve(-1); }
  void uncheckedSetDevice(Device d) const noexcept override { current_chip = resolve(d.index()).index(); }
  void setDevice(Device d) const override {
    TORCH_CHECK(d.index() < kChips, "no such device: ", d);
    uncheckedSetDevice(d);
  }
  Device exchangeDevice(Device d) const override {
    Device previous = getDevice();
    setDevice(d);
    return previous;
  }
  void synchronizeDevice(DeviceIndex) const override { wait_for(streams.now_everywhere()); }

  Stream getStream(Device d) const noexcept override { return current_stream(d.index()); }
  Stream getDefaultStream(Device d) const override { return Stream(Stream::DEFAULT, resolve(d.index())); }
  Stream getNewStream(Device d, int) const override {
    static std::atomic<int64_t> made{0};
    return Stream(Stream::UNSAFE, resolve(d.index()), kFirstPooledStream + made++ % kPooledStreams);
  }
  Stream exchangeStream(Stream s) const noexcept override {
    Stream previous = getStream(s.device());
    current_stream_ids[previous.device_index()] = s.id();
    return previous;
  }
  bool queryStream(const Stream& s) const override { return streams.poll(streams.now(number_of(s))); }
  void synchronizeStream(const Stream& s) const override { wait_for(streams.now(number_of(s))); }

  void record(void** event, const Stream& s, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    event_at(*event) = {streams.now(number_of(s)), std::chrono::steady_clock::now()};
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void* event, const Stream& s) const override { streams.order_after(number_of(s), event_at(event).moment); }
  bool queryEvent(void* event) const override { return streams.poll(event_at(event).moment); }
  void synchronizeEvent(void* event) const override { wait_for(event_at(event).moment); }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(event_at(end).time - event_at(start).time).count();
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  const at::Generator& getDefaultGenerator(DeviceIndex chip) const override { return default_generator(chip); }
  at::Generator getNewGenerator(DeviceIndex chip) const override { return at::make_generator<Generator>(chip); }
};

}  // namespace standin
