/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The three ways in which halite inspect shows an image. */
#ifndef HALITE_CLI_SURVEY_PRINT_H
#define HALITE_CLI_SURVEY_PRINT_H

#include "halite/cli/print.h"
#include "halite/ops/image/survey.h"

void survey_print_text(const struct survey *survey, bool with_blocks);
bool survey_print_json(const struct survey *survey, bool with_blocks, struct halite_error *err);
bool survey_draw_map(const struct survey *survey, FILE *out, struct halite_error *err);

#endif
