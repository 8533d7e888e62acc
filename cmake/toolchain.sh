# Puts a toolchain under .toolchain, and on PATH. ./dev sources this.
# shellcheck shell=bash disable=SC2034,SC2154
flavour=cuda13
user_path=$PATH
toolchains=${MILA_TOOLCHAINS:-$root/.toolchain}

# Runs a command that installs something. Two runs of ./dev take turns at that.
alone() {
    mkdir -p "$toolchains"
    flock "$toolchains" "$@"
}

# usage: make_environment CONDA LIST FOLDER
make_environment() (
    mkdir -p "$toolchains"
    exec {lock}>"$3.lock"
    flock "$lock"
    if ! cmp -s "$2" "$3/made-from.yml"; then
        rm -rf "$3" "$root/build/$flavour"
        alone "$1" env create --yes --quiet --prefix "$3" --file "$2"
        cp "$2" "$3/made-from.yml"
    fi
)

apt_install() {
    local sudo=sudo
    ((EUID != 0)) || sudo=
    alone $sudo apt-get update -qq
    alone $sudo apt-get install -qq --no-install-recommends "$@"
}

# usage: for_other_platform CONDA WHEEL_PLATFORM TRIPLE
for_other_platform() {
    make_environment "$1" "$root/cmake/environment-$flavour.yml" "$prefix"
    [[ -d /usr/src/googletest ]] || apt_install googletest
    PATH=$prefix/bin:$PATH install_wheels "$root/cmake/cuda-wheels.txt" "$prefix/wheels" --platform "$2"
    export CXX=$prefix/bin/$3-g++ CC=$prefix/bin/$3-gcc CMAKE_PREFIX_PATH=$prefix CUDAToolkit_ROOT=$prefix/wheels/nvidia/cu13
    echo "CUDA Version 13.0.0" >"$CUDAToolkit_ROOT/version.txt" # A toolkit has one, and CMake looks for it.
    options+=("-DCMAKE_CROSSCOMPILING_EMULATOR=$root/cmake/emulate-$flavour" "-DCUDAToolkit_ROOT=$CUDAToolkit_ROOT"
        -DFETCHCONTENT_SOURCE_DIR_GTEST=/usr/src/googletest -Wno-deprecated -DCMAKE_BUILD_TYPE=None "-DCMAKE_CXX_FLAGS=-O1 ${CXXFLAGS:-}")
}

for_aarch64() {
    for_other_platform "$1" manylinux2014_aarch64 aarch64-conda-linux-gnu
    export QEMU_LD_PREFIX=$prefix/aarch64-conda-linux-gnu/sysroot
    ln -sf libcudart.so.13 "$CUDAToolkit_ROOT/lib/libcudart.so"
    options+=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
        "-DCMAKE_BUILD_RPATH=$(dirname "$(realpath "$($CXX -print-file-name=libstdc++.so)")")")
}

for_windows() {
    for_other_platform "$1" win_amd64 x86_64-w64-mingw32
    # Without the preloader, Linux now and then puts a new process's heap at an address that Wine needs.
    [[ -x /usr/lib/wine/wine64-preloader ]] || apt_install wine wine64 wine64-preloader
    export WINEPREFIX=$prefix/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml=' LC_ALL=C.UTF-8
    export WINEPATH=$CUDAToolkit_ROOT/bin/x86_64 LDFLAGS=-static
    # Two programs that both find this folder missing can fail, so one makes it first.
    [[ -d $WINEPREFIX ]] || "$root/cmake/emulate-windows" cmd /c exit
    options+=(-DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64
        "-DCUDA_CUDART=$WINEPATH/cudart64_13.dll" "-DCUDA_cudart_LIBRARY=$WINEPATH/cudart64_13.dll")
}

from_conda() {
    local cuda=$prefix
    if [[ $flavour == aarch64 || $flavour == windows ]]; then
        "for_$flavour" "$1"
        return
    fi
    if [[ $flavour == cuda13 ]]; then
        cuda=$toolchains/nvcc
        make_environment "$1" "$root/environment.yml" "$prefix"
        make_environment "$1" "$root/cmake/environment-nvcc.yml" "$cuda"
        export CXX=$prefix/bin/x86_64-conda-linux-gnu-g++
    else
        make_environment "$1" "$root/cmake/environment-$flavour.yml" "$prefix"
        export CXX=$prefix/bin/clang++
    fi
    export CMAKE_PREFIX_PATH=$prefix CUDAToolkit_ROOT=$cuda/targets/x86_64-linux
    export CUDACXX=$cuda/bin/nvcc CUDAHOSTCXX=$cuda/bin/x86_64-conda-linux-gnu-g++
}

# Debian and Ubuntu. The CUDA toolkit is the machine's own, if it has one.
from_distribution() {
    if [[ ! -f $prefix/ready ]]; then
        if ! command -v apt-get >/dev/null; then
            echo "dev: install micromamba, mamba or conda; without one, only apt is supported" && exit 2
        fi
        apt_install g++ clang-19 clang-tools-19 python3-venv \
            libfmt-dev nlohmann-json3-dev libcli11-dev libgtest-dev libgmock-dev
        /usr/bin/python3 -m venv "$prefix"
        "$prefix/bin/pip" install --quiet 'cmake>=4.4' ninja pytest
        touch "$prefix/ready"
    fi
    export CXX=clang++-19 CUDAHOSTCXX=g++
}

use_toolchain() {
    local conda
    conda=$(command -v micromamba || command -v mamba || command -v conda || true)
    if [[ -z $conda && $flavour != cuda13 ]]; then
        echo "dev: $flavour needs micromamba, mamba or conda" && exit 2
    fi
    [[ $conda ]] || flavour=system
    prefix=$toolchains/$flavour
    if [[ $conda ]]; then from_conda "$conda"; else from_distribution; fi
    export PATH=$prefix/bin:$PATH
}

# usage: install_wheels LIST FOLDER [PIP'S OPTIONS]
install_wheels() (
    mkdir -p "$2"
    exec {lock}>"$2.lock"
    flock "$lock"
    if ! cmp -s "$1" "$2/made-from.txt"; then
        rm -rf "$2"
        python -m pip install --quiet --no-deps --no-compile --target "$2" --requirement "$1" "${@:3}" >&2
        cp "$1" "$2/made-from.txt"
    fi
)

# The peers' headers and libraries, for the benchmarks and the PyTorch plug-in alone. Their PyTorch is the oldest that
# the plug-in is for, and the newest lies beside it.
use_peers() {
    peers=$toolchains/peers
    install_wheels "$root/Tests/Benchmarks/peers.txt" "$peers"
    install_wheels "$root/Tests/Torch/newest.txt" "$peers/newest"
}
