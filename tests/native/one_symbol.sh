#!/bin/sh
# usage: one_symbol.sh NM OBJECT TABLE
# An instruction set's object offers the linker its table and no code (see plugins/cpu/kernels.h),
# and runs nothing when it is loaded.
set -eu
offered=$("$1" --demangle --defined-only --extern-only "$2" | cut -d' ' -f3-)
echo "$offered"
test "$offered" = "arctune::cpu::$3"
! "$1" "$2" | grep _GLOBAL__sub_I
