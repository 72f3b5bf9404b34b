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

bool qemu_halite_vcpu_is_nested(CPUState *cs)
{
#ifdef TARGET_I386
    return kvm_enabled() && (cpu_env(cs)->hflags & HF_GUEST_MASK);
#else
    return false;
#endif
}

void qemu_halite_vcpu_forget_code(void)
{
    if (tcg_enabled()) {
        tb_flush(first_cpu);
    }
}
