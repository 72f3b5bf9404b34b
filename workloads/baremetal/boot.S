/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* From the multiboot loader, or a start-up IPI, to long mode; and the interrupt entries. */
#include "guest.h"

#define MULTIBOOT_MAGIC 0x1badb002
#define MULTIBOOT_FLAGS 0x10002 /* wants a memory map; the load addresses follow */
#define NAP_NS 5000000      /* QEMU and KVM both run the APIC timer at 1 GHz */

    .globl gdt, roots, low_directory, cpu_roots, trampoline, trampoline_end, multiboot_info
    .globl start, exception_entry, timer_entry, protection_entry, spurious_entry, cpu_nap

    .section .multiboot, "a"
header:
    .long MULTIBOOT_MAGIC, MULTIBOOT_FLAGS, -(MULTIBOOT_MAGIC + MULTIBOOT_FLAGS)
    .long header, header, data_end, bss_end, start

    .text
    .code16
trampoline:
    cli
    lgdtl %cs:gdt_pointer - trampoline
    mov $0x11, %eax /* protected mode, caches on */
    mov %eax, %cr0
    ljmpl $SELECTOR_CODE32, $start_any
gdt_pointer:
    .word gdt_end - gdt - 1
    .long gdt
trampoline_end:

    .code32
start:
    mov %ebx, multiboot_info
    lgdt gdt_pointer
start_any:
    mov $SELECTOR_DATA, %eax
    mov %eax, %ds
    mov %eax, %es
    mov %eax, %ss
    mov $1, %eax
    cpuid
    shr $24, %ebx /* the APIC ID numbers the vCPU */
    mov cpu_roots(, %ebx, 8), %eax
    mov %eax, %cr3
    mov $0x20, %eax /* PAE */
    mov %eax, %cr4
    mov $0xc0000080, %ecx /* EFER */
    rdmsr
    or $0x100, %eax
    wrmsr
    mov $0x80010031, %eax
    mov %eax, %cr0
    ljmp $SELECTOR_CODE, $start_long

    .code64
start_long:
    mov %ebx, %edi
    imul $STACK_BYTES, %edi, %eax
    lea user_stacks + STACK_BYTES(%rax), %rsp
    call cpu_enter
    lea -8(%rsp), %rax
    push $SELECTOR_USER_DATA
    push %rax
    push $0x3202 /* IOPL 3, interrupts enabled */
    push $SELECTOR_USER_CODE
    push $guest_main
    mov %ebx, %edi
    iretq

exception_entry:
    mov %rsp, %rdi
    call cpu_exception

timer_entry:
    push %rax
    mov $APIC_BASE, %eax
    movl $0, 0xb0(%rax) /* end of interrupt */
    pop %rax
spurious_entry:
    iretq

/* Ring 3 may not halt, and PVM has no software interrupts: the fault serves as the call. */
cpu_nap:
    hlt
    ret

/* The timer repeats until the nap ends: a tick that is lost in a save must not be the last. */
protection_entry:
    cmpq $cpu_nap, 8(%rsp)
    jne exception_entry
    add $8, %rsp
    incq (%rsp)
    mov $APIC_BASE, %eax
    movl $NAP_NS, 0x380(%rax)
    sti
    hlt
    movl $0, 0x380(%rax)
    iretq

    .data
    .balign 4096
/* The first root. The others are copies, so that they all share its kernel half. */
roots:
    .quad low_pointers + PTE_USER
    .fill 255, 8, 0
    .quad kernel_pointers + PTE_KERNEL
    .fill 255 + (MAX_CPUS - 1) * 512, 8, 0
low_pointers:
    .quad low_directory + PTE_USER, 0, 0, apic_directory + PTE_USER
    .fill 508, 8, 0
low_directory:
    .quad PTE_USER + PTE_DIRTY + PTE_LARGE
    .fill 511, 8, 0
apic_directory:
    .fill (APIC_BASE >> 21) & 511, 8, 0
    .quad APIC_BASE + PTE_USER + PTE_DIRTY + PTE_LARGE + PTE_UNCACHED
    .balign 4096
kernel_pointers:
    .quad kernel_directory + PTE_KERNEL
    .fill 511, 8, 0
kernel_directory:
    .quad PTE_KERNEL + PTE_DIRTY + PTE_LARGE
    .fill 511, 8, 0
gdt:
    .quad 0, 0x00af9b000000ffff, 0x00cf93000000ffff, 0x00cff3000000ffff
    .quad 0x00affb000000ffff, 0x00cf9b000000ffff
    .fill 2 * MAX_CPUS, 8, 0
gdt_end:
cpu_roots:
    .quad roots
    .fill MAX_CPUS - 1, 8, 0
multiboot_info:
    .long 0

    .bss
    .balign 4096
user_stacks:
    .skip MAX_CPUS * STACK_BYTES

    .section .note.GNU-stack, "", @progbits
