// The part of libascendcl.so that is called through ctypes. This library has that name.
#pragma once

#include "counters.h"

extern "C" {

int PyGILState_Check();

// _ascendcl.py sets it, so that pyACL and the C call share their checks.
int (*standin_memcpy)(void*, size_t, const void*, size_t, int);

int aclrtMemcpy(void* dst, size_t dest_max, const void* src, size_t count, int kind) {
  if (PyGILState_Check()) standin::counters.bytes_with_gil += count;
  return standin_memcpy(dst, dest_max, src, count, kind);
}

}
