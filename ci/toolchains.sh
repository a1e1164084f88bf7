# shellcheck shell=bash
# Sourced after environment.sh. What a release needs beyond PyPI comes from conda-forge.
# Each version is exact, so that a later build of a commit gives the same bytes.

cuda_versions=(12 13)
python_releases=(3.10.22 3.11.17 3.12.15 3.13.16)

# Sets `prefix` to a conda environment, named $1, that holds the other arguments.
use_conda() {
    prefix=$root/.venvs/conda-$1
    shift
    [ "$(cat "$prefix/installed-from.txt" 2>/dev/null)" != "$*" ] || return 0
    if ! command -v micromamba >/dev/null; then
        echo "micromamba is missing, and $1 comes from conda-forge: install it on PATH" >&2
        exit 1
    fi
    echo "Installing $* into $prefix"
    rm -rf "$prefix"
    micromamba create --quiet --yes --prefix "$prefix" --override-channels -c conda-forge "$@"
    echo "$*" >"$prefix/installed-from.txt"
}

# Makes the generator compile with CUDA $1. PyPI has an nvcc only from 13.
use_cuda() {
    unset PRECAST_NVCC
    if [ "$1" = 12 ]; then
        use_conda cuda12 cuda-nvcc-impl=12.9.86 cuda-cudart-dev=12.9.79 cuda-cccl_linux-64=12.9.27
        export PRECAST_NVCC=$prefix/bin/nvcc
    fi
}

# Makes C++ code need no more than glibc 2.28, and hold no path of this machine.
use_manylinux_compiler() {
    use_conda cxx gxx_impl_linux-64=13.4.0 binutils_impl_linux-64=2.46.1 sysroot_linux-64=2.28 \
        patchelf=0.19.2
    PATH=$prefix/bin:$PATH
    export CC=$prefix/bin/x86_64-conda-linux-gnu-gcc CXX=$prefix/bin/x86_64-conda-linux-gnu-g++
    # With a libstdc++ of its own, the binding must not share pybind11's state with torch's.
    export CXXFLAGS="-ffile-prefix-map=\"$root\"=. -DPYBIND11_COMPILER_TYPE=\\\"precast\\\""
    # conda's own specs add its prefix to the RPATH. libgcc stays shared: a process needs one unwinder.
    export LDFLAGS="-specs=builtin.specs -static-libstdc++ -Wl,--exclude-libs,ALL"
    unset CFLAGS CPPFLAGS ASMFLAGS CMAKE_ARGS
}

# Fails unless the value $2 of the option $1 is among the other arguments.
require_choice() {
    local option=$1 value=$2 choice
    shift 2
    for choice; do [ "$value" != "$choice" ] || return 0; done
    echo "$option: '$value' is not supported: choose from $*" >&2
    exit 2
}
