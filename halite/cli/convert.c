/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite convert */
#include <errno.h>
#include <getopt.h>
#include <string.h>
#include <sys/stat.h>

#include "halite/base/output.h"
#include "halite/base/util.h"
#include "halite/catalogue/image-file.h"
#include "halite/cli/commands.h"
#include "halite/cli/progress-bar.h"
#include "halite/convert/export.h"
#include "halite/convert/import.h"
#include "halite/convert/physical-map.h"
#include "halite/convert/trace-merge.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/recorded.h"
#include "halite/ops/image/convert-xml.h"
#include "halite/read/ancestors.h"
#include "halite/text/json.h"
#include "halite/text/sizes.h"

DEFINE_AUTO(halite_saved_file)
DEFINE_AUTO(halite_guest)
DEFINE_AUTO(halite_output)
DEFINE_AUTO(halite_reader)
DEFINE_AUTO(halite_source)

enum target {
    TO_HALITE,
    TO_QEMU,
    TO_RAW
};

static const char *const target_names[] = { "halite", "qemu", "raw" };
static const char *const order_names[] = {
    [HALITE_ORDER_ACCESS] = "access",
    [HALITE_ORDER_VIRTUAL] = "virtual",
    [HALITE_ORDER_PHYSICAL] = "physical",
    [HALITE_ORDER_RANDOM] = "random",
};

struct request {
    enum target target;
    struct halite_pack_options pack;
    const char *layout_option; /* The last one given, if any. */
    bool force, update_xml, json;
    const char **inputs; /* The saved guest, then traces. */
    size_t input_count;
    const char *output;
};

static struct halite_guest *read_guest(const struct halite_saved_file *file, const char *path,
                                       struct halite_error *err)
{
    AUTO(halite_source) *source = halite_source_from_file(file->fd, file->base, 0, err);

    if (!source || !halite_source_is_incremental(source)) {
        return halite_guest_read(file, progress_report, err);
    }
    AUTO(halite_reader) *reader = halite_reader_open(source, err);

    return reader && ancestors_attach(reader, path, err)
               ? halite_guest_read_image(reader, progress_report, err)
               : NULL;
}

static bool replace_trace(struct halite_guest *guest, const struct request *request,
                          struct halite_error *err)
{
    size_t count = request->input_count - 1;
    uint32_t block_pages = request->pack.layout.memory_block_bytes / HALITE_PAGE_BYTES;
    AUTO_FREE struct halite_trace *traces = halite_alloc(count, sizeof(*traces), err);
    bool ok = traces;

    for (size_t i = 0; ok && i < count; i++) {
        ok = trace_load(request->inputs[i + 1], guest->machine, &traces[i], err);
    }
    halite_trace_clear(&guest->trace);
    ok = ok && halite_trace_merge(&guest->trace, traces, count, block_pages, err);
    for (size_t i = 0; traces && i < count; i++) {
        halite_trace_clear(&traces[i]);
    }
    return ok;
}

static bool write_guest(const struct request *request, const struct halite_guest *guest,
                        const struct halite_libvirt_header *libvirt, int fd,
                        struct halite_error *err)
{
    struct stat status;

    if (request->target == TO_RAW) {
        bool is_new_file = !is_standard_stream(request->output) && fstat(fd, &status) == 0 &&
                           S_ISREG(status.st_mode);

        return halite_guest_write_raw(guest, fd, is_new_file, progress_report, err);
    }
    if (libvirt) {
        struct halite_libvirt_header header = *libvirt;

        /* From libvirt 12.1 on, only a sparse file reaches QEMU as a file, to be read lazily. */
        if (header.format != HALITE_LIBVIRT_SPARSE || request->target == TO_QEMU) {
            header.format = HALITE_LIBVIRT_RAW;
        }
        if (!halite_libvirt_header_write(fd, &header, err)) {
            return false;
        }
    }
    return request->target == TO_QEMU
               ? halite_guest_write_stream(guest, fd, progress_report, err)
               : halite_guest_write_image(guest, fd, &request->pack, progress_report, err);
}

static void warn_of_unmapped_memory(const struct halite_machine *machine)
{
    for (size_t i = 0; i < machine->block_count; i++) {
        const struct halite_ram_block *block = &machine->blocks[i];
        uint32_t last_page = block->first_page + block->page_count - 1;
        uint64_t address;

        if (halite_ram_block_is_memory(block) &&
            !halite_page_address(machine, last_page, &address)) {
            fputs("halite: warning: memory with no known guest address is left out: ", stderr);
            print_text(stderr, block->name);
            fputc('\n', stderr);
        }
    }
}

/* A stream is read more than once, and has no checksums to show a new save written over it. */
static bool check_unchanged(int fd, const struct stat *before, struct halite_error *err)
{
    struct stat now;

    if (S_ISREG(before->st_mode) && fstat(fd, &now) == 0 &&
        (now.st_size != before->st_size || now.st_mtim.tv_sec != before->st_mtim.tv_sec ||
         now.st_mtim.tv_nsec != before->st_mtim.tv_nsec)) {
        return halite_fail(err, HALITE_CORRUPT,
                           "the input changed while it was being read; convert it again");
    }
    return true;
}

static void print_json(const struct request *request, const struct halite_guest *guest, int out)
{
    json_object *result = json_object_new_object();
    struct stat status;

    json_add_text(result, "input", request->inputs[0]);
    json_add_text(result, "output", request->output);
    json_add_text(result, "format", target_names[request->target]);
    json_add_number(result, "ram_bytes",
                    halite_machine_ram_pages(guest->machine) * HALITE_PAGE_BYTES);
    if (fstat(out, &status) == 0 && S_ISREG(status.st_mode)) {
        json_add_number(result, "size_bytes", (uint64_t)status.st_size);
    } else {
        json_add_null(result, "size_bytes");
    }
    json_print(result);
    json_object_put(result);
}

static bool convert_file(const struct request *request, const char *input, struct halite_error *err)
{
    bool to_stdout = is_standard_stream(request->output);

    if (!output_check(request->output, request->force, request->inputs, request->input_count,
                      err)) {
        return false;
    }
    /* The output comes first, so that a wrong path costs no time and drains no pipe. */
    AUTO(halite_output) *output = to_stdout ? NULL : halite_output_open(request->output, err);
    AUTO_CLOSE int in = to_stdout || output ? input_open(input, err) : -1;
    struct stat before;

    if (in < 0) {
        return false;
    }
    if (fstat(in, &before) < 0) {
        return halite_fail_errno(err, errno, "cannot read %s", input_name(input));
    }
    AUTO(halite_saved_file) *file = halite_saved_file_open(in, progress_report, err);
    AUTO(halite_guest) *guest = file ? read_guest(file, input, err) : NULL;
    int out = output ? halite_output_fd(output) : STDOUT_FILENO;

    if (!guest) {
        return halite_fail_prefix(err, "%s", input_name(input));
    }
    if (request->input_count > 1 && !replace_trace(guest, request, err)) {
        return false;
    }
    if (request->update_xml && !file->libvirt) {
        return halite_fail(err, HALITE_INVALID,
                           "%s: not a libvirt save file; leave out --update-xml",
                           input_name(input));
    }
    if (!recorded_update_header(input, file->libvirt, err) ||
        (request->update_xml &&
         !saved_xml_update(file->libvirt, request->target == TO_HALITE, err))) {
        return halite_fail_prefix(err, "%s", input_name(input));
    }
    if (!write_guest(request, guest, file->libvirt, out, err)) {
        return halite_fail_prefix(err, "%s", to_stdout ? "standard output" : request->output);
    }
    if (!check_unchanged(in, &before, err)) {
        return false;
    }
    progress_bar_clear();
    if (request->target == TO_RAW) {
        warn_of_unmapped_memory(guest->machine);
    } else if (file->libvirt) {
        saved_xml_advise(file->libvirt, request->target == TO_HALITE);
    }
    if (!(output ? halite_output_commit(output, err) : halite_sync(out, err))) {
        return false;
    }
    if (request->json) {
        print_json(request, guest, out);
    }
    return true;
}

static bool convert(const struct request *request, struct halite_error *err)
{
    const char *input = request->inputs[0];

    if (!history_is_reference(input)) {
        return convert_file(request, input, err);
    }
    AUTO(history) *h = history_open(NULL, input, HALITE_READ, err);

    if (!h) {
        return false;
    }
    if (!h->checkpoint->memory) {
        return halite_fail(err, HALITE_INVALID, "%s has no memory, for the domain was shut off",
                           input);
    }
    g_autofree char *path = halite_memory_path(h->catalogue, h->checkpoint->memory);

    return output_check(request->output, true, (const char *const *)&path, 1, err) &&
           convert_file(request, path, err);
}

/* The index of `text` in the list, or -1 after setting an error that gives the list. */
static int choose(const char *text, const char *const *names, size_t count,
                  struct halite_error *err)
{
    char list[128] = "";

    for (size_t i = 0, length = 0; i < count; i++, length = strlen(list)) {
        if (strcasecmp(text, names[i]) == 0) {
            return (int)i;
        }
        snprintf(list + length, sizeof(list) - length, "%s%s", i ? ", " : "", names[i]);
    }
    halite_error_set(err, HALITE_INVALID, "'%s' is not one of %s", text, list);
    return -1;
}

static int choose_codec(const char *text, struct halite_error *err)
{
    const char *names[HALITE_COMPRESS_AUTO + 1];

    for (enum halite_codec codec = 0; codec < ARRAY_COUNT(names); codec++) {
        names[codec] = halite_codec_name(codec);
    }
    return choose(text, names, ARRAY_COUNT(names), err);
}

static bool parse_block_size(const char *text, uint64_t *bytes, struct halite_error *err)
{
    return (parse_size(text, bytes) && *bytes) ||
           halite_fail(err, HALITE_INVALID, "'%s' is not a size such as 64k, 64KiB or 1M", text);
}

static bool parse_level(const char *text, unsigned *level, struct halite_error *err)
{
    char *end;
    long value = strtol(text, &end, 10);

    *level = (unsigned)value;
    return (!*end && value > 0 && value <= INT16_MAX) ||
           halite_fail(err, HALITE_INVALID, "'%s' is not a level; levels start at 1", text);
}

static bool set_layout_option(struct request *request, int option, struct halite_error *err)
{
    struct halite_layout *layout = &request->pack.layout;
    int choice;

    switch (option) {
    case 'c':
        layout->has_codec = true;
        layout->codec = choice = choose_codec(optarg, err);
        return choice >= 0;
    case 'l':
        return parse_level(optarg, &layout->level, err);
    case 'M':
        return parse_block_size(optarg, &layout->memory_block_bytes, err);
    case 'L':
        return parse_block_size(optarg, &layout->locality_block_bytes, err);
    case 'o':
        request->pack.order = choice = choose(optarg, order_names, ARRAY_COUNT(order_names), err);
        return choice >= 0;
    case 't':
        request->inputs[request->input_count++] = optarg;
        return true;
    default:
        request->pack.keep_duplicates = true;
        return true;
    }
}

static bool check_request(struct request *request, struct halite_error *err)
{
    if (request->layout_option && request->target != TO_HALITE) {
        return halite_fail(err, HALITE_INVALID, "--%s goes only with --to halite",
                           request->layout_option);
    }
    if (request->update_xml && request->target == TO_RAW) {
        return halite_fail(err, HALITE_INVALID, "--to raw writes no XML to update");
    }
    if (request->input_count > 1 && request->pack.order != HALITE_ORDER_ACCESS) {
        return halite_fail(err, HALITE_INVALID, "--trace goes only with --order access");
    }
    if (is_standard_stream(request->output) && request->json) {
        return halite_fail(err, HALITE_INVALID, "--json needs standard output; name a file");
    }
    if (is_standard_stream(request->output) && isatty(STDOUT_FILENO)) {
        return halite_fail(err, HALITE_INVALID,
                           "standard output is a terminal; name a file instead");
    }
    return halite_layout_settle(&request->pack.layout, err);
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct option options[] = {
        { "to", required_argument, NULL, 'T' },
        { "codec", required_argument, NULL, 'c' },
        { "level", required_argument, NULL, 'l' },
        { "memory-block-size", required_argument, NULL, 'M' },
        { "locality-block-size", required_argument, NULL, 'L' },
        { "order", required_argument, NULL, 'o' },
        { "trace", required_argument, NULL, 't' },
        { "keep-duplicates", no_argument, NULL, 'k' },
        { "update-xml", no_argument, NULL, 'x' },
        { "force", no_argument, NULL, 'f' },
        { "json", no_argument, NULL, 'j' },
        { "help", no_argument, NULL, 'h' },
        { 0 },
    };
    struct halite_error err;
    AUTO_FREE const char **inputs = halite_alloc((size_t)argc, sizeof(*inputs), &err);
    struct request request = { .inputs = inputs, .input_count = 1 };

    if (!inputs) {
        return report_failure(&err);
    }
    for (int option, index = 0; (option = getopt_long(argc, argv, ":fh", options, &index)) != -1;) {
        bool ok = true;

        if (option == 'f') {
            request.force = true;
        } else if (option == 'j') {
            request.json = true;
        } else if (option == 'x') {
            request.update_xml = true;
        } else if (option == 'T') {
            int choice = choose(optarg, target_names, ARRAY_COUNT(target_names), &err);

            request.target = choice;
            ok = choice >= 0;
        } else if (strchr("clMLotk", option)) {
            request.layout_option = options[index].name;
            ok = set_layout_option(&request, option, &err);
        } else {
            return finish_options(command, options, option, argv);
        }
        if (!ok) {
            return report_misuse(command, "--%s: %s", options[index].name, err.message);
        }
    }
    if (argc - optind != 2) {
        return report_misuse(command, "convert takes an input and an output");
    }
    inputs[0] = argv[optind];
    request.output = argv[optind + 1];
    if (!check_request(&request, &err)) {
        return report_misuse(command, "%s", err.message);
    }
    bool is_converted = convert(&request, &err);

    progress_bar_clear();
    return is_converted ? EXIT_SUCCESS : report_failure(&err);
}

const struct command convert_command = {
    .name = "convert",
    .summary = "turn a stock save into an image, repack one, or turn it back",
    .help =
        "Usage: halite convert [OPTIONS] IN OUT\n"
        "\n"
        "Convert a saved guest. IN is a Halite image, a QEMU stream or a libvirt save\n"
        "file, compressed or not. libvirt's header and XML are kept. IN and OUT may be -.\n"
        "An incremental image, or the memory of DOMAIN@NAME, becomes self-contained.\n"
        "\n"
        "      --to FORMAT     halite (default), qemu (a stock stream), or raw\n"
        "                      (guest-physical memory)\n"
        "      --update-xml    make libvirt's XML name the QEMU that suits FORMAT\n"
        "  -f, --force         replace OUT if it exists\n"
        "      --json          describe the result as JSON\n"
        "  -h, --help          show this help\n"
        "\n"
        "With --to halite:\n"
        "      --codec CODEC   auto (default), lz4, zlib, zstd or none\n"
        "      --level N       from 1 to 12 (lz4), 9 (zlib) or 22 (zstd, auto)\n"
        "      --memory-block-size SIZE\n"
        "                      memory that stays together: a power of two from 4k to 2M\n"
        "                      (default 8k)\n"
        "      --locality-block-size SIZE\n"
        "                      what a fault reads: from 4k to 4M (default 64k)\n"
        "      --order ORDER   access (default), virtual, physical or random\n"
        "      --trace FILE    put what this trace touches first (repeatable)\n"
        "      --keep-duplicates\n"
        "                      store equal pages separately\n"
        "\n"
        "Examples:\n"
        "  halite convert --update-xml stock.save web.save\n"
        "  halite convert --trace 1.trace --trace 2.trace web.save template.save\n"
        "  halite convert --codec zstd --level 19 --locality-block-size 4M web.save small.save\n"
        "  halite convert --to qemu web.save - | ssh other 'cat > stock.save'\n"
        "  halite convert --to raw web.save web.mem\n",
    .old_run = run,
};
