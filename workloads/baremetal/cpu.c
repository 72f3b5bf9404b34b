/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Descriptor tables, the local APIC and the start of the other vCPUs. */
#include "guest.h"

enum {
    APIC_SPURIOUS = 0xf0,
    APIC_COMMAND = 0x300,
    APIC_TIMER = 0x320,
    APIC_DIVIDER = 0x3e0,
    APIC_ENABLED = 0x100,
    APIC_DIVIDE_BY_1 = 0xb,
    APIC_PERIODIC = 0x20000,
    IPI_INIT_OTHERS = 0xc4500,
    IPI_START_OTHERS = 0xc4600,
    FW_CFG_SELECT = 0x510,
    FW_CFG_DATA = 0x511,
    FW_CFG_CPUS = 5,
};

struct tss {
    uint32_t reserved;
    uint64_t kernel_stack;
    uint8_t unused[90];
    uint16_t denied_ports_at;
    uint8_t denied_ports[256]; /* none: under PVM, IOPL 3 alone does not open the ports */
} __attribute__((packed));

static struct tss tasks[MAX_CPUS];
static uint64_t kernel_stacks[MAX_CPUS][128] __attribute__((aligned(16)));
static uint64_t idt[VECTOR_SPURIOUS + 1][2];

static void set_gate(unsigned vector, void (*entry)(void))
{
    uint64_t address = (uint64_t)entry;

    idt[vector][0] =
        (address & 0xffff) | SELECTOR_CODE << 16 | 0x8eUL << 40 | (address >> 16) << 48;
}

static void build_idt(void)
{
    for (unsigned vector = 0; vector < VECTOR_TIMER; vector++) {
        set_gate(vector, exception_entry);
    }
    set_gate(VECTOR_TIMER, timer_entry);
    set_gate(VECTOR_PROTECTION, protection_entry);
    set_gate(VECTOR_SPURIOUS, spurious_entry);
}

/* Runs in ring 0. */
void cpu_enter(uint64_t cpu)
{
    struct {
        uint16_t limit;
        void *base;
    } __attribute__((packed)) pointer = { sizeof(idt) - 1, idt };
    uint64_t slot = GDT_FIRST_TSS + 2 * cpu;

    if (cpu == 0) {
        build_idt();
        /* Mask both PICs: the firmware leaves its clock ticking. */
        port_write(0x21, 0xff);
        port_write(0xa1, 0xff);
    }
    tasks[cpu].kernel_stack = (uint64_t)kernel_stacks[cpu] + sizeof(kernel_stacks[cpu]);
    tasks[cpu].denied_ports_at = offsetof(struct tss, denied_ports);
    gdt[slot] = (sizeof(struct tss) - 1) | (uint64_t)&tasks[cpu] << 16 | 0x89UL << 40;
    __asm__ volatile("lidt %0; ltr %w1" : : "m"(pointer), "r"(slot * 8) : "memory");
}

/* Runs in ring 0. Damage to code or page tables ends up here. */
void cpu_exception(const uint64_t *frame)
{
    uint64_t address;

    __asm__ volatile("mov %%cr2, %0" : "=r"(address));
    console_print("BAD exception frame=%,% cr2=%\n", VALUES(frame[0], frame[1], address));
    for (;;) {
        __asm__ volatile("hlt");
    }
}

static void apic_write(uint64_t offset, uint32_t value)
{
    *(volatile uint32_t *)at_address(APIC_BASE + offset) = value;
}

void cpu_enable_timer(void)
{
    apic_write(APIC_SPURIOUS, APIC_ENABLED | VECTOR_SPURIOUS);
    apic_write(APIC_DIVIDER, APIC_DIVIDE_BY_1);
    apic_write(APIC_TIMER, APIC_PERIODIC | VECTOR_TIMER);
}

uint64_t cpu_count(void)
{
    __asm__ volatile("outw %w0, %w1" : : "a"(FW_CFG_CPUS), "d"(FW_CFG_SELECT));
    return port_read(FW_CFG_DATA);
}

void cpu_start_others(void)
{
    volatile char *target = at_address(TRAMPOLINE);
    size_t bytes = (uint64_t)trampoline_end - (uint64_t)trampoline;

    for (size_t i = 0; i < bytes; i++) {
        target[i] = trampoline[i];
    }
    apic_write(APIC_COMMAND, IPI_INIT_OTHERS);
    /* The usual pauses and second attempt; a vCPU that has started ignores it. */
    for (int attempt = 0; attempt < 2; attempt++) {
        cpu_nap();
        cpu_nap();
        apic_write(APIC_COMMAND, IPI_START_OTHERS | TRAMPOLINE / PAGE_BYTES);
    }
}
