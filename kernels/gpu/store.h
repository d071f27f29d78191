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

KERNEL(store, Store, ROW_THREADS, 1) {
    await_previous_kernel();
    const Stored part = args.parts[blockIdx.z];
    const int row = blockIdx.x, head = blockIdx.y * (ROW_THREADS / WARP) + warp(), pairs = part.rotation.pairs;
    if (row >= *part.count || head >= part.table.heads) return;

    const GLOBAL float* x = part.x[row] + head * part.head_size;
    const float factor = part.norm.weight ? head_factor(part.norm, x, part.head_size) : 1;
    const auto normalized = [&](int i) { return part.norm.weight ? x[i] * factor * part.norm.weight[i] : x[i]; };
    const int place = part.places ? part.places[row] : row;
    GLOBAL f16* entry = part.table.at(place / part.table.per_page, head, place % part.table.per_page) + part.offset;
    for (int i = lane(); i < part.padded; i += WARP) {
        float value = i < part.head_size ? normalized(i) : 0;
        if (i < 2 * pairs) {
            const float partner = i < pairs ? -normalized(i + pairs) : normalized(i - pairs);
            value = value * part.rotation.cos[row][i % pairs] + partner * part.rotation.sin[row][i % pairs];
        }
        entry[i] = to_f16(value);
    }
}
