// Chooses the pooled entries that each row attends to.
#pragma once

#include "attend_plan.h"
#include "operands.h"

ABI CONSTANT int INDEX_THREADS = 256;
// The entries that a block scores.
ABI CONSTANT int INDEX_ENTRIES = 256;

// The first axis of both grids is the tiles, of one row each. Scoring has groups of entries on the second.
ABI struct Choose {
    const GLOBAL QueryTile* tiles;
    int first_tile;
    Table queries;
    View weights;
    Pooled keys;
    // `[tile][most_entries]`
    GLOBAL float* scores;
    uint64_t most_entries;
    int top_k;
    GLOBAL int* chosen;
};

// How many entries the row has to choose from. None, if it can have them all.
DEVICE int candidates(const THREAD Choose& args, const THREAD QueryTile& tile) {
    const int runs = (tile.position + 1) / args.keys.run;
    return tile.rows > 0 && runs > args.top_k ? runs : 0;
}

KERNEL(index_score, Choose, INDEX_THREADS, 1) {
    constexpr int OCTETS = INDEX_ENTRIES / (INDEX_THREADS / WARP) / 8;
    await_previous_kernel();
    const QueryTile tile = args.tiles[args.first_tile + blockIdx.x];
    const int count = candidates(args, tile), first = blockIdx.y * INDEX_ENTRIES + warp() * OCTETS * 8;
    if (first >= count) return;

    // Queries and keys may be in any order so long as it is the same, so a lane reads four elements in a row.
    const auto four = [](const GLOBAL f16* vector, int column) {
        return *reinterpret_cast<const GLOBAL uint2*>(vector + column + fragment_quarter() * 4);
    };
    const GLOBAL f16* keys[OCTETS];
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
        keys[octet] = pooled_entry(args.keys, tile.pooled_pages, min(first + 8 * octet + fragment_row(), count - 1));
    }
    float scores[OCTETS][2] = {};
    for (int band = 0; band < args.queries.heads; band += 16) {
        const GLOBAL f16* queries[2];
        float weights[2], products[OCTETS][4] = {};
        UNROLL for (int i = 0; i < 2; i++) {
            const int head = band + 8 * i + fragment_row();
            queries[i] = args.queries.at(tile.first_row, min(head, args.queries.heads - 1), 0);
            weights[i] = head < args.queries.heads ? args.weights[tile.first_row][head] : 0;
        }
        for (int column = 0; column < args.queries.width; column += 16) {
            Pair query[4], key[2];
            left_of(query, four(queries[0], column), four(queries[1], column));
            UNROLL for (int octet = 0; octet < OCTETS; octet++) {
                right_of(key, four(keys[octet], column));
                mma_f16(products[octet], query, key[0], key[1]);
            }
        }
        UNROLL for (int i = 0; i < 4 * OCTETS; i++) {
            scores[i / 4][i % 2] += weights[i / 2 % 2] * fmaxf(products[i / 4][i % 4], 0);
        }
    }
    UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
        const float score = warp_reduce<Sum, ROW_BITS>(scores[i / 2][i % 2]);
        const int entry = first + i / 2 * 8 + fragment_column() + i % 2;
        if (fragment_row() == 0 && entry < count) args.scores[blockIdx.x * args.most_entries + entry] = score;
    }
}

// Lists the best in order of position. Of those that tie for last place, the oldest are taken.
KERNEL(index_select, Choose, INDEX_THREADS, 1) {
    await_previous_kernel();
    const QueryTile tile = args.tiles[args.first_tile + blockIdx.x];
    const int count = candidates(args, tile);
    if (count == 0) return;
    const GLOBAL float* scores = args.scores + blockIdx.x * args.most_entries;
    const Threshold last = kth_largest(scores, count, args.top_k);
    int taken = 0, ties = 0;
    for (int start = 0; start < count; start += INDEX_THREADS) {
        const int entry = start + threadIdx.x;
        const uint32_t key = entry < count ? sort_key(scores[entry]) : 0;
        const bool is_tie = entry < count && key == last.key;
        const bool is_taken = (block_scan(is_tie, ties) < last.ties && is_tie) || key > last.key;
        const int place = block_scan(is_taken, taken);
        if (is_taken) args.chosen[size_t(tile.first_row) * args.top_k + place] = entry;
    }
}
