# A user's project without CMake. PKG_CONFIG_PATH must lead to the installed package.
mila := $(shell pkg-config --cflags --libs mila-compute)
strict := -Wall -Wextra -pedantic -Werror

all: from-c from-cpp17 from-cpp20

from-c: Caller.c
	$(CC) -std=c99 $(strict) $< $(mila) -o $@

from-cpp17: Caller.c
	$(CXX) -x c++ -std=c++17 $(strict) $< -x none $(mila) -o $@

from-cpp20: WithoutRtti.cpp
	$(CXX) -std=c++20 -fno-rtti $(strict) $< $(mila) -o $@
