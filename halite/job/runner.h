/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Runs a job: a step that changes a domain's disks, and must not be left half done. Its intent is
 * stored before the step. Afterwards the function of its kind looks at the domain and the files,
 * and finishes or undoes the work; if the process is killed, the next command calls that function.
 */
#ifndef HALITE_JOB_RUNNER_H
#define HALITE_JOB_RUNNER_H

#include "halite/base/glib.h"

/* A disk that is being moved from one top layer to another. */
struct halite_switch {
    char *target;
    char *from, *to; /* `from` may be NULL. */
};

/* The job that is under way. All empty if there is none. */
struct halite_intent {
    char *kind;          /* The name of a struct job_kind. */
    GPtrArray *switches; /* Of struct halite_switch. */
    bool resumes;        /* A checkpoint pauses a guest that was running. */
    bool thaws;          /* It freezes the guest's file systems. */

    /* For a restore. */
    char *checkpoint;    /* Its id; NULL for a checkpoint file. */
    char *definition;    /* The XML that it replaces. */
    bool defines;        /* It has defined the domain. */
    bool saves;          /* It stops the running guest with a managed save. */
    bool is_powered_off; /* It has stopped the guest that was on the old layers. */
    bool discards;       /* What that guest had written to them. */
    char *firmware;      /* The UEFI variables and TPM state that it overwrites, */
    char *machine;       /* and the XML that names their files. */
    char *kept;          /* The id of the checkpoint that it has made of the old state. */

    /* A rewrite gives `layer` this backing image; it has happened once it has this stamp. */
    char *layer, *backing, *stamp;
};

/* Empties it, and gives it a kind, which may be NULL. */
void halite_intent_reset(struct halite_intent *intent, const char *kind);
void halite_intent_clear(struct halite_intent *intent);
void halite_intent_add_switch(struct halite_intent *intent, const char *target, const char *from,
                              const char *to);

enum job_outcome {
    JOB_SUCCEEDED,
    JOB_FAILED,
    JOB_KILLED, /* At an unknown point, and anything may have been done to the domain since. */
};

struct job_kind {
    const char *name;
    /* Finishes or undoes the step. If it fails, the intent stays for the next command. */
    bool (*end)(void *owner, enum job_outcome outcome, struct halite_error *err);
    bool is_final; /* A step that has succeeded is a success even if `end` fails. */
};

struct job_runner {
    const struct job_kind *kinds; /* They end with one of zeros. */
    struct halite_intent *intent;
    bool (*commit)(void *owner, struct halite_error *err); /* Stores the intent durably. */
    void *owner;
};

/* A step may add to the intent and commit it. An interrupt is one way for it to fail. */
typedef bool job_step_fn(void *opaque, struct halite_error *err);

/* Runs the job whose intent the caller has filled in. The step's error has precedence. */
bool job_run(const struct job_runner *runner, job_step_fn *step, void *opaque,
             struct halite_error *err);

/* Finishes or undoes the job in the intent, and empties that. */
bool job_end(const struct job_runner *runner, enum job_outcome outcome, struct halite_error *err);

#endif
