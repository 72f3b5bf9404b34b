/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Stands in for a KVM with nested virtualisation, whose state has the flags in $NESTED_FLAGS. It
 * offers SVM on any host: QEMU then asks for that state, and unlike with VMX needs no MSRs for it.
 */
#include <linux/kvm.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXTENDED_FEATURES 0x80000001
#define FEATURE_SVM (1U << 2)

int ioctl(int fd, unsigned long request, ...);

int ioctl(int fd, unsigned long request, ...)
{
    const char *flags = getenv("NESTED_FLAGS");
    unsigned number = request; /* QEMU extends its sign. */
    va_list rest;

    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);

    if (number == KVM_CHECK_EXTENSION &&
        (unsigned)(unsigned long)argument == KVM_CAP_NESTED_STATE) {
        return 16384;
    }
    if (number == KVM_SET_NESTED_STATE) {
        return 0;
    }
    if (number == KVM_GET_NESTED_STATE && flags) {
        struct kvm_nested_state *state = argument;

        state->flags = KVM_STATE_NESTED_GIF_SET | strtoul(flags, NULL, 0);
        state->size = sizeof(*state);
        return 0;
    }
    int result = (int)syscall(SYS_ioctl, fd, request, argument);

    if (number == KVM_GET_SUPPORTED_CPUID && result == 0) {
        struct kvm_cpuid2 *cpuid = argument;

        for (unsigned i = 0; i < cpuid->nent; i++) {
            if (cpuid->entries[i].function == EXTENDED_FEATURES) {
                cpuid->entries[i].ecx |= FEATURE_SVM;
            }
        }
    }
    return result;
}
