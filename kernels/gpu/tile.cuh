// Packed weights, and their unpacking in registers. `pack.rs` writes what this reads.
//
// A matrix is cut into strips of 16 outputs, and a strip into tiles of 128 inputs that follow one another in memory.
// A tile has each lane's codes, in the order that tensor cores take them, and then its scales and any offsets.
#pragma once

#include "common.cuh"

ABI constexpr int STRIP_OUTPUTS = 16;
ABI constexpr int TILE_INPUTS = 128;
// The fewest inputs that share a scale. A lane has eight in a row of each span, so it reads activations in one load.
ABI constexpr int SPAN_INPUTS = 32;
constexpr int TILE_SPANS = TILE_INPUTS / SPAN_INPUTS;

ABI enum class Format { Int3, Int4, Int8, E2m1, E4m3, Bf16 };

// Matrices of one size and layout, end to end.
ABI struct Matrices {
    const uint8_t* tiles;
    int strips;
    int strip_tiles;
    int tile_bytes;
    // A scale covers `1 << scale_shift` spans.
    int scale_shift;
    // Whether each scale has its own offset, or all have `offset`. That is a pair of bf16.
    bool has_offsets;
    uint32_t offset;
    DEVICE const uint8_t* strip(size_t matrix, int at) const { return tiles + (matrix * strips + at) * strip_bytes(); }
    DEVICE int strip_bytes() const { return strip_tiles * tile_bytes; }
};

// Asks for a tile well before the warp needs it, which takes neither registers nor shared memory.
DEVICE void prefetch_tile(const Matrices& matrices, const uint8_t* strip, int tile) {
    if (tile >= matrices.strip_tiles) return;
    for (int at = lane() * 128; at < matrices.tile_bytes; at += WARP * 128) {
        prefetch_to_l2(strip + tile * matrices.tile_bytes + at);
    }
}

// One lane's part of a tile.
template <Format FORMAT>
class Tile {
    static constexpr int BITS = FORMAT == Format::Int3                             ? 3
                                : FORMAT == Format::Int4 || FORMAT == Format::E2m1 ? 4
                                : FORMAT == Format::Bf16                           ? 16
                                                                                   : 8;
    static constexpr int VECTOR = BITS == 3 ? 2 : 4;
    static constexpr bool IS_INTEGER = FORMAT == Format::Int3 || FORMAT == Format::Int4 || FORMAT == Format::Int8;

    // The low halves of the words are one stream of codes, and the high halves another, so codes unpack in pairs.
    uint32_t words[2 * BITS / VECTOR][VECTOR];
    // For each span: the lane's upper output in the low half, and its lower output in the high half.
    uint32_t scales[TILE_SPANS], offsets[TILE_SPANS];

    static DEVICE constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }
    static DEVICE uint32_t times(uint32_t a, uint32_t b) { return fma_bf16(a, b, twice(0x8000)); }
    static DEVICE uint32_t plus(uint32_t a, uint32_t b) { return fma_bf16(a, twice(0x3f80), b); }

    DEVICE uint32_t word(int index) const { return words[index / VECTOR][index % VECTOR]; }

    // Two codes, at the bottom of each half, with anything at all above them.
    DEVICE uint32_t codes(int pair) const {
        const int index = pair * BITS / 16, shift = pair * BITS % 16, taken = 16 - shift;
        if (taken >= BITS) return word(index) >> shift;
        const uint32_t low = twice((1 << taken) - 1);
        return (word(index) >> shift & low) | (word(index + 1) << taken & ~low);
    }

    // The levels that two codes stand for, exactly. Integers come out shifted, which their offsets make up for.
    static DEVICE uint32_t levels(uint32_t codes) {
        // Set into the mantissa of 128, a code adds itself to that.
        constexpr uint32_t BF16_128 = twice(0x4300), BF16_MINUS_256 = twice(0xc380);
        // A small float's fields, set into those of a bf16, are too small by the difference of the exponents' biases.
        constexpr uint32_t SIGN = twice(0x8000), TWO_TO_126 = twice(0x7e80), TWO_TO_120 = twice(0x7b80);
        if constexpr (FORMAT == Format::Int8) {
            // Only seven bits fit. The eighth turns -256 into -128, which leaves the code less 128.
            return plus(mask_and_set(codes, twice(0x7f), BF16_128), (codes & twice(0x80)) ^ BF16_MINUS_256);
        } else if constexpr (IS_INTEGER) {
            return mask_and_set(codes, twice((1 << BITS) - 1), BF16_128);
        } else if constexpr (FORMAT == Format::E2m1) {
            return times((codes << 12 & SIGN) | (codes << 6 & twice(0x01c0)), TWO_TO_126);
        } else {
            return times((codes << 8 & SIGN) | (codes << 4 & twice(0x07f0)), TWO_TO_120);
        }
    }

public:
    DEVICE void load(const Matrices& matrices, const uint8_t* strip, int tile) {
        const auto* start = reinterpret_cast<const uint32_t*>(strip + tile * matrices.tile_bytes);
        UNROLL for (int i = 0; i < 2 * BITS / VECTOR; i++) load_once(words[i], start + (i * WARP + lane()) * VECTOR);
        if constexpr (FORMAT != Format::Bf16) {
            const int groups = TILE_SPANS >> matrices.scale_shift;
            UNROLL for (int span = 0; span < TILE_SPANS; span++) {
                const uint32_t* scale = start + 2 * BITS * WARP + 8 * (span >> matrices.scale_shift) + fragment_row();
                scales[span] = __ldg(scale);
                offsets[span] = IS_INTEGER && matrices.has_offsets ? __ldg(scale + 8 * groups) : matrices.offset;
            }
        }
    }

    // A span's weights, as two left operands of a tensor core: for the lane's first four inputs, and for its last four.
    DEVICE void unpack(uint32_t (&weights)[2][4], int span) const {
        if constexpr (FORMAT == Format::Bf16) {
            UNROLL for (int i = 0; i < 8; i++) weights[i / 4][i % 4] = codes(8 * span + i);
        } else {
            UNROLL for (int i = 0; i < 8; i++) {
                const uint32_t own_half = i % 2 ? 0x3232 : 0x1010;
                uint32_t pair = levels(codes(8 * span + i));
                if constexpr (IS_INTEGER) pair = plus(pair, __byte_perm(offsets[span], 0, own_half));
                weights[i / 4][i % 4] = times(pair, __byte_perm(scales[span], 0, own_half));
            }
        }
    }
};
