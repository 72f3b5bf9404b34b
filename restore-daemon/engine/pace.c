/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/engine/pace.h"

#include "halite/base/util.h"

/* For this long the guest has the disk and the processors to itself for its first answers. */
#define HEAD_START_US 400000
/* Fill yields to faults, but for no longer than this at a time. */
#define COLD_PATIENCE_US 50000
/*
 * A disk that is quick but has a limit on its rate holds every read once the fill has used that up.
 * So when a fault's read stalls like that, the fill leaves gaps, which then halve again and again.
 * Where the limit is on requests, gaps buy few quick reads and put off the large ones that would
 * spare them. Then they are given up, except while recording.
 */
#define QUICK_READ_US 2000
#define STALLED_READ_US 20000
#define MIN_QUICK_READS 32u
#define FIRST_GAP_US 16000
#define GAP_HALF_LIFE_US 500000
/* For this long after another guest needed the disk, all engines together only trickle. */
#define SHARE_QUIET_US 500000
#define SHARE_TRICKLE_US 100000
#define SHARE_PATIENCE_US 2000000

void halite_pace_init(struct halite_pace *pace, const struct halite_engine_options *options)
{
    uint64_t now_us = halite_now_us();

    *pace =
        (struct halite_pace){ .options = options, .started_us = now_us, .last_read_us = now_us };
}

void halite_pace_share(struct halite_pace *pace, bool urgent)
{
    struct halite_disk_share *share = pace->options->share;
    uint64_t urgent_us = share ? share->urgent_us : 0;

    if (urgent_us != pace->own_urgent_us) {
        pace->others_urgent_us = urgent_us;
    }
    if (share && urgent) {
        share->urgent_us = pace->own_urgent_us = halite_now_us();
    }
}

static uint64_t current_gap_us(const struct halite_pace *pace, uint64_t now_us)
{
    uint64_t halvings = MIN((now_us - pace->gap_set_us) / GAP_HALF_LIFE_US, 63);

    return pace->gaps_failed && !pace->options->record ? 0 : pace->gap_us >> halvings;
}

void halite_pace_note_demand(struct halite_pace *pace, uint64_t latency_us)
{
    if (pace->was_quick && latency_us > STALLED_READ_US) {
        uint64_t now_us = halite_now_us(), doubled_us = 2 * current_gap_us(pace, now_us);

        pace->gaps_failed |= pace->gap_us && pace->quick_reads < MIN_QUICK_READS;
        pace->quick_reads = 0;
        pace->gap_us = MIN(MAX(doubled_us, FIRST_GAP_US), COLD_PATIENCE_US);
        pace->gap_set_us = now_us;
    }
    pace->was_quick = latency_us < QUICK_READ_US;
    pace->quick_reads += pace->was_quick;
}

bool halite_pace_take_turn(struct halite_pace *pace, bool faulting)
{
    struct halite_disk_share *share = pace->options->share;
    uint64_t now_us = halite_now_us(), waited_us = now_us - pace->last_read_us;

    if ((pace->options->head_start && now_us - pace->started_us < HEAD_START_US) ||
        (faulting && waited_us < COLD_PATIENCE_US) || waited_us < current_gap_us(pace, now_us)) {
        return false;
    }
    if (share && now_us - pace->others_urgent_us < SHARE_QUIET_US) {
        if (now_us - share->cold_us < SHARE_TRICKLE_US && waited_us < SHARE_PATIENCE_US) {
            return false;
        }
        share->cold_us = now_us;
    }
    pace->last_read_us = now_us;
    return true;
}
