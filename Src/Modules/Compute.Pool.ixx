module;
#define MILA_COMPUTE_IN_MODULE
#include <Mila/Compute/Pool/Recording.hpp>
#include <Mila/Compute/Resources/Region.hpp>

export module Compute.Pool;

export import Compute.MemoryResourceTraits;
export import Compute.StandardOperators;

#include "PoolNames.inc"
