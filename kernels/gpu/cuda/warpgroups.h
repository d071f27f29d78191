// The kernels that only Hopper runs.
#pragma once

#include "grouped_attend.h"
#include "grouped_product.h"
