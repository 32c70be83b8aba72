// Whether this thread is capturing a graph or replaying one, and what it may not do meanwhile.
#pragma once

#include "device.h"

namespace standin {

enum class GraphMode { kNone, kCapturing, kReplaying };

thread_local GraphMode graph_mode = GraphMode::kNone;

void check_not_capturing(const char* action) {
  TORCH_CHECK(graph_mode != GraphMode::kCapturing, "Cannot ", action, " during graph capture.");
}

}  // namespace standin
