project('consumer', 'c', 'cpp', default_options: ['c_std=c99', 'cpp_std=c++20', 'cpp_rtti=false'])
mila = dependency('mila-compute')
executable('from-c', 'Caller.c', dependencies: mila)
executable('from-cpp20', 'WithoutRtti.cpp', dependencies: mila)
