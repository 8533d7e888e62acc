#include <Mila/Compute/Compute.hpp>

#include "Main.inc"
