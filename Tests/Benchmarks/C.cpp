// The device pool, through the C interface.
#include <Benchmarks/FromC.hpp>
#include <Benchmarks/Workloads.hpp>

int main(int argc, char** argv) { bench<FromC<MILA_MEMORY_DEVICE>>("Mila C", readTraces(argc, argv), manyAllocations); }
