/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The commands of the halite program, one file each. */
#ifndef HALITE_COMMANDS_H
#define HALITE_COMMANDS_H

#include "halite/cli/cli.h"

/* On images. */
extern const struct command inspect_command;
extern const struct command verify_command;
extern const struct command convert_command;

/* On libvirt domains. */
extern const struct command enable_command;
extern const struct command disable_command;
extern const struct command trace_command;
extern const struct command save_command;
extern const struct command checkpoint_command;
extern const struct command restore_command;
extern const struct command clone_command;
extern const struct command list_command;
extern const struct command delete_command;
extern const struct command prune_command;
extern const struct command adopt_command;
extern const struct command push_command;
extern const struct command pull_command;
extern const struct command recover_command;
extern const struct command status_command;
extern const struct command doctor_command;
extern const struct command serve_command;

#endif
