// Every kernel, for both kinds of GPU. A file that is included and isn't here is in both `cuda/` and `metal/`.
//
// They are written in what the two languages share: CUDA's names, Metal's C++14 with `if constexpr`, and an address
// space (GLOBAL, SHARED or THREAD) on every pointer and reference. Methods can be called only on a thread's own copy.
//
// The build script reads these files too. It makes a Rust constant of each KERNEL, and a Rust twin of each struct, enum
// and constant that is marked ABI, so that a kernel's arguments are declared once.

#include "attend.h"
#include "biases.h"
#include "embed.h"
#include "experts.h"
#include "index.h"
#include "probe.h"
#include "product.h"
#include "rows.h"
#include "sample.h"
#include "slots.h"
#include "store.h"
#include "warpgroups.h"
