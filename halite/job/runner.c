/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/job/runner.h"

#include "halite/job/interrupt.h"
#include "halite/job/progress.h"

static void switch_free(void *opaque)
{
    struct halite_switch *change = opaque;

    g_free(change->target);
    g_free(change->from);
    g_free(change->to);
    g_free(change);
}

void halite_intent_clear(struct halite_intent *intent)
{
    g_free(intent->kind);
    g_clear_pointer(&intent->switches, g_ptr_array_unref);
    g_free(intent->checkpoint);
    g_free(intent->definition);
    g_free(intent->firmware);
    g_free(intent->machine);
    g_free(intent->kept);
    g_free(intent->layer);
    g_free(intent->backing);
    g_free(intent->stamp);
    *intent = (struct halite_intent){ 0 };
}

void halite_intent_reset(struct halite_intent *intent, const char *kind)
{
    halite_intent_clear(intent);
    intent->kind = g_strdup(kind);
    intent->switches = g_ptr_array_new_with_free_func(switch_free);
}

void halite_intent_add_switch(struct halite_intent *intent, const char *target, const char *from,
                              const char *to)
{
    struct halite_switch change = { g_strdup(target), g_strdup(from), g_strdup(to) };

    g_ptr_array_add(intent->switches, g_memdup2(&change, sizeof(change)));
}

static const struct job_kind *find_kind(const struct job_runner *runner)
{
    const struct job_kind *kind = runner->kinds;

    while (kind->name && !g_str_equal(kind->name, runner->intent->kind)) {
        kind++;
    }
    return kind;
}

bool job_end(const struct job_runner *runner, enum job_outcome outcome, struct halite_error *err)
{
    const struct job_kind *kind = find_kind(runner);

    if (!kind->name) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "this version of Halite does not know the operation '%s'; upgrade it",
                           runner->intent->kind);
    }
    if (!kind->end(runner->owner, outcome, err)) {
        return false;
    }
    halite_intent_reset(runner->intent, NULL);
    return runner->commit(runner->owner, err);
}

bool job_run(const struct job_runner *runner, job_step_fn *step, void *opaque,
             struct halite_error *err)
{
    const struct job_kind *kind = find_kind(runner);
    bool has_worked =
        interrupt_check(err) && runner->commit(runner->owner, err) && step(opaque, err);
    struct halite_error later;

    if (has_worked && !kind->is_final) {
        return job_end(runner, JOB_SUCCEEDED, err);
    }
    if (!job_end(runner, has_worked ? JOB_SUCCEEDED : JOB_FAILED, &later)) {
        progress_note("cannot clean up after the %s: %s; the next halite command that changes "
                      "this domain tries again",
                      kind->name, later.message);
    }
    return has_worked;
}
