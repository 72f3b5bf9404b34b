/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/text/sizes.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char unit_letters[] = "KMGTPE";

static const char *skip_blanks(const char *text)
{
    return text + strspn(text, " \t\r\n");
}

static bool parse_unit(const char *text, unsigned *shift)
{
    text = skip_blanks(text);
    const char *letter = *text ? strchr(unit_letters, toupper((unsigned char)*text)) : NULL;

    *shift = 0;
    if (letter) {
        *shift = 10 * (unsigned)(letter - unit_letters + 1);
        text++;
        text += tolower((unsigned char)*text) == 'i';
    }
    text += tolower((unsigned char)*text) == 'b';
    return !*skip_blanks(text);
}

bool parse_size(const char *text, uint64_t *bytes)
{
    uint64_t numerator = 0, denominator = 1;
    unsigned shift;
    char *end;

    text = skip_blanks(text);
    bool is_hex = strncasecmp(text, "0x", 2) == 0;

    errno = 0;
    uint64_t whole = strtoull(text, &end, is_hex ? 16 : 10);

    if (!isdigit((unsigned char)*text) || errno) {
        return false;
    }
    if (!is_hex && *end == '.') {
        for (end++; isdigit((unsigned char)*end) && denominator < 1000000000; end++) {
            numerator = numerator * 10 + (uint64_t)(*end - '0');
            denominator *= 10;
        }
    }
    /* Without a unit, 8.000 is more likely eight thousand than eight. */
    if (!parse_unit(end, &shift) || (denominator > 1 && !shift)) {
        return false;
    }
    __extension__ unsigned __int128 scaled = (unsigned __int128)numerator << shift;

    if (scaled % denominator || whole > UINT64_MAX >> shift) {
        return false;
    }
    *bytes = (whole << shift) + (uint64_t)(scaled / denominator);
    return true;
}

struct size_text format_size(uint64_t bytes)
{
    struct size_text result;
    size_t unit = 0;

    if (bytes < 1024) {
        snprintf(result.text, sizeof(result.text), "%u B", (unsigned)bytes);
        return result;
    }
    while (bytes >> 10 * (unit + 1) >= 1024) {
        unit++;
    }
    double value = (double)bytes / (double)(UINT64_C(1) << 10 * (unit + 1));
    int decimals = value >= 100 || value == (double)(unsigned)value ? 0 : value >= 10 ? 1 : 2;

    snprintf(result.text, sizeof(result.text), "%.*f %ciB", decimals, value, unit_letters[unit]);
    return result;
}

double share_of(uint64_t part, uint64_t whole)
{
    return whole ? (double)part / (double)whole : 0;
}
