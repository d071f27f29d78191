// Recurrences. The grids are (chains of spans, parts of the state).
//
// Spans that touch the same slot must take effect in order, so they form a chain that one block walks. A thread has the
// same part of the state in each of them, so only it needs to see what it wrote.
#pragma once

#include "collective.h"

ABI struct SlotSpan {
    int first_row;
    int rows;
    int position;
    int slot_before;
    int slot_after;
    // The runs that end in the spans before this one.
    int earlier_runs;
};

ABI struct Chain {
    const GLOBAL SlotSpan* spans;
    int count;
};

ABI struct SlotState {
    const GLOBAL Chain* chains;
    GLOBAL float* slots;
    uint64_t slot_len;
    // Of this block's chain.
    DEVICE int links() const { return chains[blockIdx.x].count; }
    DEVICE SlotSpan span(int link) const { return chains[blockIdx.x].spans[link]; }
    DEVICE const GLOBAL float* before(const THREAD SlotSpan& span) const { return slots + span.slot_before * slot_len; }
    DEVICE GLOBAL float* after(const THREAD SlotSpan& span) const { return slots + span.slot_after * slot_len; }
};

// A lane has a channel, and the warps take rows in turn. Each also keeps one past input, which limits the taps.
ABI CONSTANT int CONVOLVE_THREADS = 256;

ABI struct Convolve {
    SlotState state;
    View x;
    View taps;
    // One less than the taps.
    int kept;
    bool silu;
    View residual;
    Target y;
};

KERNEL(slots_convolve, Convolve, CONVOLVE_THREADS, 1) {
    await_previous_kernel();
    const int channels = args.y.width, channel = blockIdx.y * WARP + lane();
    const bool exists = channel < channels;
    for (int link = 0; link < args.state.links(); link++) {
        const SlotSpan span = args.state.span(link);
        const auto input = [&](int row) {
            if (row >= 0) return args.x[span.first_row + row][channel];
            return span.position == 0 ? 0 : args.state.before(span)[(args.kept + row) * channels + channel];
        };
        for (int row = warp(); exists && row < span.rows; row += CONVOLVE_THREADS / WARP) {
            float sum = 0;
            for (int tap = 0; tap <= args.kept; tap++) sum += args.taps[tap][channel] * input(row - args.kept + tap);
            const float residual = args.residual.data ? args.residual[span.first_row + row][channel] : 0;
            args.y[span.first_row + row][channel] = (args.silu ? silu(sum) : sum) + residual;
        }
        const bool keeps = exists && warp() < args.kept;
        const float kept = keeps ? input(span.rows - args.kept + warp()) : 0;
        __syncthreads();
        if (keeps) args.state.after(span)[warp() * channels + channel] = kept;
        __syncthreads();
    }
}

// A block has some columns of one head's matrix in its registers, with four lanes to a column.
ABI CONSTANT int DELTA_THREADS = 128;
ABI CONSTANT int DELTA_COLUMNS = DELTA_THREADS / 4;
ABI CONSTANT int DELTA_KEY_SIZE = 128;

// The grid's third axis is the value heads.
ABI struct Delta {
    SlotState state;
    View qkv;
    View decays;
    View strengths;
    int key_heads;
    int key_size;
    int value_size;
    const GLOBAL float* decay_rates;
    const GLOBAL float* decay_bias;
    // One, or the size of a key.
    int head_decays;
    bool has_floor;
    float decay_floor;
    float eps;
    Target y;
};

// What a row does to a head, but for its values.
struct alignas(16) DeltaRow {
    float query[DELTA_KEY_SIZE], key[DELTA_KEY_SIZE], decay[DELTA_KEY_SIZE], value[DELTA_COLUMNS], strength;
};

// A block has this many in shared memory.
ABI CONSTANT int DELTA_ROWS = 16;
ABI CONSTANT int DELTA_ROW_BYTES = 1680;
static_assert(sizeof(DeltaRow) == DELTA_ROW_BYTES, "launches make room for this much");

// By one warp.
DEVICE void prepare_delta_row(const THREAD Delta& args, int row, SHARED DeltaRow* to) {
    const int head = blockIdx.z, size = args.key_size, key_width = args.key_heads * size;
    const GLOBAL float* query = args.qkv[row] + head / (gridDim.z / args.key_heads) * size;
    const GLOBAL float* key = query + key_width;
    float query_squares = 0, key_squares = 0;
    for (int i = lane(); i < size; i += WARP) query_squares += query[i] * query[i], key_squares += key[i] * key[i];
    const float query_factor = rsqrtf((warp_reduce<Sum>(query_squares) + args.eps) * size);
    const float key_factor = rsqrtf(warp_reduce<Sum>(key_squares) + args.eps);
    for (int i = lane(); i < DELTA_KEY_SIZE; i += WARP) {
        const int at = head * args.head_decays + i % args.head_decays;
        const float logit = args.decays[row][at] + args.decay_bias[at], rate = args.decay_rates[head];
        to->decay[i] = expf(args.has_floor ? args.decay_floor * sigmoid(rate * logit) : -rate * softplus(logit));
        to->query[i] = i < size ? query[i] * query_factor : 0;
        to->key[i] = i < size ? key[i] * key_factor : 0;
    }
    const int column = blockIdx.y * DELTA_COLUMNS + lane();
    to->value[lane()] = column < args.value_size ? args.qkv[row][2 * key_width + head * args.value_size + column] : 0;
    if (lane() == 0) to->strength = sigmoid(args.strengths[row][head]);
}

KERNEL(slots_delta_rule, Delta, DELTA_THREADS, 3) {
    constexpr int OWNED = DELTA_KEY_SIZE / 4;
    SHARED DeltaRow* prepared = own_shared<DeltaRow>();
    await_previous_kernel();
    const int head = blockIdx.z, in_block = threadIdx.x / 4, column = blockIdx.y * DELTA_COLUMNS + in_block;
    const auto element = [](int owned) { return owned / 4 * 16 + lane() % 4 * 4 + owned % 4; };
    // Each block's part of a slot is in one piece.
    const int corner = (head * gridDim.y + blockIdx.y) * args.key_size * DELTA_COLUMNS + in_block;

    for (int link = 0; link < args.state.links(); link++) {
        const SlotSpan span = args.state.span(link);
        float state[OWNED];
        UNROLL for (int i = 0; i < OWNED; i++) {
            const bool is_stored = span.position > 0 && element(i) < args.key_size;
            state[i] = is_stored ? args.state.before(span)[corner + element(i) * DELTA_COLUMNS] : 0;
        }
        for (int first = span.first_row; first < span.first_row + span.rows; first += DELTA_ROWS) {
            const int rows = min(DELTA_ROWS, span.first_row + span.rows - first);
            for (int row = warp(); row < rows; row += DELTA_THREADS / WARP) {
                prepare_delta_row(args, first + row, prepared + row);
            }
            __syncthreads();
            for (int row = 0; row < rows; row++) {
                const SHARED DeltaRow* step = prepared + row;
                float recalled = 0, result = 0;
                UNROLL for (int i = 0; i < OWNED; i++) {
                    state[i] *= step->decay[element(i)];
                    recalled += state[i] * step->key[element(i)];
                }
                const float change = step->strength * (step->value[in_block] - warp_reduce<Sum, 0b11>(recalled));
                UNROLL for (int i = 0; i < OWNED; i++) {
                    state[i] += step->key[element(i)] * change;
                    result += state[i] * step->query[element(i)];
                }
                result = warp_reduce<Sum, 0b11>(result);
                if (lane() % 4 == 0 && column < args.value_size) {
                    args.y[first + row][head * args.value_size + column] = result;
                }
            }
            __syncthreads();
        }
        UNROLL for (int i = 0; i < OWNED; i++) {
            if (element(i) < args.key_size) args.state.after(span)[corner + element(i) * DELTA_COLUMNS] = state[i];
        }
    }
}

// A thread has a channel.
ABI struct Pool {
    SlotState state;
    View values;
    View scores;
    View bias;
    int run;
    bool overlap;
    Target y;
};

struct RunningMean {
    float peak = -1e30f, total = 0, sum = 0;

    DEVICE void absorb(float value, float score) {
        const float highest = fmaxf(peak, score), fading = expf(peak - highest), weight = expf(score - highest);
        peak = highest, total = total * fading + weight, sum = sum * fading + weight * value;
    }
};

KERNEL(slots_pool, Pool, WARP, 1) {
    await_previous_kernel();
    const int width = args.y.width, channel = blockIdx.y * WARP + lane();
    if (channel >= width) return;
    for (int link = 0; link < args.state.links(); link++) {
        const SlotSpan span = args.state.span(link);
        // For this run's entry, and with overlap for the next run's.
        RunningMean own, next;
        if (span.position > 0) {
            const auto before = reinterpret_cast<const GLOBAL RunningMean*>(args.state.before(span));
            own = before[channel];
            if (args.overlap) next = before[width + channel];
        }
        int entry = span.earlier_runs;
        for (int i = 0; i < span.rows; i++) {
            const int row = span.first_row + i, in_run = (span.position + i) % args.run;
            const auto absorb = [&](THREAD RunningMean& mean, int column) {
                mean.absorb(args.values[row][column], args.scores[row][column] + args.bias[in_run][column]);
            };
            if (args.overlap) absorb(next, channel);
            absorb(own, args.overlap ? width + channel : channel);
            if (in_run == args.run - 1) {
                args.y[entry++][channel] = own.sum / own.total;
                own = next, next = RunningMean();
            }
        }
        const auto after = reinterpret_cast<GLOBAL RunningMean*>(args.state.after(span));
        after[channel] = own;
        if (args.overlap) after[width + channel] = next;
    }
}
