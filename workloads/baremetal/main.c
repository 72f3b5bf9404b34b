/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The command line, the work loop and the host's commands; workloads/README.md lists both.
 *
 * vCPU 0 polls the serial port. It publishes a command by raising `epoch`, and replies once
 * every vCPU has carried it out and raised its own entry of `obeyed` to match.
 */
#include "guest.h"

#define BATCH_PAGES 64 /* between looks at `epoch` */
#define POLL_BATCHES 8 /* between looks at the serial port, each of which leaves the guest */
#define REPORT_PAGES (1UL << 17)
#define PAGES_PER_MIB 256
#define FOREVER UINT64_MAX

struct multiboot {
    uint32_t flags, unused1[3], command_line, unused2[6], map_bytes, map;
};

/* Where a vCPU is in its working set. */
struct cursor {
    uint64_t start, position, budget;
    bool rewrite;
};

struct config config;
static struct region regions[MAX_CPUS];
static const char *volatile command;
static volatile uint64_t epoch = 1; /* the first "command" is to fill memory */
static volatile uint64_t obeyed[MAX_CPUS];

static uint64_t option(const char *line, const char *name, uint64_t fallback)
{
    while (*line) {
        if (*line++ == ' ' && text_skip(&line, name)) {
            return text_number(&line);
        }
    }
    return fallback;
}

/* `line` starts with the kernel's path, so a space precedes every option. */
static void configure(const char *line)
{
    uint64_t fill = option(line, "fill=", 16);
    uint64_t compressible = option(line, "compressible=", 50);

    config.cpus = cpu_count();
    if (config.cpus < 1 || config.cpus > MAX_CPUS) {
        console_die("BAD configuration: at most % vCPUs\n", VALUES(MAX_CPUS));
    }
    config.pages = fill * PAGES_PER_MIB / config.cpus / CHUNK_PAGES * CHUNK_PAGES;
    config.working_pages = option(line, "working=", fill) * PAGES_PER_MIB / config.cpus;
    if (config.working_pages > config.pages) {
        config.working_pages = config.pages;
    }
    config.stride = option(line, "stride=", 16);
    config.step = option(line, "step=", 1);
    config.seed = option(line, "seed=", 0);
    config.shared = option(line, "shared=", 0);
    config.rewrite = option(line, "rewrite=", 1);
    config.idle = option(line, "idle=", 0);
    config.random_words = PAGE_WORDS * (100 - compressible) / 100;
    if (!config.working_pages || compressible > 100 || !config.stride ||
        CHUNK_PAGES % config.stride) {
        console_die("BAD configuration: needs fill>=%, working>0, compressible<=100 and a "
                    "stride that divides %\n",
                    VALUES(2 * config.cpus, CHUNK_PAGES));
    }
}

static void boot(void)
{
    const struct multiboot *info = at_address(multiboot_info);

    serial_init();
    configure(at_address(info->command_line));
    paging_plan(at_address(info->map), info->map_bytes);
    if (config.cpus > 1) {
        cpu_start_others();
    }
}

static void work(struct region *region, struct cursor *cursor)
{
    for (int i = 0; i < BATCH_PAGES && cursor->budget; i++) {
        pattern_access(region, (cursor->start + cursor->position) % config.pages, cursor->rewrite);
        cursor->position = (cursor->position + config.step) % config.working_pages;
        cursor->budget -= cursor->budget != FOREVER;
        if (++region->accesses % REPORT_PAGES == 0) {
            console_print("progress cpu=% accesses=%\n", VALUES(region->cpu, region->accesses));
        }
    }
}

static bool obey(struct region *region, struct cursor *cursor, const char *text)
{
    if (text_skip(&text, "check")) {
        pattern_check_all(region);
    } else if (text_skip(&text, "idle")) {
        cursor->budget = 0;
    } else if (text_skip(&text, "run")) {
        cursor->budget = FOREVER;
    } else if (text_skip(&text, "touch ")) {
        for (cursor->budget = text_number(&text); cursor->budget;) {
            work(region, cursor);
        }
    } else if (text_skip(&text, "shift ")) {
        cursor->start = text_number(&text) % config.pages;
        cursor->position = 0;
    } else if (text_skip(&text, "seek ")) {
        cursor->position = text_number(&text) % config.working_pages;
    } else if (text_skip(&text, "rewrite ")) {
        cursor->rewrite = text_number(&text);
    } else {
        return text_skip(&text, "ping");
    }
    return true;
}

static bool all_obeyed(void)
{
    for (uint64_t cpu = 0; cpu < config.cpus; cpu++) {
        if (obeyed[cpu] != epoch) {
            return false;
        }
    }
    return true;
}

static void reply_layout(uint64_t tag)
{
    serial_print("% ok % % %", VALUES(tag, config.cpus, config.pages, config.stride));
    for (uint64_t chunk = 0; chunk < config.cpus * config.pages / CHUNK_PAGES; chunk++) {
        serial_print(" %", VALUES(paging_chunk_address(chunk) / CHUNK_BYTES));
    }
}

static void reply_counters(uint64_t tag)
{
    uint64_t errors = 0;

    for (uint64_t cpu = 0; cpu < config.cpus; cpu++) {
        errors += regions[cpu].errors;
    }
    serial_print("% ok %", VALUES(tag, errors));
    for (uint64_t cpu = 0; cpu < config.cpus; cpu++) {
        serial_print(" %", VALUES(regions[cpu].accesses));
    }
}

/* vCPU 0 only. */
static void serve(struct cursor *cursor)
{
    static uint64_t tag;
    static bool pending;
    const char *line;

    if (!all_obeyed()) {
        return;
    }
    if (pending) {
        pending = false;
        reply_counters(tag);
        serial_print("\n", VALUES(0));
    }
    line = serial_poll_line();
    if (!line || !*line) {
        return;
    }
    tag = text_number(&line);
    if (text_skip(&line, "status")) {
        reply_counters(tag);
    } else if (text_skip(&line, "layout")) {
        reply_layout(tag);
    } else {
        command = line;
        epoch++;
        pending = obey(&regions[0], cursor, line);
        obeyed[0] = epoch;
        if (pending) {
            return;
        }
        serial_print("% unknown", VALUES(tag));
    }
    serial_print("\n", VALUES(0));
}

static void fill(struct region *region)
{
    paging_map(region);
    pattern_fill(region);
    obeyed[region->cpu] = 1;
    if (region->cpu == 0) {
        while (!all_obeyed()) {
            cpu_nap();
        }
        console_print("ready cpus=% pages=%\n", VALUES(config.cpus, config.pages));
    }
}

void guest_main(uint64_t cpu)
{
    struct region *region = &regions[cpu];
    struct cursor cursor = { 0 };

    cpu_enable_timer();
    if (cpu == 0) {
        boot();
    }
    region->cpu = cpu;
    fill(region);
    cursor.rewrite = config.rewrite;
    cursor.budget = config.idle ? 0 : FOREVER;
    for (uint64_t batch = 0;; batch++) {
        if (obeyed[cpu] != epoch) {
            obey(region, &cursor, command);
            obeyed[cpu]++;
        }
        if (cpu == 0 && (!cursor.budget || batch % POLL_BATCHES == 0)) {
            serve(&cursor);
        }
        if (cursor.budget) {
            work(region, &cursor);
        } else {
            cpu_nap();
        }
    }
}
