import Compute;

#include "Main.inc"
