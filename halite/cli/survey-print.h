/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The three ways in which halite inspect shows an image. */
#ifndef HALITE_CLI_SURVEY_PRINT_H
#define HALITE_CLI_SURVEY_PRINT_H

#include "halite/cli/print.h"
#include "halite/ops/image/survey.h"

void survey_print_text(json_object *survey, const struct halite_reader *reader, bool with_blocks);
bool survey_print_json(json_object *survey, struct halite_reader *reader, bool with_blocks,
                       struct halite_error *err);
/* Appends an SVG document. */
bool survey_draw_map(json_object *survey, struct halite_reader *reader, GString *out,
                     struct halite_error *err);

#endif
