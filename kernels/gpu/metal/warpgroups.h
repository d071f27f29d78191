// Only NVIDIA's Hopper has warpgroups, so there are no such kernels here.
#pragma once
