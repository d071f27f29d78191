// Rows of a packed matrix, so that a tied embedding and head are held once.
#pragma once

#include "tile.h"

ABI CONSTANT int EMBED_THREADS = 256;

// The grid is (rows).
ABI struct Embed {
    Matrices weights;
    Format format;
    // The input that each packed column is, or -1. Null if they are in order.
    const GLOBAL int* columns;
    const GLOBAL int* ids;
    float scale;
    Target y;
};

template <Format FORMAT>
DEVICE void embed_row(const THREAD Embed& args, int row) {
    const int id = args.ids[row], output = id % STRIP_OUTPUTS;
    for (int index = warp(); index < args.weights.strip_tiles; index += EMBED_THREADS / WARP) {
        Tile<FORMAT> tile;
        tile.load(args.weights, args.weights.strip(0, id / STRIP_OUTPUTS), index);
        UNROLL for (int span = 0; span < TILE_SPANS; span++) {
            Pair weights[2][4];
            tile.unpack(weights, span);
            if (fragment_row() != output % 8) continue;
            UNROLL for (int i = 0; i < 8; i++) {
                const int packed = index * TILE_INPUTS + span * SPAN_INPUTS + fragment_quarter() * 8 + i;
                const int column = args.columns ? args.columns[packed] : packed;
                const Pair pair = output < 8 ? weights[i / 4][i & 2] : weights[i / 4][(i & 2) + 1];
                if (column >= 0 && column < args.y.width) {
                    args.y[row][column] = weight_in(pair, i % 2) * args.scale;
                }
            }
        }
    }
}

KERNEL(embed, Embed, EMBED_THREADS, 1) {
    await_previous_kernel();
    const int row = blockIdx.x;
    if (row >= *args.y.count) return;
    switch (args.format) {
        case Format::Int3: return embed_row<Format::Int3>(args, row);
        case Format::Int4: return embed_row<Format::Int4>(args, row);
        case Format::Int8: return embed_row<Format::Int8>(args, row);
        case Format::E2m1: return embed_row<Format::E2m1>(args, row);
        case Format::E4m3: return embed_row<Format::E4m3>(args, row);
        case Format::Bf16: return embed_row<Format::Bf16>(args, row);
    }
}
