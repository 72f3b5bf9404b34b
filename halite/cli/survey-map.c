/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * `halite inspect --map`: guest memory as a grid, drawn twice, coloured by why each part is where
 * it is in the image and by where that is. A cell shows the origin that most of its pages have.
 */
#include "halite/cli/survey-print.h"
#include "halite/convert/physical-map.h"
#include "halite/text/sizes.h"

enum {
    COLUMNS = 256,
    MAX_ROWS = 160,
    CELL_WIDTH = 2,
    GRID_WIDTH = COLUMNS * CELL_WIDTH,
    MAX_GRID_HEIGHT = 520,
    ROWS_PER_LABEL = 16,

    MARGIN = 24,
    LEFT_GRID_X = 130,
    RIGHT_GRID_X = LEFT_GRID_X + GRID_WIDTH + MARGIN,
    WIDTH = RIGHT_GRID_X + GRID_WIDTH + MARGIN,
    GRID_Y = 96,
    BAR_WIDTH = WIDTH - MARGIN - LEFT_GRID_X,
    SWATCH = 12,
};

#define ZERO_COLOUR "#f0f0f0"

/* Colours that stay apart with any common kind of colour blindness. */
static const struct {
    const char *colour, *meaning;
} kinds[HALITE_ORIGIN_KINDS] = {
    [HALITE_ORIGIN_ACCESS] = { "#d55e00", "traced" },
    [HALITE_ORIGIN_USER] = { "#0072b2", "user virtual" },
    [HALITE_ORIGIN_KERNEL] = { "#009e73", "kernel virtual" },
    [HALITE_ORIGIN_PHYSICAL] = { "#b4bcc4", "physical" },
    [HALITE_ORIGIN_RANDOM] = { "#cc79a7", "random" },
};
static const char *const ramp[] = {
    "#440154", "#482878", "#3e4989", "#31688e", "#26828e",
    "#1f9e89", "#35b779", "#6ece58", "#b5de2b", "#fde725",
};

struct cell {
    uint32_t pages[HALITE_ORIGIN_KINDS];
    double position_sum[HALITE_ORIGIN_KINDS]; /* Each page adds its place, from 0 to 1. */
};

struct map {
    const struct halite_machine *machine;
    const struct halite_image_info *info;
    GString *out;
    uint32_t cell_pages, cell_count, rows, row_height;
    struct cell cells[COLUMNS * MAX_ROWS];
};

/* What an image borrows is drawn after its end. */
static uint64_t length_of(const struct halite_image_info *info)
{
    return info->image_bytes + info->borrowed_bytes;
}

static void add_extent(struct map *map, struct halite_extent extent)
{
    const struct halite_image_info *info = map->info;
    const struct halite_block_info *block = &info->blocks[extent.block];
    double position = share_of(block->offset, length_of(info));

    for (uint32_t page = extent.first_page, end = page + extent.page_count, count; page < end;
         page += count) {
        struct cell *cell = &map->cells[page / map->cell_pages];

        count = MIN(end - page, map->cell_pages - page % map->cell_pages);
        cell->pages[block->origin.kind] += count;
        cell->position_sum[block->origin.kind] += count * position;
    }
}

static bool fill_cells(struct map *map, struct halite_reader *reader, struct halite_error *err)
{
    uint32_t page_count = map->machine->page_count;
    struct halite_extent extent = { 0 };

    for (map->cell_pages = 1; DIV_UP(page_count, map->cell_pages) > ARRAY_COUNT(map->cells);) {
        map->cell_pages *= 2;
    }
    map->cell_count = DIV_UP(page_count, map->cell_pages);
    map->rows = MAX(DIV_UP(map->cell_count, COLUMNS), 1);
    map->row_height = MIN(MAX_GRID_HEIGHT / map->rows, 8);
    while (halite_reader_next_extent(reader, extent.first_page + extent.page_count, &extent, err)) {
        if (extent.block == HALITE_NO_BLOCK) {
            return true;
        }
        add_extent(map, extent);
    }
    return false;
}

static const char *cell_colour(const struct cell *cell, bool by_position)
{
    size_t kind = 0;

    for (size_t i = 1; i < HALITE_ORIGIN_KINDS; i++) {
        kind = cell->pages[i] > cell->pages[kind] ? i : kind;
    }
    if (!cell->pages[kind]) {
        return ZERO_COLOUR;
    }
    const size_t steps = ARRAY_COUNT(ramp);
    size_t step = (size_t)(cell->position_sum[kind] / cell->pages[kind] * steps);

    return by_position ? ramp[MIN(step, steps - 1)] : kinds[kind].colour;
}

static void draw_box(GString *out, unsigned x, unsigned y, unsigned width, unsigned height,
                     const char *colour)
{
    g_string_append_printf(out, "<rect x='%u' y='%u' width='%u' height='%u' fill='%s'/>\n", x, y,
                           width, height, colour);
}

/* Leaves only printable ASCII in the file, whatever the text holds. */
HALITE_PRINTF(5)
static void draw_text(GString *out, unsigned x, unsigned y, const char *attributes,
                      const char *format, ...)
{
    char text[160];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    g_string_append_printf(out, "<text x='%u' y='%u' %s>", x, y, attributes);
    for (const uint8_t *at = (const uint8_t *)text; *at; at++) {
        if (*at < ' ' || *at > '~') {
            g_string_append(out, "&#xfffd;");
        } else if (strchr("<>&", *at)) {
            g_string_append_printf(out, "&#%d;", *at);
        } else {
            g_string_append_c(out, (char)*at);
        }
    }
    g_string_append(out, "</text>\n");
}

static void draw_grid(const struct map *map, unsigned x, bool by_position)
{
    draw_text(map->out, x, GRID_Y - 10, "font-weight='bold'", "%s",
              by_position ? "Where: place in the image" : "Why: source of order");
    for (uint32_t first = 0, end; first < map->cell_count; first = end) {
        const char *colour = cell_colour(&map->cells[first], by_position);

        for (end = first + 1; end < map->cell_count && end % COLUMNS &&
                              !strcmp(cell_colour(&map->cells[end], by_position), colour);) {
            end++;
        }
        draw_box(map->out, x + first % COLUMNS * CELL_WIDTH,
                 GRID_Y + first / COLUMNS * map->row_height, (end - first) * CELL_WIDTH,
                 map->row_height, colour);
    }
}

static void draw_row_labels(const struct map *map)
{
    const struct halite_machine *machine = map->machine;
    const char *style = "text-anchor='end' font-size='11'";

    for (uint32_t row = 0; row < map->rows; row += ROWS_PER_LABEL) {
        uint32_t page = row * COLUMNS * map->cell_pages;
        const struct halite_ram_block *block = halite_machine_block_of(machine, page);
        unsigned y = GRID_Y + row * map->row_height;
        uint64_t address;

        if (!block) {
            continue;
        }
        draw_box(map->out, LEFT_GRID_X - 5, y, 5, 1, "black");
        if (halite_page_address(machine, page, &address)) {
            draw_text(map->out, LEFT_GRID_X - 8, y + 4, style, "%s", format_size(address).text);
        } else {
            size_t length = strlen(block->name);

            draw_text(map->out, LEFT_GRID_X - 8, y + 4, style, "%s",
                      block->name + length - MIN(length, 16));
        }
    }
}

static void draw_legends(const struct map *map, json_object *survey, unsigned y)
{
    json_object *origins = json_object_object_get(survey, "origins");
    const unsigned step_width = GRID_WIDTH / ARRAY_COUNT(ramp);
    unsigned slot = 0;

    for (enum halite_origin_kind kind = 0; kind <= HALITE_ORIGIN_KINDS; kind++) {
        bool is_zero = kind == HALITE_ORIGIN_KINDS;
        uint64_t bytes = is_zero
                             ? json_count(survey, "zero_bytes")
                             : json_count(json_object_object_get(origins, halite_origin_name(kind)),
                                          "memory_bytes");
        unsigned x = LEFT_GRID_X + slot % 3 * (GRID_WIDTH / 3), top = y + slot / 3 * 20;

        if (bytes) {
            draw_box(map->out, x, top, SWATCH, SWATCH, is_zero ? ZERO_COLOUR : kinds[kind].colour);
            draw_text(map->out, x + SWATCH + 5, top + SWATCH - 1, "", "%s, %s",
                      is_zero ? "zero" : kinds[kind].meaning, format_size(bytes).text);
            slot++;
        }
    }
    for (unsigned i = 0; i < ARRAY_COUNT(ramp); i++) {
        draw_box(map->out, RIGHT_GRID_X + i * step_width, y, step_width, SWATCH, ramp[i]);
    }
    draw_text(map->out, RIGHT_GRID_X, y + 30, "", "start");
    draw_text(map->out, RIGHT_GRID_X + GRID_WIDTH, y + 30, "text-anchor='end'", "end, %s",
              format_size(length_of(map->info)).text);
}

/* The image from its first byte to its last. */
static void draw_image_bar(const struct map *map, unsigned y)
{
    const struct halite_image_info *info = map->info;
    unsigned drawn = 0;

    draw_text(map->out, LEFT_GRID_X - 8, y + 16, "text-anchor='end' font-weight='bold'",
              "The image");
    for (uint32_t i = 0; i < info->block_count; i++) {
        const struct halite_block_info *block = &info->blocks[i];
        unsigned end =
            (unsigned)(share_of(block->offset + block->bytes, length_of(info)) * BAR_WIDTH);

        if (end > drawn &&
            (i + 1 == info->block_count || block[1].origin.kind != block->origin.kind)) {
            draw_box(map->out, LEFT_GRID_X + drawn, y, end - drawn, 24,
                     kinds[block->origin.kind].colour);
            drawn = end;
        }
    }
}

bool survey_draw_map(json_object *survey, struct halite_reader *reader, GString *out,
                     struct halite_error *err)
{
    g_autofree struct map *map = g_new0(struct map, 1);

    map->machine = halite_reader_machine(reader);
    map->info = halite_reader_info(reader);
    map->out = out;
    if (!fill_cells(map, reader, err)) {
        return false;
    }
    unsigned legend_y = GRID_Y + map->rows * map->row_height + 14, bar_y = legend_y + 56;
    unsigned height = bar_y + 24 + MARGIN;

    g_string_append_printf(
        out,
        "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%u' viewBox='0 0 %d %u' "
        "font-family='sans-serif' font-size='12' shape-rendering='crispEdges'>\n",
        WIDTH, height, WIDTH, height);
    draw_box(out, 0, 0, WIDTH, height, "white");
    draw_text(out, LEFT_GRID_X, 34, "font-size='18'", "%.60s: %s of memory in an image of %s",
              map->machine->type, format_size(json_count(survey, "ram_bytes")).text,
              format_size(map->info->image_bytes).text);
    draw_text(
        out, LEFT_GRID_X, 54, "fill='#555'",
        "Memory runs left to right, then down; labels are guest-physical addresses. A cell is "
        "%s and shows what most of its stored pages are.",
        format_size(map->cell_pages * HALITE_PAGE_BYTES).text);
    draw_row_labels(map);
    draw_grid(map, LEFT_GRID_X, false);
    draw_grid(map, RIGHT_GRID_X, true);
    draw_legends(map, survey, legend_y);
    draw_image_bar(map, bar_y);
    g_string_append(out, "</svg>\n");
    return true;
}
