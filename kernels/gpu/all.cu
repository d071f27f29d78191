// Every kernel, as one module for nvcc and one object for the emulator.
//
// The build script reads these files too. It makes a Rust constant of each KERNEL, and a Rust twin of each struct, enum
// and constant that is marked ABI, so that a kernel's arguments are declared once.

#include "attend.cuh"
#include "embed.cuh"
#include "experts.cuh"
#include "index.cuh"
#include "probe.cuh"
#include "product.cuh"
#include "rows.cuh"
#include "sample.cuh"
#include "slots.cuh"
#include "store.cuh"
