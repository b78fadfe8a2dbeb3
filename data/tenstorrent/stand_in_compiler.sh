#!/bin/sh
# Stands in for the SFPI compiler on ttnn's mock device, which builds kernels but never runs them.
# Whatever it is asked for, it writes a RISC-V ELF file with 16 bytes of zeros for code.
[ "$1" = --version ] && echo stand-in
while [ $# -gt 1 ]; do case $1 in -o) made=$2 ;; -MF) needs=$2 ;; esac; shift; done

words() { # each number as 32 bits, the low byte first
    for n; do for by in 0 8 16 24; do
        byte=$((n >> by & 255))
        printf "\\$((byte / 64))$((byte / 8 % 8))$((byte % 8))"
    done; done
}

empty_kernel() {
    printf '\177ELF'
    words 0x10101 0 0 0xf30002 1 0x1000 52 164 0 0x200034 0x280001 0x40005 # the header
    words 1 96 0x1000 0x1000 16 16 5 16 # one segment
    words 0 0 0 0 0 0 0 0 0 0 0 # padding, the code at 96, and an empty symbol at 112
    printf '\0.text\0.rela.text\0.symtab\0.strtab\0\0\0' # the sections' names, at 128
    words 0 0 0 0 0 0 0 0 0 0 # the sections, at 164
    words 1 1 6 0x1000 96 16 0 0 4 0
    words 7 4 64 0 112 0 3 1 4 12
    words 18 2 0 0 112 16 4 1 4 16
    words 26 3 0 0 128 36 0 0 1 0
}

[ -z "$made" ] || empty_kernel > "$made"
[ -z "$needs" ] || echo "$made: $0" > "$needs"
