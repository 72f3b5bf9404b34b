/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/client/shared-status.h"

#include <stdio.h>

#include "halite/base/util.h"

/* An engine that takes over goes through every block again, which is no step back for the guest. */
static struct halite_engine_stats combine(struct halite_engine_stats earlier,
                                          struct halite_engine_stats stats)
{
    stats.read_bytes = MAX(stats.read_bytes, earlier.read_bytes);
    stats.installed_blocks = MAX(stats.installed_blocks, earlier.installed_blocks);
    stats.installed_pages = MAX(stats.installed_pages, earlier.installed_pages);
    stats.reads += earlier.reads;
    stats.demand_blocks += earlier.demand_blocks;
    stats.zero_faults += earlier.zero_faults;
    stats.faults.count += earlier.faults.count;
    stats.faults.total_us += earlier.faults.total_us;
    stats.faults.max_us = MAX(stats.faults.max_us, earlier.faults.max_us);
    return stats;
}

void halite_shared_status_update(struct halite_shared_status *shared,
                                 const struct halite_engine_status *status)
{
    struct halite_restore_status *draft = &shared->draft;

    draft->stats = combine(shared->earlier, status->stats);
    draft->recording = status->recording;
    draft->packed_bytes = status->packed_bytes;
    draft->loss.code = draft->waiting.code = HALITE_OK;
    if (status->state == HALITE_ENGINE_DAMAGED) {
        draft->loss = status->error;
    }
    if (status->waiting && status->error.code != HALITE_OK) {
        draft->waiting = status->error;
    } else if (status->waiting) {
        halite_error_set(&draft->waiting, HALITE_IO, "the image's storage has not answered a read");
    } else if (status->state != HALITE_ENGINE_DONE && !status->has_all) {
        draft->waiting = draft->held;
    }
}

bool halite_shared_status_publish(struct halite_shared_status *shared)
{
    const struct halite_restore_status *draft = &shared->draft, *old = &shared->published;
    bool changed = draft->is_done != old->is_done || draft->is_packed != old->is_packed ||
                   !draft->loss.code != !old->loss.code;

    LOCK_GUARD(&shared->lock);
    shared->published = *draft;
    return changed;
}

void halite_shared_status_report(const struct halite_shared_status *shared,
                                 const struct halite_image_info *info,
                                 struct halite_control_report *report)
{
    const struct halite_restore_status *draft = &shared->draft;
    const struct halite_engine_stats *stats = &draft->stats;

    *report = (struct halite_control_report){
        .image_bytes = info->image_bytes,
        .in_daemon = draft->in_daemon,
        .worker_pid = draft->worker_pid,
        .leased = draft->leased,
        .guarded = draft->guarded,
        .recording = draft->recording,
        .start_us = shared->start_us,
        .elapsed_ms = (halite_now_us() - shared->started_us) / 1000,
        .total_bytes = draft->block_bytes,
        .read_bytes = stats->read_bytes,
        .reads = stats->reads,
        .blocks = draft->block_count,
        .installed_blocks = stats->installed_blocks,
        .demand_blocks = stats->demand_blocks,
        .lost_blocks = stats->lost_blocks,
        .installed_pages = stats->installed_pages,
        .packed_bytes = draft->packed_bytes,
        .faults = stats->faults.count,
        .zero_faults = stats->zero_faults,
        .fault_mean_us = stats->faults.total_us / MAX(stats->faults.count, 1),
        .fault_max_us = stats->faults.max_us,
    };
    memcpy(report->image_id, info->id, sizeof(report->image_id));
    snprintf(report->cause, sizeof(report->cause), "%s",
             draft->loss.code ? draft->loss.message : "");
    snprintf(report->waiting, sizeof(report->waiting), "%.*s", (int)sizeof(report->waiting) - 1,
             draft->waiting.code ? draft->waiting.message : "");
}

void halite_shared_status_get(struct halite_shared_status *shared,
                              struct halite_restore_status *status)
{
    LOCK_GUARD(&shared->lock);
    *status = shared->published;
}
