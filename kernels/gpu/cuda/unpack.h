// Codes to weights, two at a time in bf16.
#pragma once

#include "format.h"
#include "operands.h"

DEVICE uint32_t times(uint32_t a, uint32_t b) { return fma_bf16(a, b, twice(0x8000)); }
DEVICE uint32_t plus(uint32_t a, uint32_t b) { return fma_bf16(a, twice(0x3f80), b); }

// The levels that two codes stand for, exactly. Integers come out shifted, which their offsets make up for.
template <Format FORMAT>
DEVICE uint32_t levels(uint32_t codes) {
    // Set into the mantissa of 128, a code adds itself to that.
    constexpr uint32_t BF16_128 = twice(0x4300), BF16_MINUS_256 = twice(0xc380);
    // A small float's fields, set into those of a bf16, are too small by the difference of the exponents' biases.
    constexpr uint32_t SIGN = twice(0x8000), TWO_TO_126 = twice(0x7e80), TWO_TO_120 = twice(0x7b80);
    if constexpr (FORMAT == Format::Int8) {
        // Only seven bits fit. The eighth turns -256 into -128, which leaves the code less 128.
        return plus(mask_and_set(codes, twice(0x7f), BF16_128), (codes & twice(0x80)) ^ BF16_MINUS_256);
    } else if constexpr (is_integer(FORMAT)) {
        return mask_and_set(codes, twice((1 << bits_of(FORMAT)) - 1), BF16_128);
    } else if constexpr (FORMAT == Format::E2m1) {
        return times((codes << 12 & SIGN) | (codes << 6 & twice(0x01c0)), TWO_TO_126);
    } else {
        return times((codes << 8 & SIGN) | (codes << 4 & twice(0x07f0)), TWO_TO_120);
    }
}

// One half of a word, in both.
DEVICE uint32_t both(uint32_t word, int half) { return __byte_perm(word, 0, half ? 0x3232 : 0x1010); }

// `own` says which half of `offsets`, and of `scales`, both codes take.
template <Format FORMAT>
DEVICE Pair unscaled_weights_of(uint32_t codes, uint32_t offsets, int own) {
    return is_integer(FORMAT) ? plus(levels<FORMAT>(codes), both(offsets, own)) : levels<FORMAT>(codes);
}

template <Format FORMAT>
DEVICE Pair weights_of(uint32_t codes, uint32_t scales, uint32_t offsets, int own) {
    return times(unscaled_weights_of<FORMAT>(codes, offsets, own), both(scales, own));
}
