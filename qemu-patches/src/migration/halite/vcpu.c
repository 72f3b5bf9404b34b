/*
 * The little that Halite knows of the target's CPU
 *
 * On other targets than x86 it finds no page tables, which costs only order.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cpu.h"
#include "exec/tb-flush.h"
#include "system/kvm.h"
#include "system/tcg.h"
#include "vcpu.h"

struct halite_cpu qemu_halite_vcpu_get_paging(CPUState *cs)
{
#ifdef TARGET_I386
    CPUX86State *env = cpu_env(cs);

    return (struct halite_cpu) {
        .cr0 = env->cr[0],
        .cr3 = env->cr[3],
        .cr4 = env->cr[4],
        .efer = env->efer,
    };
#else
    return (struct halite_cpu) { };
#endif
}

/*
 * KVM reaches most guest pages through QEMU's addresses, or through caches
 * that an MMU notifier empties (kvmclock, Xen).  What it holds by frame from
 * one KVM_RUN to the next is all for nested VMX: the APIC pages and the
 * posted-interrupt descriptor until the nested guest exits, and an enlightened
 * VMCS for as long as that is the current one.  SEV pins all RAM, and says so
 * by disabling discards.
 */
const char *qemu_halite_vcpu_why_pinned(CPUState *cs)
{
#if defined(TARGET_I386) && defined(CONFIG_KVM)
    CPUX86State *env = cpu_env(cs);

    if (kvm_enabled() && (env->hflags & HF_GUEST_MASK)) {
        return "is running a nested guest";
    }
    if (env->nested_state &&
        (env->nested_state->flags & KVM_STATE_NESTED_EVMCS)) {
        return "has an enlightened VMCS loaded (hv-evmcs)";
    }
#endif
    return NULL;
}

bool qemu_halite_vcpus_are_busy(void)
{
    int balance = 0;
    CPUState *cs;

    CPU_FOREACH(cs) {
        balance += cs->halted ? -1 : 1;
    }
    return balance >= 0;
}

void qemu_halite_vcpu_forget_code(void)
{
    if (tcg_enabled()) {
        tb_flush(first_cpu);
    }
}
