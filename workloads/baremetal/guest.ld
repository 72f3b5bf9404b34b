/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A flat image at 1 MiB: QEMU's multiboot loader refuses 64-bit ELF files. */
OUTPUT_FORMAT(binary)
ENTRY(start)
SECTIONS
{
    . = 1M;
    .text : { *(.multiboot) *(.text*) *(.rodata*) }
    .data : { *(.data*) }
    data_end = .;
    .bss : { *(.bss*) *(COMMON) }
    bss_end = .;
    /DISCARD/ : { *(.note*) *(.comment) *(.eh_frame*) }
}
ASSERT(bss_end < 2M - 64K, "the image and its command line must fit in the first huge page")
