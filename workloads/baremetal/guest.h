/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A guest with no operating system, which runs the paper's synthetic workload and checks
 * its own memory.
 *
 * Some hypervisors run ring 3 natively and emulate ring 0, so ring 0 only loads descriptor
 * tables and halts. Everything else runs in ring 3 with IOPL 3. Interrupts stay enabled
 * there, because KVM uses asynchronous page faults only when they are.
 */
#ifndef GUEST_H
#define GUEST_H

#define MAX_CPUS 16
#define STACK_BYTES 8192
#define TRAMPOLINE 0x8000
#define APIC_BASE 0xfee00000
#define VECTOR_PROTECTION 13
#define VECTOR_TIMER 32
#define VECTOR_SPURIOUS 47
#define SELECTOR_CODE 0x08
#define SELECTOR_DATA 0x10
#define SELECTOR_USER_DATA 0x1b
#define SELECTOR_USER_CODE 0x23
#define SELECTOR_CODE32 0x28
#define GDT_FIRST_TSS 6
#define PTE_KERNEL 0x23 /* present, writable, accessed */
#define PTE_USER 0x27
#define PTE_DIRTY 0x40
#define PTE_LARGE 0x80
#define PTE_UNCACHED 0x18

#ifndef __ASSEMBLER__
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PAGE_BYTES 4096UL
#define PAGE_WORDS 512UL
#define CHUNK_PAGES 512UL /* RAM is handed out in huge pages */
#define CHUNK_BYTES (CHUNK_PAGES * PAGE_BYTES)

/* Constant once the other vCPUs start. Page counts are for each vCPU. */
struct config {
    uint64_t cpus, pages, working_pages, stride, step, random_words, seed;
    bool shared, rewrite, idle;
};
extern struct config config;

/* One vCPU's memory and progress. Only that vCPU writes it. */
struct region {
    uint64_t cpu;
    uint64_t *base;
    uint32_t *generations; /* how often each page has been rewritten */
    uint64_t rewrites;
    volatile uint64_t accesses, errors;
} __attribute__((aligned(64)));

/* boot.S */
extern uint64_t gdt[], roots[MAX_CPUS][PAGE_WORDS], low_directory[PAGE_WORDS];
extern uint64_t *volatile cpu_roots[MAX_CPUS];
extern const char trampoline[], trampoline_end[];
extern uint32_t multiboot_info;
void cpu_nap(void);
void exception_entry(void);
void timer_entry(void);
void protection_entry(void);
void spurious_entry(void);

/* cpu.c */
void cpu_enter(uint64_t cpu);
void cpu_exception(const uint64_t *frame);
void cpu_enable_timer(void);
void cpu_start_others(void);
uint64_t cpu_count(void);

/* console.c. In formats, each % stands for the next of `values`, in decimal. */
#define VALUES(...) ((const uint64_t[]){ __VA_ARGS__ })
void console_print(const char *format, const uint64_t *values);
_Noreturn void console_die(const char *format, const uint64_t *values);
void serial_init(void);
void serial_print(const char *format, const uint64_t *values);
const char *serial_poll_line(void);
bool text_skip(const char **text, const char *prefix);
uint64_t text_number(const char **text);

/* paging.c */
void paging_plan(const uint8_t *memory_map, size_t map_bytes);
uint64_t paging_chunk_address(uint64_t chunk);
void paging_map(struct region *region);

/* pattern.c */
void pattern_fill(struct region *region);
void pattern_access(struct region *region, uint64_t index, bool rewrite);
void pattern_check_all(struct region *region);

/* main.c */
_Noreturn void guest_main(uint64_t cpu);

static inline void *at_address(uint64_t address)
{
    return (void *)address;
}

static inline void port_write(uint16_t port, uint8_t value)
{
    __asm__ volatile("outb %0, %1" : : "a"(value), "Nd"(port));
}

static inline uint8_t port_read(uint16_t port)
{
    uint8_t value;

    __asm__ volatile("inb %1, %0" : "=a"(value) : "Nd"(port));
    return value;
}
#endif
#endif
