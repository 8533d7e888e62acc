channels: [conda-forge, nodefaults]
dependencies:
  - cmake=4.4
  - ninja
  - make
  - meson
  - pkg-config
  - gxx_linux-64=16
  - fmt=12.2
  - nlohmann_json=3
  - cli11=2
  - gtest=1.18
  - dlpack=1
  - mimalloc=3
  - python=3.12
  - pip
  - pytest
