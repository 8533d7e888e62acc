// Under the simulation, it stands for a driver that other code has loaded and started.
extern "C" int cuCtxGetCurrent(void** /*context*/) { return 0; }
