# shellcheck shell=bash
# Sourced after environment.sh. What a release needs beyond PyPI comes from conda-forge.
# Each version is exact, so that a later build of a commit gives the same bytes.

cuda_versions=(12 13)
python_versions=(3.10 3.11 3.12 3.13 3.14)
host=$(uname -m)
declare -A conda_platforms=([x86_64]=linux-64 [aarch64]=linux-aarch64)
declare -A python_releases=(
    [x86_64]="3.10.22 3.11.17 3.12.15 3.13.16 3.14.8"
    [aarch64]="3.10.20 3.11.15 3.12.13 3.13.15 3.14.4"
)
declare -A gxx_releases=([x86_64]=13.4.0 [aarch64]=15.2.0)
declare -A binutils_releases=([x86_64]=2.46.1 [aarch64]=2.45.1)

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

# Sets `prefix` to an environment with CPython $1 for the platform $2.
use_python() {
    local release
    for release in ${python_releases[$2]}; do [ "${release%.*}" != "$1" ] || break; done
    if [ "$2" = "$host" ]; then
        use_conda "python$1" "python=$release" pip
    else # NumPy's wheels expect the system to have libstdc++.
        use_conda "python$1-$2" --platform "${conda_platforms[$2]}" --no-pyc "python=$release" libstdcxx
    fi
}

# Makes the generator compile with CUDA $1. PyPI has an nvcc only from 13.
use_cuda() {
    unset PRECAST_NVCC
    if [ "$1" = 12 ]; then
        use_conda cuda12 cuda-nvcc-impl=12.9.86 cuda-cudart-dev=12.9.79 \
            "cuda-cccl_${conda_platforms[$host]}=12.9.27"
        export PRECAST_NVCC=$prefix/bin/nvcc
    fi
}

# Makes C++ code for the platform $1 need no more than glibc 2.28, and hold no path of this machine.
# It sets `sysroot` to the folder of that glibc.
use_manylinux_compiler() {
    local suffix=${conda_platforms[$1]} triple=$1-conda-linux-gnu
    use_conda "cxx-$1" "gxx_impl_$suffix=${gxx_releases[$1]}" "sysroot_$suffix=2.28" \
        "binutils_impl_$suffix=${binutils_releases[$1]}" patchelf=0.19.2
    PATH=$prefix/bin:$PATH
    sysroot=$prefix/$triple/sysroot
    export CC=$prefix/bin/$triple-gcc CXX=$prefix/bin/$triple-g++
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
