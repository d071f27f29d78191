// Packed weights, and their unpacking in registers. `pack.rs` writes what this reads.
//
// A matrix is cut into strips of 16 outputs, and a strip into tiles of 128 inputs that follow one another in memory.
// A tile has each lane's codes, in the order that tensor cores take them, and then its scales and any offsets.
#pragma once

#include "unpack.h"

ABI CONSTANT int STRIP_OUTPUTS = 16;
ABI CONSTANT int TILE_INPUTS = 128;
// The fewest inputs that share a scale. A lane has eight in a row of each span, so it reads activations in one load.
ABI CONSTANT int SPAN_INPUTS = 32;
CONSTANT int TILE_SPANS = TILE_INPUTS / SPAN_INPUTS;

// Matrices of one size and layout, end to end.
ABI struct Matrices {
    const GLOBAL uint8_t* tiles;
    int strips;
    int strip_tiles;
    int tile_bytes;
    // A scale covers `1 << scale_shift` spans.
    int scale_shift;
    // Whether each scale has its own offset, or all have `offset`. That is a pair of bf16.
    bool has_offsets;
    uint32_t offset;
    DEVICE const GLOBAL uint8_t* strip(size_t matrix, int at) const {
        return tiles + (matrix * strips + at) * strip_bytes();
    }
    DEVICE int strip_bytes() const { return strip_tiles * tile_bytes; }
};

// Asks for a tile well before the warp needs it, which takes neither registers nor shared memory.
DEVICE void prefetch_tile(const THREAD Matrices& matrices, const GLOBAL uint8_t* strip, int tile) {
    // No tile has more lines than a warp has lanes.
    const int at = lane() * 128;
    if (tile < matrices.strip_tiles && at < matrices.tile_bytes)
        prefetch_to_l2(strip + (tile * matrices.tile_bytes + at));
}

// One lane's part of a tile.
template <Format FORMAT>
struct Tile {
    static CONSTANT int BITS = bits_of(FORMAT), VECTOR = BITS == 3 ? 2 : 4;

    // The low halves of the words are one stream of codes, and the high halves another, so codes unpack in pairs.
    uint32_t words[2 * BITS / VECTOR][VECTOR];
    // Those of the span that is the lane's quarter: for its upper output in the low half, and its lower in the high.
    uint32_t scales = 0, offsets = 0;

    DEVICE uint32_t word(int index) const { return words[index / VECTOR][index % VECTOR]; }

    // Two codes, at the bottom of each half, with anything at all above them.
    DEVICE uint32_t codes(int pair) const {
        const int index = pair * BITS / 16, shift = pair * BITS % 16, taken = 16 - shift;
        if (taken >= BITS) return word(index) >> shift;
        const uint32_t low = twice((1 << taken) - 1);
        return (word(index) >> shift & low) | (word(index + 1) << taken & ~low);
    }

    DEVICE void load(const THREAD Matrices& matrices, const GLOBAL uint8_t* strip, int tile) THREAD {
        const auto start = reinterpret_cast<const GLOBAL uint32_t*>(strip + tile * matrices.tile_bytes);
        const int own = fragment_row() * 4 + fragment_quarter();
        UNROLL for (int i = 0; i < 2 * BITS / VECTOR; i++) load_once(words[i], start + (i * WARP + own) * VECTOR);
        if constexpr (FORMAT != Format::Bf16) {
            const GLOBAL uint32_t* table =
                start + 2 * BITS * WARP + 8 * (fragment_quarter() >> matrices.scale_shift) + fragment_row();
            const bool has_offsets = is_integer(FORMAT) && matrices.has_offsets;
            scales = __ldg(table);
            offsets = has_offsets ? __ldg(table + (8 * TILE_SPANS >> matrices.scale_shift)) : matrices.offset;
        }
    }

    // A span's weights, as two left operands of a tensor core: for the lane's first four inputs, and for its last four.
    // The whole warp must call this.
    DEVICE void unpack(THREAD Pair (&weights)[2][4], int span) const {
        if constexpr (FORMAT == Format::Bf16) {
            UNROLL for (int i = 0; i < 8; i++) weights[i / 4][i % 4] = pair_of_bf16(codes(8 * span + i));
        } else {
            const int holder = lane_with(fragment_row(), span);
            const uint32_t scale = shuffle(scales, holder), offset = is_integer(FORMAT) ? shuffle(offsets, holder) : 0;
            UNROLL for (int i = 0; i < 8; i++) {
                weights[i / 4][i % 4] = weights_of<FORMAT>(codes(8 * span + i), scale, offset, i % 2);
            }
        }
    }
};
