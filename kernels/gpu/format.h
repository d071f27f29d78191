// The formats that weights are packed in.
#pragma once

#include "common.h"

ABI enum class Format { Int3, Int4, Int8, E2m1, E4m3, Bf16 };

DEVICE constexpr int bits_of(Format format) {
    return format == Format::Int3                             ? 3
           : format == Format::Int4 || format == Format::E2m1 ? 4
           : format == Format::Bf16                           ? 16
                                                              : 8;
}

DEVICE constexpr bool is_integer(Format format) {
    return format == Format::Int3 || format == Format::Int4 || format == Format::Int8;
}

// In both halves of a word.
DEVICE constexpr uint32_t twice(uint32_t bits) { return bits * 0x10001; }
