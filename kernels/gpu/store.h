// Normalizes, turns and rounds a step's heads, and puts them where attention reads them.
#pragma once

#include "rows.h"

// Entries in f16, as `[page][head][place in the page][width]`.
ABI struct Table {
    GLOBAL f16* entries;
    int heads;
    int per_page;
    int width;
    DEVICE GLOBAL f16* at(size_t page, int head, int i) const {
        return entries + ((page * heads + head) * per_page + i) * width;
    }
};

ABI struct Stored {
    View x;
    const GLOBAL int* count;
    int head_size;
    Norm norm;
    // Element `i` turns with element `pairs + i`.
    Rotation rotation;
    Table table;
    // The part of an entry that a head fills, with zeros after it.
    int offset;
    int padded;
    // Each row's `page * per_page + place`. Null if that is the row.
    const GLOBAL int* places;
};

// A warp takes a head. The grid is (rows, groups of heads, parts).
ABI struct Store {
    const GLOBAL Stored* parts;
};

KERNEL(store, Store, ROW_THREADS, 4) {
    // A lane takes several elements at a time, and waits for them together.
    constexpr int BATCH = 4;
    const Stored part = args.parts[blockIdx.z];
    const int row = blockIdx.x, head = blockIdx.y * (ROW_THREADS / WARP) + warp(), pairs = part.rotation.pairs;
    if (row >= *part.count || head >= part.table.heads) return await_previous_kernel();

    // What an element and its partner are multiplied by.
    float own[BATCH], crossed[BATCH];
    const auto partner = [&](int i) { return i < pairs ? i + pairs : i - pairs; };
    const auto look_up = [&](int first) {
        const auto weight = [&](int i) { return part.norm.weight ? part.norm.weight[i] : 1.0f; };
        UNROLL for (int j = 0; j < BATCH; j++) {
            const int i = first + j * WARP, pair = i < pairs ? i : i - pairs;
            own[j] = i < part.head_size ? weight(i) : 0, crossed[j] = 0;
            if (i >= 2 * pairs) continue;
            own[j] *= part.rotation.cos[row][pair];
            crossed[j] = weight(partner(i)) * part.rotation.sin[row][pair] * (i < pairs ? -1 : 1);
        }
    };
    look_up(lane());
    const int place = part.places ? part.places[row] : row;
    GLOBAL f16* entry = part.table.at(place / part.table.per_page, head, place % part.table.per_page) + part.offset;
    await_previous_kernel();

    const GLOBAL float* x = part.x[row] + head * part.head_size;
    const float factor = part.norm.weight ? head_factor(part.norm, x, part.head_size) : 1;
    for (int first = lane(); first < part.padded; first += BATCH * WARP) {
        if (first > lane()) look_up(first);
        float values[BATCH];
        UNROLL for (int j = 0; j < BATCH; j++) {
            const int i = first + j * WARP;
            values[j] = (i < part.head_size ? x[i] : 0) * own[j] + (i < 2 * pairs ? x[partner(i)] : 0) * crossed[j];
        }
        UNROLL for (int j = 0; j < BATCH; j++) {
            if (first + j * WARP < part.padded) entry[first + j * WARP] = to_f16(values[j] * factor);
        }
    }
}
