/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* All that the halite program prints goes through here, or follows progress_bar_clear(). */
#ifndef HALITE_CLI_PRINT_H
#define HALITE_CLI_PRINT_H

#include <stdio.h>

#include "halite/job/progress.h"
#include "halite/text/json.h"

/* Draws a bar, and prints notes as diagnostics. */
extern const struct progress_observer terminal_observer;

/* Prints text that came from a file or a user, with control characters and bad UTF-8 escaped. */
void print_text(FILE *stream, const char *text);

/* A line on stdout, escaped likewise; one for each string of an array. */
void say(const char *format, ...) HALITE_PRINTF(1);
void say_each(const GPtrArray *lines);

void json_print(json_object *object);

#endif
