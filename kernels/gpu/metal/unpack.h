// Codes to weights, in floats. NVIDIA's way needs arithmetic on subnormal bf16, which Metal may flush to zero.
#pragma once

#include "format.h"
#include "operands.h"

// A small float's fields, set into those of an f16, are too small by the difference of the exponents' biases.
template <Format FORMAT>
DEVICE Pair levels(uint32_t codes) {
    constexpr uint32_t SIGN = twice(0x8000), MASK = (1 << bits_of(FORMAT)) - 1;
    if constexpr (is_integer(FORMAT)) {
        return Pair(float(codes & MASK), float(codes >> 16 & MASK));
    } else if constexpr (FORMAT == Format::E2m1) {
        return pair_of_f16((codes << 12 & SIGN) | (codes << 9 & twice(0x0e00))) * 16384.0f;
    } else {
        return pair_of_f16((codes << 8 & SIGN) | (codes << 7 & twice(0x3f80))) * 256.0f;
    }
}

template <Format FORMAT>
DEVICE Pair weights_of(uint32_t codes, uint32_t scales, uint32_t offsets, int own) {
    const float scale = bf16_in(scales, own);
    if constexpr (is_integer(FORMAT)) {
        // Offsets are packed for codes that come out shifted by this much.
        constexpr float SHIFT = FORMAT == Format::Int8 ? -128.0f : 128.0f;
        const float offset = (bf16_in(offsets, own) + SHIFT) * scale;
        return levels<FORMAT>(codes) * scale + offset;
    } else {
        return levels<FORMAT>(codes) * scale;
    }
}
