// The queries of one block of attention: which entries they see, their running softmax, and their results.
#pragma once

#include "attend_plan.h"
#include "operands.h"

// A lane has two queries of each of `BANDS` times 16, and four columns of each of `CHUNKS` times 16. The block's warps
// have different queries, or else different columns.
template <int BANDS, int CHUNKS, bool DIVIDES_QUERIES>
struct QueryBlock {
    static CONSTANT int OWNED = 2 * BANDS;
    // Finite, so that a query which has seen nothing yet gives weights of zero and not NaN.
    static CONSTANT float NO_PEAK = -1e30f;

    const THREAD Attend& args;
    const QueryTile tile;
    int group, cache_head, first_in_group;
    // The list of entries is `own_count` positions from `oldest` on, and then the pooled ones.
    int oldest, own_count, count;
    // Each split takes `share` of that list, and this one those from `first` to `end`.
    int share, first, end;
    const GLOBAL int* chosen = nullptr;

    // Scores are in powers of two. Until the end, each lane's totals cover only its own entries.
    float peaks[OWNED], totals[OWNED] = {};
    float sums[BANDS][2 * CHUNKS][4] = {};

    struct Query {
        int row, head;
        bool exists;
    };

    DEVICE Query query(int index) const {
        const int row = index / args.tile_heads, in_group = first_in_group + index % args.tile_heads;
        return {row, cache_head * group + in_group, row < tile.rows && in_group < group};
    }

    DEVICE explicit QueryBlock(const THREAD Attend& args) : args(args), tile(args.tiles[blockIdx.x]) {
        group = args.queries.heads / args.own.heads;
        const int parts = ceil_div(group, args.tile_heads);
        cache_head = blockIdx.y / parts, first_in_group = blockIdx.y % parts * args.tile_heads;

        oldest = max(tile.position + 1 - args.window, 0), own_count = tile.position + tile.rows - oldest;
        const int runs = args.pooled.run ? (tile.position + 1) / args.pooled.run : 0;
        if (args.chosen && runs > args.top_k) chosen = args.chosen + size_t(tile.first_row) * args.top_k;
        count = own_count + (chosen ? args.top_k : runs);
        share = ceil_div(max(ceil_div(count, gridDim.z), args.least_entries), ATTEND_ENTRIES) * ATTEND_ENTRIES;
        first = blockIdx.z * share, end = min(first + share, count);

        UNROLL for (int owned = 0; owned < OWNED; owned++) peaks[owned] = NO_PEAK;
    }

    DEVICE bool is_idle() const { return tile.rows == 0 || first >= end; }

    static DEVICE int owned_query(int owned) {
        return (DIVIDES_QUERIES ? 16 * BANDS * warp() : 0) + 8 * owned + fragment_row();
    }

    static DEVICE int first_column(int chunk) { return (DIVIDES_QUERIES ? chunk : chunk * ATTEND_WARPS + warp()) * 16; }

    // Null if it doesn't exist.
    DEVICE const GLOBAL f16* query_values(int index) const {
        const Query own = query(index);
        return own.exists ? args.queries.at(tile.first_row + own.row, own.head, 0) : nullptr;
    }

    DEVICE const GLOBAL f16* own_entry(int index) const {
        const uint32_t position = oldest + index;
        return args.own.at(tile.own_pages[position / PAGE_TOKENS - tile.skipped], cache_head, position % PAGE_TOKENS);
    }

    DEVICE const GLOBAL f16* entry(int index) const {
        if (index < own_count) return own_entry(index);
        return pooled_entry(args.pooled, tile.pooled_pages, chosen ? chosen[index - own_count] : index - own_count);
    }

    // Turns a warp's products with the entries from `start` on into scores, in place.
    template <int OCTETS>
    DEVICE void score(THREAD float (&products)[BANDS][OCTETS][4], int start) const {
        const auto each = [&](auto score_of) {
            UNROLL for (int owned = 0; owned < OWNED; owned++) {
                UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
                    THREAD float& product = products[owned / 2][i / 2][owned % 2 * 2 + i % 2];
                    product = score_of(product, owned, start + i / 2 * 8 + fragment_column() + i % 2);
                }
            }
        };
        // Most entries are seen by all queries. Those that don't exist are zeros, and harmless.
        const int behind = tile.position - (oldest + start);
        if (!args.biases && behind >= 8 * OCTETS - 1 && behind + tile.rows <= args.window) {
            return each([&](float product, int, int) { return product * (args.scale * LOG2_E); });
        }
        each([&](float product, int owned, int index) {
            const Query own = query(owned_query(owned));
            const int distance = tile.position + own.row - (oldest + index);
            const bool is_seen =
                own.exists && (index < own_count ? distance >= 0 && distance < args.window : index < count);
            float score = product * args.scale;
            if (args.biases && is_seen && distance < args.distances) {
                const size_t head = size_t(tile.first_row + own.row) * args.queries.heads + own.head;
                score += args.biases[head * args.distances + distance];
            }
            return is_seen ? score * LOG2_E : -INFINITY;
        });
    }

    // Moves a query's running softmax to a peak that may be higher.
    DEVICE void raise_peak(int owned, float peak) THREAD {
        peak = fmaxf(peak, peaks[owned]);
        const float fading = exp2f(peaks[owned] - peak);
        peaks[owned] = peak;
        totals[owned] *= fading;
        UNROLL for (int i = 0; i < 4 * CHUNKS; i++) sum(owned, i) *= fading;
    }

    // Two scores' weights, which are added to the query's total.
    DEVICE uint32_t weigh(int owned, float low, float high) THREAD {
        low = quick_exp2(low - peaks[owned]), high = quick_exp2(high - peaks[owned]);
        totals[owned] += low + high;
        return pack_f16(low, high);
    }

    DEVICE THREAD float& sum(int owned, int i) THREAD { return sums[owned / 2][i / 2][owned % 2 * 2 + i % 2]; }

    // Joins the running softmaxes of all splits, in a fixed order. True in the one block that then has the whole.
    DEVICE bool gather_splits(int splits) THREAD {
        constexpr int FIELDS = 2 + 4 * CHUNKS;
        const size_t task = blockIdx.y * gridDim.x + blockIdx.x;
        const auto partial = [&](int split, int owned) {
            return args.partials + ((task * gridDim.z + split) * OWNED + owned) * FIELDS * ATTEND_THREADS + threadIdx.x;
        };
        UNROLL for (int owned = 0; owned < OWNED; owned++) {
            if (!query(owned_query(owned)).exists) continue;
            GLOBAL float* fields = partial(blockIdx.z, owned);
            publish(fields, peaks[owned]), publish(fields + ATTEND_THREADS, totals[owned]);
            peaks[owned] = NO_PEAK, totals[owned] = 0;
            UNROLL for (int i = 0; i < 4 * CHUNKS; i++) {
                publish(fields + (2 + i) * ATTEND_THREADS, sum(owned, i));
                sum(owned, i) = 0;
            }
        }
        if (!is_last_to_arrive(args.arrivals + task, splits)) return false;
        // Several splits are read at a time, so as to wait for them together.
        constexpr int BATCH = BANDS > 1 || DIVIDES_QUERIES || !HAS_MANY_REGISTERS ? 1 : 16 / CHUNKS;
        UNROLL for (int owned = 0; owned < OWNED; owned++) {
            if (!query(owned_query(owned)).exists) continue;
            for (int taken = 0; taken < splits; taken += BATCH) {
                float fields[BATCH][FIELDS];
                UNROLL for (int i = 0; i < BATCH * FIELDS; i++) {
                    const GLOBAL float* from = partial(min(taken + i / FIELDS, splits - 1), owned);
                    fields[i / FIELDS][i % FIELDS] = read_published(from + i % FIELDS * ATTEND_THREADS);
                }
                UNROLL for (int split = 0; split < BATCH; split++) {
                    if (taken + split >= splits) break;
                    raise_peak(owned, fields[split][0]);
                    const float weight = exp2f(fields[split][0] - peaks[owned]);
                    totals[owned] += weight * fields[split][1];
                    UNROLL for (int i = 0; i < 4 * CHUNKS; i++) sum(owned, i) += weight * fields[split][2 + i];
                }
            }
        }
        return true;
    }

    DEVICE void write() THREAD {
        UNROLL for (int owned = 0; owned < OWNED; owned++) {
            const Query own = query(owned_query(owned));
            if (!own.exists) continue;
            const float factor =
                1 / (totals[owned] + (args.sinks ? exp2f(args.sinks[own.head] * LOG2_E - peaks[owned]) : 0));
            const size_t start = size_t(tile.first_row + own.row) * args.y.width + own.head * args.value_width;
            UNROLL for (int i = 0; i < 4 * CHUNKS; i++) {
                const int column = first_column(i / 4) + i / 2 % 2 * 8 + fragment_column() + i % 2;
                if (column >= args.value_width) continue;
                args.y.data[start + column] = sum(owned, i) * factor;
                if (args.next_x.data) args.next_x.set(start + column, sum(owned, i) * factor);
            }
        }
    }

    // Once `totals` cover all of the block's entries.
    DEVICE void finish() THREAD {
        if (count <= share || gather_splits(ceil_div(count, share))) write();
    }
};
