#!/bin/sh
# Builds a wheel for any Linux with glibc 2.17 or later, in target/wheels. Its binary is static, so the builder's glibc does
# not matter. It needs maturin, and glibc's static libraries. Arguments go to maturin, in place of --release.

cd "$(dirname "$0")/.." || exit
[ $# -gt 0 ] || set -- --release
exec maturin build --compatibility manylinux2014 "$@" -- -C target-feature=+crt-static -C relocation-model=static
