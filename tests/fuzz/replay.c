/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Runs a fuzz target on every file in some directories, with any compiler. */
#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "halite/base/io.h"
#include "tests/fuzz/fuzz.h"

static void replay(int directory, const char *name)
{
    AUTO_CLOSE int fd = openat(directory, name, O_RDONLY | O_CLOEXEC);
    struct halite_error err;
    struct stat status;

    require(fd >= 0 && fstat(fd, &status) == 0);
    AUTO_FREE uint8_t *data = halite_alloc((size_t)status.st_size, 1, &err);

    require(data && halite_read_at(fd, data, (size_t)status.st_size, 0, &err));
    fprintf(stderr, "%s\n", name);
    LLVMFuzzerTestOneInput(data, (size_t)status.st_size);
}

int main(int argc, char **argv)
{
    unsigned count = 0;

    for (int i = 1; i < argc; i++) {
        /* A target that has found nothing has no directory of findings. */
        DIR *directory = opendir(argv[i]);

        if (!directory) {
            continue;
        }
        for (const struct dirent *entry; (entry = readdir(directory));) {
            if (entry->d_name[0] != '.') {
                replay(dirfd(directory), entry->d_name);
                count++;
            }
        }
        closedir(directory);
    }
    require(count);
    return EXIT_SUCCESS;
}
