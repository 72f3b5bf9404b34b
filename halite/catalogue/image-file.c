/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/catalogue/image-file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "halite/catalogue/catalogue.h"
#include "halite/convert/lineage.h"
#include "halite/format/unpack.h"
#include "halite/guest/trace-file.h"
#include "halite/host/template-key.h"

bool is_standard_stream(const char *path)
{
    return strcmp(path, "-") == 0;
}

const char *input_name(const char *path)
{
    return is_standard_stream(path) ? "standard input" : path;
}

void input_fail_to_open(const char *path, struct halite_error *err)
{
    halite_error_set_errno(err, errno, "cannot open %s", input_name(path));
    if (err->os_errno == EACCES) {
        halite_error_advise(err, "use sudo");
    } else if (err->os_errno == ENOENT && !strpbrk(path, "/.")) {
        halite_error_advise(err, "if you mean a checkpoint, name it as DOMAIN@NAME");
    }
}

int input_open(const char *path, struct halite_error *err)
{
    if (is_standard_stream(path) && isatty(STDIN_FILENO)) {
        return halite_fail_fd(err, HALITE_INVALID,
                              "standard input is a terminal; name a file instead");
    }
    int fd = is_standard_stream(path) ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                      : open(path, O_RDONLY | O_NOCTTY | O_CLOEXEC);

    if (fd < 0) {
        input_fail_to_open(path, err);
    }
    return fd;
}

/* A saved clone's ancestors are its template's files, unless copies of those lie beside it. */
static bool attach_template(struct halite_reader *reader, struct halite_error *err)
{
    g_autofree char *root = halite_catalogue_own_root();
    struct halite_template_files files;
    char key[HALITE_ID_TEXT_BYTES];

    halite_id_format(halite_reader_info(reader)->refs->template_key.bytes, key);
    if (!halite_template_key_look_up(root, key, &files, IGNORE_ERROR)) {
        return false;
    }
    g_autofree char *path = g_build_filename(root, files.paths[0], NULL);

    return halite_lineage_attach(reader, path, err) ||
           halite_fail_prefix(err, "it is a clone's save, and needs the template %s", path);
}

bool ancestors_attach(struct halite_reader *reader, const char *path, struct halite_error *err)
{
    if (halite_reader_info(reader)->is_index_only) {
        return halite_fail_index_only(err);
    }
    if (halite_reader_info(reader)->ancestor_count && is_standard_stream(path)) {
        return halite_fail(err, HALITE_INVALID,
                           "it is incremental, and its ancestors lie beside its file; name that");
    }
    return halite_lineage_attach(reader, path, err) ||
           (err->os_errno == ENOENT && halite_reader_info(reader)->refs->has_template_key &&
            attach_template(reader, err));
}

static bool open_reader(struct image_file *image, int fd, struct halite_error *err)
{
    image->file = halite_saved_file_open(fd, err);
    if (!image->file) {
        return false;
    }
    if (image->file->content != HALITE_CONTENT_IMAGE) {
        return halite_fail(err, HALITE_FOREIGN,
                           "this holds a stock QEMU stream, not a Halite image; "
                           "'halite convert' makes one of it");
    }
    image->reader = halite_reader_open_file(image->file->fd, image->file->base, err);
    return image->reader;
}

struct image_file *image_file_open_index(const char *path, struct halite_error *err)
{
    AUTO_CLOSE int fd = input_open(path, err);
    AUTO(image_file) *image = fd < 0 ? NULL : halite_alloc(1, sizeof(*image), err);

    if (image && !open_reader(image, fd, err)) {
        return halite_fail_prefix_null(err, "%s", input_name(path));
    }
    return TAKE(image);
}

struct image_file *image_file_open(const char *path, struct halite_error *err)
{
    AUTO(image_file) *image = image_file_open_index(path, err);

    if (image && !ancestors_attach(image->reader, path, err)) {
        return halite_fail_prefix_null(err, "%s", input_name(path));
    }
    return TAKE(image);
}

void image_file_free(struct image_file *image)
{
    if (image) {
        halite_reader_free(image->reader);
        halite_saved_file_free(image->file);
        free(image);
    }
}

static bool copy_page(const struct image_file *image, struct halite_unpacker *unpacker,
                      uint32_t page, int fd, struct halite_error *err)
{
    static const uint8_t zeros[HALITE_PAGE_BYTES];
    uint32_t number, slot;

    if (!halite_reader_find(image->reader, page, &number, err)) {
        return false;
    }
    if (number == HALITE_NO_BLOCK) {
        return halite_write_all(fd, zeros, sizeof(zeros), err);
    }
    AUTO_FREE uint8_t *record = halite_reader_read_record(image->reader, number, err);
    AUTO(halite_block) *block =
        record ? halite_reader_decode(image->reader, number, record, err) : NULL;
    const struct halite_unit *unit = block ? halite_block_find(block, page, &slot) : NULL;

    if (!unit) {
        return block && halite_fail(err, HALITE_CORRUPT, "block %u lacks page %u", number, page);
    }
    const uint8_t *bytes = halite_unpacker_expand(unpacker, block, unit, err);

    return bytes && halite_write_all(fd, bytes + (slot - unit->first_slot) * HALITE_PAGE_BYTES,
                                     HALITE_PAGE_BYTES, err);
}

bool image_file_copy_ram(const struct image_file *image, const struct halite_ram_block *ram, int fd,
                         struct halite_error *err)
{
    AUTO(halite_unpacker) *unpacker = halite_unpacker_new(err);
    bool is_copied = unpacker;

    for (uint32_t i = 0; is_copied && i < ram->page_count; i++) {
        is_copied = copy_page(image, unpacker, ram->first_page + i, fd, err);
    }
    return is_copied;
}

bool trace_load(const char *path, const struct halite_machine *machine, struct halite_trace *trace,
                struct halite_error *err)
{
    AUTO_CLOSE int fd = input_open(path, err);
    struct halite_input input = halite_input_from_fd(&fd);

    return fd >= 0 && (halite_trace_file_read(&input, machine, trace, err) ||
                       halite_fail_prefix(err, "%s", input_name(path)));
}

static bool status_of(const char *path, int standard_fd, struct stat *status)
{
    return (is_standard_stream(path) ? fstat(standard_fd, status) : stat(path, status)) == 0;
}

bool output_check(const char *path, bool force, const char *const *inputs, size_t input_count,
                  struct halite_error *err)
{
    struct stat output, input;

    if (!status_of(path, STDOUT_FILENO, &output) || S_ISFIFO(output.st_mode) ||
        S_ISCHR(output.st_mode) || S_ISSOCK(output.st_mode)) {
        return true;
    }
    if (S_ISDIR(output.st_mode)) {
        return halite_fail(err, HALITE_INVALID, "%s is a directory; name a file in it", path);
    }
    for (size_t i = 0; i < input_count; i++) {
        if (status_of(inputs[i], STDIN_FILENO, &input) && input.st_dev == output.st_dev &&
            input.st_ino == output.st_ino) {
            return halite_fail(err, HALITE_INVALID,
                               "the output is the same file as %s; write to another name",
                               input_name(inputs[i]));
        }
    }
    return force || is_standard_stream(path) ||
           halite_fail(err, HALITE_INVALID, "%s exists; --force replaces it", path);
}
