/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/image/convert.h"

#include <errno.h>
#include <sys/stat.h>

#include "halite/base/output.h"
#include "halite/catalogue/image-file.h"
#include "halite/convert/guest.h"
#include "halite/convert/physical-map.h"
#include "halite/convert/trace-merge.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/recorded.h"
#include "halite/read/ancestors.h"
#include "halite/virt/definition.h"
#include "halite/virt/emulator.h"

/* libvirt restores a file with the QEMU that its XML names, and stock QEMU reads no image. */
static bool saved_xml_update(struct halite_libvirt_header *header, bool for_halite,
                             struct halite_error *err)
{
    g_autoptr(xmlDoc) doc = xml_parse(header->xml, err);
    g_autofree char *emulator = NULL;

    if (!doc) {
        return false;
    }
    if (definition_has_halite(doc) == for_halite) {
        return true;
    }
    if (!for_halite) {
        definition_remove_halite(doc);
    } else if ((emulator = emulator_find(err))) {
        definition_add_halite(doc, emulator);
    } else {
        return halite_fail(err, HALITE_INVALID, "cannot find " HALITE_QEMU "; install it first");
    }
    /* GLib allocates with malloc(). */
    free(header->xml);
    header->xml = xml_format(doc);
    return true;
}

static void saved_xml_advise(const struct halite_libvirt_header *header, bool for_halite)
{
    struct halite_error err;
    g_autoptr(xmlDoc) doc = xml_parse(header->xml, &err);

    if (doc && definition_has_halite(doc) != for_halite) {
        progress_note("the file's XML still names %s; --update-xml changes that",
                      for_halite ? "a stock QEMU, which cannot restore it" : "Halite's QEMU");
    }
}

static struct halite_guest *read_guest(const struct halite_saved_file *file, const char *path,
                                       struct halite_error *err)
{
    if (file->content == HALITE_CONTENT_QEMU_STREAM) {
        return halite_guest_read_stream(file->fd, file->base, err);
    }
    AUTO(halite_source) *source = halite_source_from_file(file->fd, file->base, 0, err);
    AUTO(halite_reader) *reader = NULL;
    AUTO(halite_loader) *loader = NULL;

    if (source && !halite_source_is_incremental(source)) {
        loader = halite_loader_open(source, err);
    } else if (source && (reader = halite_reader_open(source, err)) &&
               ancestors_attach(reader, path, err)) {
        loader = halite_loader_from_reader(reader, err);
    }
    return loader
               ? halite_guest_read_image(
                     loader, reader ? halite_reader_info(reader)->block_bytes : source->bytes, err)
               : NULL;
}

static bool replace_trace(struct halite_guest *guest, const struct convert_request *request,
                          struct halite_error *err)
{
    size_t count = g_strv_length((char **)request->traces);
    uint32_t block_pages = request->pack.layout.memory_block_bytes / HALITE_PAGE_BYTES;
    g_autofree struct halite_trace *traces = g_new0(struct halite_trace, count);
    bool ok = true;

    for (size_t i = 0; ok && i < count; i++) {
        ok = trace_load(request->traces[i], guest->machine, &traces[i], err);
    }
    halite_trace_clear(&guest->trace);
    ok = ok && halite_trace_merge(&guest->trace, traces, count, block_pages, err);
    for (size_t i = 0; i < count; i++) {
        halite_trace_clear(&traces[i]);
    }
    return ok;
}

static bool write_guest(const struct convert_request *request, const struct halite_guest *guest,
                        const struct halite_libvirt_header *libvirt, int fd,
                        struct halite_error *err)
{
    struct stat status;

    if (request->target == TO_RAW) {
        bool is_new_file = !is_standard_stream(request->output) && fstat(fd, &status) == 0 &&
                           S_ISREG(status.st_mode);

        return halite_guest_write_raw(guest, fd, is_new_file, err);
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
    return request->target == TO_QEMU ? halite_guest_write_stream(guest, fd, err)
                                      : halite_guest_write_image(guest, fd, &request->pack, err);
}

static void warn_of_unmapped_memory(const struct halite_machine *machine)
{
    for (size_t i = 0; i < machine->block_count; i++) {
        const struct halite_ram_block *block = &machine->blocks[i];
        uint32_t last_page = block->first_page + block->page_count - 1;
        uint64_t address;

        if (halite_ram_block_is_memory(block) &&
            !halite_page_address(machine, last_page, &address)) {
            progress_note("memory with no known guest address is left out: %s", block->name);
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

static void describe(json_object *result, const struct convert_request *request,
                     const struct halite_guest *guest, int out)
{
    static const char *const target_names[] = { "halite", "qemu", "raw" };
    struct stat status;

    json_add_text(result, "input", request->input);
    json_add_text(result, "output", request->output);
    json_add_text(result, "format", target_names[request->target]);
    json_add_number(result, "ram_bytes",
                    halite_machine_ram_pages(guest->machine) * HALITE_PAGE_BYTES);
    if (fstat(out, &status) == 0 && S_ISREG(status.st_mode)) {
        json_add_number(result, "size_bytes", (uint64_t)status.st_size);
    } else {
        json_add_null(result, "size_bytes");
    }
}

static bool convert_file(const struct convert_request *request, const char *input,
                         json_object *result, struct halite_error *err)
{
    bool to_stdout = is_standard_stream(request->output);

    if (!output_check(request->output, true, request->traces,
                      g_strv_length((char **)request->traces), err) ||
        !output_check(request->output, request->force, &input, 1, err)) {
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
    AUTO(halite_saved_file) *file = halite_saved_file_open(in, err);
    AUTO(halite_guest) *guest = file ? read_guest(file, input, err) : NULL;
    int out = output ? halite_output_fd(output) : STDOUT_FILENO;

    if (!guest) {
        return halite_fail_prefix(err, "%s", input_name(input));
    }
    if (*request->traces && !replace_trace(guest, request, err)) {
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
    if (request->target == TO_RAW) {
        warn_of_unmapped_memory(guest->machine);
    } else if (file->libvirt) {
        saved_xml_advise(file->libvirt, request->target == TO_HALITE);
    }
    if (!(output ? halite_output_commit(output, err) : halite_sync(out, err))) {
        return false;
    }
    describe(result, request, guest, out);
    return true;
}

json_object *convert_run(const struct convert_request *request, struct halite_error *err)
{
    g_autoptr(json_object) result = json_object_new_object();
    AUTO(history) *h = NULL;

    if (history_is_reference(request->input) &&
        !(h = history_open(request->uri, request->input, HALITE_READ, err))) {
        return NULL;
    }
    if (h && !h->checkpoint->memory) {
        return halite_fail_null(err, HALITE_INVALID,
                                "%s has no memory to convert, because the domain was shut off or "
                                "only its disks were taken",
                                request->input);
    }
    g_autofree char *path =
        h ? halite_memory_path(h->catalogue, h->checkpoint->memory) : g_strdup(request->input);

    return convert_file(request, path, result, err) ? g_steal_pointer(&result) : NULL;
}
