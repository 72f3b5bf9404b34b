/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/transfer/remote-memory.h"

#include "halite/catalogue/catalogue.h"
#include "halite/ops/transfer/fetch-job.h"
#include "halite/read/source-fetchers.h"
#include "halite/virt/paths.h"
#include "halite/virt/restore-socket.h"

/* QEMU takes memory only from root. */
bool remote_memory_can_be_served(const struct location *location,
                                 const struct halite_manifest *manifest)
{
    return location->plain->is_on_network && geteuid() == 0 &&
           halite_remote_image_has_pieces(manifest);
}

static bool take_lease(struct remote_memory *memory, struct halite_error *err)
{
    struct location *location = memory->location;
    const struct halite_part *part =
        halite_manifest_find(memory->manifest, HALITE_PART_MEMORY, NULL);

    return !(memory->lease = halite_lock_lease(&location->transfer, &part->object, err)) ||
           location_confirm(location, memory->manifest, err);
}

struct remote_memory *remote_memory_open(struct location *location,
                                         const struct halite_manifest *manifest,
                                         struct halite_error *err)
{
    AUTO(remote_memory) *memory = g_new(struct remote_memory, 1);

    *memory = (struct remote_memory){ location, manifest, .fetch_job = -1 };
    if (!halite_remote_image_has_pieces(manifest)) {
        return halite_fail_null(
            err, HALITE_INVALID,
            "the memory of %s cannot be read where it is; use 'halite pull' first",
            location->full_name);
    }
    return location_find_cache(&memory->cache, location->plain->is_on_network, err) &&
                   take_lease(memory, err)
               ? TAKE(memory)
               : NULL;
}

void remote_memory_free(struct remote_memory *memory)
{
    if (memory) {
        close_fd(&memory->fetch_job);
        halite_reader_free(memory->reader);
        halite_lock_free(memory->lease);
        g_free(memory);
    }
}

bool remote_memory_start_fetcher(struct remote_memory *memory, virConnect *connection,
                                 const GPtrArray *domains, int shared_fd, struct halite_error *err)
{
    g_autoptr(GPtrArray) clients = g_ptr_array_new_with_free_func(g_free);
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));
    struct halite_fetchers_name name;

    if (shared_fd >= 0) {
        if (!halite_fetchers_name(shared_fd, &name, err)) {
            return false;
        }
        g_ptr_array_add(clients, g_strdup(name.text));
    }
    FOR_EACH (const char, domain, domains) {
        g_ptr_array_add(clients, path_of_pid(connection, domain));
    }
    return (memory->fetch_job = fetch_job_submit(root, memory->location, memory->manifest, clients,
                                                 memory->lease != NULL, err)) >= 0;
}

bool remote_memory_load(struct remote_memory *memory, struct halite_error *err)
{
    memory->reader = halite_remote_image_open(&memory->location->transfer, memory->manifest,
                                              &memory->cache, NULL, err);
    if (memory->reader && memory->cache.may_add &&
        !halite_cached_object_is_kept(halite_reader_source(memory->reader))) {
        progress_note("the guest's memory does not fit in the cache, %s, or other users can write "
                      "there, so it "
                      "is fetched more slowly; see HALITE_CACHE_SIZE and HALITE_CACHE_DIR",
                      memory->cache.directory);
    }
    return memory->reader;
}

static pid_t find_qemu(const struct recover_request *request, struct halite_error *err)
{
    guint64 pid = 0;

    if (!request->is_pid) {
        g_autoptr(virDomain) domain = virt_open_domain(request->uri, request->domain, err);

        return domain ? virt_qemu_pid(domain, err) : 0;
    }
    if (!g_ascii_string_to_unsigned(request->domain, 10, 1, INT_MAX, &pid, NULL)) {
        halite_error_set(err, HALITE_INVALID, "with --pid, give QEMU's process id, not '%s'",
                         request->domain);
    }
    return (pid_t)pid;
}

static bool recover_from_remote(const struct recover_request *request, pid_t pid,
                                struct halite_error *err)
{
    AUTO(location) *location = location_open(request->copy, request->key_file, false, err);
    AUTO(halite_manifest) *manifest = location ? location_read_manifest(location, err) : NULL;
    AUTO(remote_memory) *memory = manifest ? remote_memory_open(location, manifest, err) : NULL;

    return memory && remote_memory_load(memory, err) &&
           restore_socket_offer(pid, memory->reader, request->copy, false, err);
}

pid_t recover_restore(const struct recover_request *request, struct halite_error *err)
{
    pid_t pid = find_qemu(request, err);

    return pid && (location_is_named(request->copy)
                       ? recover_from_remote(request, pid, err)
                       : restore_socket_recover(pid, request->copy, err))
               ? pid
               : 0;
}
