// In place of `../../metal/bindings.h`. Most of that is in `../device.h`.
#pragma once

#include <metal_stdlib>

constexpr bool FLUSHES_SUBNORMALS = true;

inline void check_thread_at_exit() {}
