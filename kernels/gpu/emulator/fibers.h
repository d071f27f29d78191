// Runs a grid on the calling thread: block after block, with a fiber for each of a block's threads.
//
// A fiber runs until it meets a barrier or a warp-wide instruction, and a warp until all of its fibers are at a
// barrier. That is as far from lockstep as a GPU may go, so a missing barrier shows in one order of threads or in the
// other.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#ifndef __x86_64__
#error "the emulator switches stacks with x86-64 instructions"
#endif

struct uint3 {
    unsigned x, y, z;
};

inline thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;

// Saves the registers that a call must keep, leaves the stack pointer in `from`, and goes on from `to`.
extern "C" void tallow_switch_stacks(void** from, void* to);
asm(R"(
    .pushsection .text
    .weak tallow_switch_stacks
tallow_switch_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
    .popsection
)");

namespace emulator {

constexpr int LANES = 32;
// What memory holds before it is written: NaN in every float format, and -1 as an index.
constexpr int POISON = 0xff;

struct Fiber;
// Carries out an instruction for the 32 fibers of a warp.
using WarpInstruction = void (*)(Fiber* lanes);

struct Copy {
    void* to;
    const void* from;
    int group;
};

struct StartedProduct {
    void (*finish)(const StartedProduct&);
    float (*c)[4];
    const uint32_t* a;
    uint64_t b;
    int group;
};

struct Fiber {
    enum { Ready, AtWarpInstruction, AtBarrier, Done } state;
    void* stack_pointer;
    WarpInstruction instruction;
    void* operands;
    std::vector<Copy> copies;
    std::vector<StartedProduct> products;
    int committed_groups, committed_products;
    bool has_awaited_previous_kernel;
};

class Block {
    // Not a multiple of the cache's size, or the tops of all stacks would fall in one of its sets.
    static constexpr size_t STACK_BYTES = (32 << 10) + 192;
    static constexpr int MOST_THREADS = 1024, SAVED_REGISTERS = 6;

    std::unique_ptr<char[]> stacks{new char[MOST_THREADS * STACK_BYTES]};
    std::vector<Fiber> fibers;
    void* scheduler;
    void (*kernel)(const void*);
    const void* args;
    bool backwards;
    const char* fault;

    static void start();

    int in_order(int index, int count) const { return backwards ? count - 1 - index : index; }

    void run_warp(Fiber* lanes) {
        while (!fault) {
            int waiting = 0;
            for (int i = 0; i < LANES && !fault; i++) {
                current = lanes + in_order(i, LANES);
                threadIdx = {unsigned(current - fibers.data()), 0, 0};
                if (current->state == Fiber::Ready) tallow_switch_stacks(&scheduler, current->stack_pointer);
                waiting += current->state == Fiber::AtWarpInstruction &&
                           current->instruction == lanes[in_order(0, LANES)].instruction;
            }
            if (waiting < LANES) break;
            lanes->instruction(lanes);
            for (int i = 0; i < LANES; i++) lanes[i].state = Fiber::Ready;
        }
    }

public:
    Fiber* current;
    std::vector<uint8_t> shared;

    void pause(decltype(Fiber::state) state) {
        current->state = state;
        tallow_switch_stacks(&current->stack_pointer, scheduler);
    }

    // Ends the block. Only for a fiber to call.
    void fail(const char* problem) {
        fault = problem;
        pause(Fiber::Done);
    }

    // Returns what went wrong, or null.
    const char* run(void (*entry)(const void*), const void* arguments, size_t shared_bytes, bool reversed) {
        kernel = entry, args = arguments, backwards = reversed, fault = nullptr;
        // The second half is there to catch writes past the first.
        shared.assign(2 * shared_bytes, POISON);
        fibers.assign(blockDim.x, Fiber{});
        for (size_t i = 0; i < fibers.size(); i++) {
            void** return_address = reinterpret_cast<void**>(&stacks[(i + 1) * STACK_BYTES]) - 2;
            *return_address = reinterpret_cast<void*>(start);
            fibers[i].stack_pointer = return_address - SAVED_REGISTERS;
        }
        const int warps = fibers.size() / LANES;
        for (bool is_live = true; is_live && !fault;) {
            for (int i = 0; i < warps; i++) run_warp(&fibers[in_order(i, warps) * LANES]);
            is_live = false;
            for (Fiber& fiber : fibers) {
                if (fiber.state == Fiber::AtWarpInstruction && !fault) {
                    fault = "a warp diverged at an instruction for all its lanes";
                }
                if (fiber.state == Fiber::AtBarrier) fiber.state = Fiber::Ready, is_live = true;
            }
        }
        for (size_t i = shared_bytes; i < shared.size(); i++) {
            if (shared[i] != POISON) return "a write past the end of shared memory";
        }
        return fault;
    }
};

inline thread_local Block block;

inline void Block::start() {
    block.kernel(block.args);
    block.pause(Fiber::Done);
}

// Parks this lane's operands until every lane has come, when `EXECUTE` is called once with all of them.
template <auto EXECUTE, class Operands>
void with_whole_warp(Operands& operands) {
    block.current->operands = &operands;
    block.current->instruction = [](Fiber* lanes) {
        Operands* all[LANES];
        for (int i = 0; i < LANES; i++) all[i] = static_cast<Operands*>(lanes[i].operands);
        EXECUTE(all);
    };
    block.pause(Fiber::AtWarpInstruction);
}

}  // namespace emulator
