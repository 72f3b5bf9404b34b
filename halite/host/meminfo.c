/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/meminfo.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "halite/base/io.h"
#include "halite/base/util.h"

struct hierarchy {
    const char *mark; /* What comes before a process's cgroup in /proc/PID/cgroup. */
    const char *root;
    const char *limit, *usage;
    const char *caches[2]; /* The fields of memory.stat for what the kernel can drop. */
};

static const struct hierarchy hierarchies[] = {
    { ":memory:",
      "/sys/fs/cgroup/memory",
      "memory.limit_in_bytes",
      "memory.usage_in_bytes",
      { "\ntotal_active_file ", "\ntotal_inactive_file " } },
    { "0::",
      "/sys/fs/cgroup",
      "memory.max",
      "memory.current",
      { "\nactive_file ", "\ninactive_file " } },
};

/* The number after `field` in a file; or `otherwise`, as for a limit of "max". */
static uint64_t read_number(const char *directory, const char *name, const char *field,
                            uint64_t otherwise)
{
    char path[PATH_MAX], text[4096], *end;

    if (snprintf(path, sizeof(path), "%s/%s", directory, name) >= (int)sizeof(path) ||
        !halite_read_text(path, text, sizeof(text)) || !strstr(text, field)) {
        return otherwise;
    }
    const char *start = strstr(text, field) + strlen(field);
    uint64_t number = strtoull(start, &end, 10);

    return end == start ? otherwise : number;
}

uint64_t halite_meminfo_available_bytes(void)
{
    uint64_t kib = read_number("/proc", "meminfo", "MemAvailable:", UINT64_MAX);

    return kib == UINT64_MAX ? kib : kib * KIB;
}

static uint64_t available_in(const struct hierarchy *hierarchy, const char *cgroup)
{
    uint64_t limit = read_number(cgroup, hierarchy->limit, "", UINT64_MAX);

    if (limit > INT64_MAX / 2) {
        return UINT64_MAX;
    }
    for (size_t i = 0; i < ARRAY_COUNT(hierarchy->caches); i++) {
        limit += read_number(cgroup, "memory.stat", hierarchy->caches[i], 0);
    }
    uint64_t usage = read_number(cgroup, hierarchy->usage, "", 0);

    return limit - MIN(usage, limit);
}

uint64_t halite_meminfo_cgroup_available_bytes(void)
{
    char text[4096];

    halite_read_text("/proc/self/cgroup", text, sizeof(text));
    return halite_meminfo_available_bytes_in(text);
}

uint64_t halite_meminfo_available_bytes_in(const char *text)
{
    uint64_t least = UINT64_MAX;
    char cgroup[PATH_MAX];
    const struct hierarchy *hierarchy = &hierarchies[!strstr(text, hierarchies[0].mark)];
    const char *name = strstr(text, hierarchy->mark);

    if (!name) {
        return least;
    }
    name += strlen(hierarchy->mark);
    snprintf(cgroup, sizeof(cgroup), "%s%.*s", hierarchy->root, (int)strcspn(name, "\n"), name);
    for (; strlen(cgroup) >= strlen(hierarchy->root); *strrchr(cgroup, '/') = '\0') {
        uint64_t available = available_in(hierarchy, cgroup);

        least = MIN(least, available);
    }
    return least;
}
