/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * While the template is being filled, RAM is registered for minor faults too, since a page that is
 * in the file may not be right yet. Between faults the thread sweeps through RAM and maps what has
 * come. Once all is in, a last sweep maps the zero page over the holes: left to the kernel, a write
 * to one would take a page in the template as well as one in the clone.
 *
 * The thread reads the userfaultfd even after a takeover, and relays faults to the engine. The
 * kernel may unmap a shared page at any time, and an engine places no page twice.
 */
#include "restore-daemon/client/template-client.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>

#include "halite/base/util.h"

#define TICK_MS 10
#define FAULT_BATCH 32u
/* Words of the bitmaps that a sweep looks at, and that it acts on, before it looks for faults. */
#define SWEEP_WORDS 65536u
#define SWEEP_BUSY_WORDS 16u
#define WAITING_US 1000000
/* A template that ends with its last clone can take the connection of the next with it. */
#define JOIN_TRIES 2u

struct waiter {
    uint32_t page;
    uint64_t since_us, asked_us;
};

/* One pass through RAM. */
struct sweep {
    bool is_under_way, has_hot, is_last;
    uint32_t page;
    uint64_t pulse;
};

struct halite_template_client {
    /* Constant once the thread starts. */
    struct halite_template *tmpl;
    const struct halite_template_progress *progress;
    struct halite_uffd_ram ram; /* With a duplicate of the fd. */
    int socket, wake_fd, relay_in_fd, relay_out_fd;
    uint32_t server_pid;
    struct halite_id image_id;
    bool was_whole; /* From the start, so that the kernel can map its data unaided. */

    /* The owner's. */
    pthread_t thread;
    bool has_thread, told_hurry;
    struct halite_heartbeat heartbeat;
    uint64_t pulse, earlier_read_bytes, earlier_reads;

    /* Requests to the thread, and its state. Only `has_failed` publishes anything: the error. */
    atomic_bool stopping, is_taken_over, is_supplied;
    atomic_bool is_warming, has_hung_up, has_failed;
    _Atomic uint64_t waiting_since_us; /* Of the oldest waiter, or 0. */
    struct halite_error error;

    pthread_mutex_t lock; /* Guards the counts. */
    struct halite_fault_stats faults;
    uint64_t zero_faults;

    /* The thread's. */
    struct waiter *waiters; /* The oldest first. */
    size_t waiter_count, waiter_capacity;
    uint64_t *swept; /* A bit for each page. */
    struct sweep sweep;
};
DEFINE_AUTO(halite_template_client)

/* Gives the one fd that comes with the answer. */
static bool request_fd(int socket, struct halite_message *message, const struct halite_fds *sent,
                       enum halite_message_type answer, const struct halite_daemon *daemon, int *fd,
                       struct halite_error *err)
{
    HALITE_AUTO_FDS fds = { 0 };

    if (!halite_client_request(socket, message, sent, answer, &fds,
                               (uint64_t)daemon->timeout_ms * HALITE_STARTING_TIMEOUTS, err)) {
        return false;
    }
    if (fds.count != 1) {
        return halite_fail(err, HALITE_CORRUPT, "its answer is malformed");
    }
    *fd = take_fd(&fds.fds[0]);
    return true;
}

static bool ask(struct halite_template_client *client, const struct halite_daemon *daemon,
                const struct halite_message *join, const struct halite_fds *files,
                struct halite_error *err)
{
    AUTO_CLOSE int worker = halite_client_dial(daemon, err);
    struct halite_message message = *join;
    int fd;

    close_fd(&client->socket);
    if (worker < 0 ||
        !request_fd(worker, &message, files, HALITE_MESSAGE_JOINED, daemon, &client->socket, err) ||
        !request_fd(client->socket, &message, NULL, HALITE_MESSAGE_TEMPLATE, daemon, &fd, err)) {
        return false;
    }
    client->server_pid = message.welcome.pid;
    client->tmpl = halite_template_open(fd, join->join.page_count, err);
    return client->tmpl;
}

struct halite_template_client *halite_template_client_join(
    const struct halite_daemon *daemon, int fd, const struct halite_reader *reader,
    const struct halite_engine_options *options, bool io_uring, struct halite_error *err)
{
    AUTO(halite_template_client) *client = halite_alloc(1, sizeof(*client), err);
    const struct halite_source *source = halite_reader_source(reader);
    struct halite_fds files = { { fd }, 1 };
    struct halite_message join = {
        .type = HALITE_MESSAGE_JOIN,
        .flags = halite_client_pace_flags(options, io_uring) |
                 (halite_reader_info(reader)->is_index_only ? HALITE_JOIN_INDEX_ONLY : 0),
        .join = { .version = HALITE_PROTOCOL_VERSION,
                  .page_count = halite_reader_machine(reader)->page_count,
                  .bases = { source->base } },
    };

    if (!client) {
        return NULL;
    }
    client->socket = client->wake_fd = client->relay_in_fd = client->relay_out_fd = -1;
    client->ram.uffd = -1;
    pthread_mutex_init(&client->lock, NULL);
    memcpy(join.join.image_id, halite_reader_info(reader)->id, HALITE_IMAGE_ID_BYTES);
    for (uint32_t i = 0; i < source->annex.ancestor_count; i++) {
        join.join.bases[files.count] = source->annex.ancestors[i]->base;
        files.fds[files.count++] = source->annex.ancestors[i]->fd;
    }
    for (unsigned tries = 1; !ask(client, daemon, &join, &files, err); tries++) {
        if (err->code != HALITE_CANCELLED || tries == JOIN_TRIES) {
            return halite_fail_prefix_null(err, "halited could not share its template's memory");
        }
    }
    memcpy(&client->image_id, join.join.image_id, sizeof(client->image_id));
    client->progress = client->tmpl->progress;
    client->was_whole = client->progress->is_whole;
    client->is_warming = options->fill && !client->was_whole;
    client->earlier_read_bytes = client->progress->read_bytes;
    client->earlier_reads = client->progress->reads;
    client->heartbeat.timeout_ms = daemon->timeout_ms;
    return TAKE(client);
}

void halite_template_client_free(struct halite_template_client *client)
{
    if (!client) {
        return;
    }
    halite_template_client_stop(client);
    halite_template_free(client->tmpl);
    close_fd(&client->socket);
    close_fd(&client->wake_fd);
    close_fd(&client->relay_in_fd);
    close_fd(&client->relay_out_fd);
    close_fd(&client->ram.uffd);
    pthread_mutex_destroy(&client->lock);
    free(client);
}

const struct halite_template *
halite_template_client_template(const struct halite_template_client *client)
{
    return client->tmpl;
}

uint32_t halite_template_client_server_pid(const struct halite_template_client *client)
{
    return client->server_pid;
}

bool halite_template_client_is_of(const struct halite_template_client *client,
                                  const struct halite_reader *reader)
{
    return memcmp(&client->image_id, halite_reader_info(reader)->id, sizeof(client->image_id)) == 0;
}

static uint64_t address_of(const struct halite_template_client *client,
                           const struct halite_ram_block *block, uint32_t page)
{
    return client->ram.addresses[block - client->ram.machine->blocks] +
           (page - block->first_page) * HALITE_PAGE_BYTES;
}

/* Places those pages of a word of the bitmaps that are in `mask`: data, or else zeros. */
static bool place(const struct halite_template_client *client, uint32_t first_page, uint64_t mask,
                  struct halite_error *err)
{
    const struct halite_ram_block *block = halite_machine_block_of(client->ram.machine, first_page);
    uint32_t limit = MIN(64, block->first_page + block->page_count - first_page);

    for (uint32_t start = 0, end; start < limit; start = end + 1) {
        for (end = start; end < limit && mask >> end & 1;) {
            end++;
        }
        uint32_t page = first_page + start;
        uint64_t address = address_of(client, block, page);

        if (halite_template_suits(block)
                ? !halite_template_give(client->tmpl, page, end - start, NULL, client->ram.uffd,
                                        address, err)
                : !halite_template_copy(client->tmpl, page, end - start, client->ram.uffd, address,
                                        err)) {
            return false;
        }
    }
    return true;
}

/* Whether every page that the template lacks is zero, or has been placed by the engine. */
static bool is_complete(const struct halite_template_client *client)
{
    return client->progress->is_whole || client->is_supplied;
}

/* Returns whether that is all that this thread has to do for the waiter. */
static bool pass_on(const struct halite_template_client *client, struct waiter *waiter)
{
    struct halite_message message;
    struct halite_error ignored; /* It is asked for again. */
    uint64_t now_us = halite_now_us();

    if (client->is_taken_over) {
        return halite_uffd_relay(
            client->relay_in_fd,
            address_of(client, halite_machine_block_of(client->ram.machine, waiter->page),
                       waiter->page));
    }
    if (now_us - waiter->asked_us >= TICK_MS * UINT64_C(1000)) {
        message.type = HALITE_MESSAGE_WANT;
        message.flags = 0;
        message.want.page = waiter->page;
        waiter->asked_us = now_us;
        halite_message_send(client->socket, &message, NULL, 0, &ignored);
    }
    return false;
}

static bool answer_waiters(struct halite_template_client *client, struct halite_error *err)
{
    const struct halite_template *tmpl = client->tmpl;
    bool complete = is_complete(client);
    size_t kept = 0;

    for (size_t i = 0; i < client->waiter_count; i++) {
        struct waiter *waiter = &client->waiters[i];
        uint32_t word = waiter->page / 64;
        uint64_t known = complete ? UINT64_MAX : tmpl->data[word] | tmpl->zero[word];

        if (!(known >> waiter->page % 64 & 1)) {
            if (!pass_on(client, waiter)) {
                client->waiters[kept++] = *waiter;
            }
            continue;
        }
        if (!place(client, word * 64, known, err)) {
            return false;
        }
        pthread_mutex_lock(&client->lock);
        if (halite_template_has_data(tmpl, waiter->page)) {
            halite_fault_stats_add(&client->faults, halite_now_us() - waiter->since_us);
        } else {
            client->zero_faults++;
        }
        pthread_mutex_unlock(&client->lock);
    }
    client->waiter_count = kept;
    client->waiting_since_us = kept ? client->waiters->since_us : 0;
    return true;
}

static bool is_awaited(const struct halite_template_client *client, uint32_t page)
{
    for (size_t i = 0; i < client->waiter_count; i++) {
        if (client->waiters[i].page == page) {
            return true;
        }
    }
    return false;
}

static bool take_faults(struct halite_template_client *client, struct halite_error *err)
{
    struct halite_fault faults[FAULT_BATCH];
    int count = halite_uffd_read(client->ram.uffd, faults, FAULT_BATCH, err);

    if (count < 0 || !halite_grow(&client->waiters, &client->waiter_capacity,
                                  client->waiter_count + FAULT_BATCH, sizeof(struct waiter), err)) {
        return false;
    }
    for (int i = 0; i < count; i++) {
        uint32_t page = halite_machine_page_mapped(client->ram.machine, client->ram.addresses,
                                                   faults[i].address);

        if (page == HALITE_NO_PAGE) {
            return halite_fail(err, HALITE_INVALID,
                               "the guest faulted at an address outside the image's RAM");
        }
        if (!is_awaited(client, page)) {
            client->waiters[client->waiter_count++] = (struct waiter){ page, halite_now_us(), 0 };
        }
    }
    return true;
}

/* What the sweep has to place of the word that it has come to. */
static uint64_t due_in_word(const struct halite_template_client *client)
{
    uint32_t page = client->sweep.page;
    uint64_t data = client->tmpl->data[page / 64];
    uint64_t due = (client->sweep.is_last ? UINT64_MAX : data) & ~client->swept[page / 64];
    const struct halite_ram_block *block =
        due ? halite_machine_block_of(client->ram.machine, page) : NULL;

    if (!block) {
        return 0;
    }
    return client->was_whole && halite_template_suits(block) ? due & ~data : due;
}

static bool advance_sweep(struct halite_template_client *client, struct halite_error *err)
{
    struct sweep *sweep = &client->sweep;

    if (!sweep->is_under_way && !sweep->is_last &&
        (is_complete(client) || client->progress->pulse != sweep->pulse)) {
        *sweep = (struct sweep){ .is_under_way = true, .pulse = client->progress->pulse };
        sweep->has_hot = client->progress->has_hot;
        sweep->is_last = is_complete(client);
    }
    for (unsigned seen = 0, busy = 0;
         sweep->is_under_way && seen < SWEEP_WORDS && busy < SWEEP_BUSY_WORDS; seen++) {
        uint64_t due = due_in_word(client);

        if (due) {
            if (!place(client, sweep->page, due, err)) {
                return false;
            }
            client->swept[sweep->page / 64] |= due;
            busy++;
        }
        sweep->page += 64;
        sweep->is_under_way = sweep->page < client->tmpl->page_count;
    }
    if (!sweep->is_under_way && sweep->has_hot) {
        client->is_warming = false;
    }
    return true;
}

static void read_socket(struct halite_template_client *client)
{
    struct halite_message message;
    struct halite_error err;

    if (!halite_message_receive(client->socket, &message, NULL, 0, &err) &&
        err.os_errno != ETIMEDOUT) {
        client->has_hung_up = true;
    }
}

static bool is_swept(const struct halite_template_client *client)
{
    return client->sweep.is_last && !client->sweep.is_under_way;
}

/* A template that was given up on can become whole long before the engine is done with RAM. */
static void *serve(void *opaque)
{
    struct halite_template_client *client = opaque;
    struct pollfd fds[] = { { client->ram.uffd, POLLIN, 0 },
                            { client->socket, POLLIN, 0 },
                            { client->wake_fd, POLLIN, 0 } };

    while (!client->stopping && !(client->is_supplied && is_swept(client))) {
        bool is_busy = client->sweep.is_under_way || (is_complete(client) && !is_swept(client));

        fds[1].fd = client->has_hung_up ? -1 : client->socket;
        poll(fds, ARRAY_COUNT(fds), is_busy ? 0 : TICK_MS);
        if (fds[1].revents) {
            read_socket(client);
        }
        if (fds[2].revents) {
            halite_event_clear(client->wake_fd);
        }
        if ((fds[0].revents && !take_faults(client, &client->error)) ||
            !answer_waiters(client, &client->error) || !advance_sweep(client, &client->error)) {
            client->has_failed = true;
            break;
        }
    }
    return NULL;
}

/* Registering comes before emptying, so that no access meanwhile can leave a wrong page there. */
static bool register_block(const struct halite_template_client *client,
                           const struct halite_ram_block *block, uint8_t *host,
                           struct halite_error *err)
{
    size_t bytes = block->page_count * HALITE_PAGE_BYTES;
    bool maps = halite_template_suits(block);

    return (!maps ||
            halite_template_map(client->tmpl, block->first_page, block->page_count, host, err)) &&
           (maps && !client->was_whole ? halite_uffd_register_minor : halite_uffd_register)(
               client->ram.uffd, (uintptr_t)host, bytes, err) &&
           (madvise(host, bytes, MADV_DONTNEED) == 0 ||
            halite_fail_errno(err, errno, "cannot empty guest RAM"));
}

static bool keep_uffd(struct halite_template_client *client, int uffd, struct halite_error *err)
{
    return (client->ram.uffd = fcntl(uffd, F_DUPFD_CLOEXEC, 0)) >= 0 ||
           halite_fail_errno(err, errno, "cannot keep the userfaultfd");
}

bool halite_template_client_start(struct halite_template_client *client,
                                  const struct halite_mapping *mappings, struct halite_uffd_ram ram,
                                  struct halite_error *err)
{
    client->ram = ram;
    if (!keep_uffd(client, ram.uffd, err) || (client->wake_fd = halite_event_new(err)) < 0 ||
        !halite_uffd_relay_new(&client->relay_out_fd, &client->relay_in_fd, err) ||
        !(client->swept = halite_bitmap_new(ram.machine->page_count, err))) {
        return false;
    }
    for (size_t i = 0; i < ram.machine->block_count; i++) {
        if (!register_block(client, &ram.machine->blocks[i], mappings[i].host, err)) {
            return false;
        }
    }
    client->heartbeat.polled_us = halite_now_us();
    client->has_thread =
        halite_thread_start(&client->thread, "halite-template", serve, client, err);
    return client->has_thread;
}

bool halite_template_client_is_warming(const struct halite_template_client *client)
{
    return client->is_warming && !client->is_taken_over;
}

bool halite_template_client_poll(struct halite_template_client *client, bool hurry,
                                 struct halite_engine_status *status, struct halite_error *err)
{
    const struct halite_template_progress *progress = client->progress;
    /* Noted first, since a process that has filled the template is free to go. */
    bool has_hung_up = client->has_hung_up, is_whole = progress->is_whole;
    uint64_t since_us = client->waiting_since_us, pulse = progress->pulse;
    struct halite_message message;

    *status = (struct halite_engine_status){
        .state = is_whole ? HALITE_ENGINE_DONE : HALITE_ENGINE_RUNNING,
        .waiting = since_us && halite_now_us() - since_us >= WAITING_US,
        .stats = { .read_bytes = progress->read_bytes - client->earlier_read_bytes,
                   .reads = progress->reads - client->earlier_reads,
                   .installed_blocks = progress->installed_blocks,
                   .installed_pages = progress->installed_pages },
    };
    pthread_mutex_lock(&client->lock);
    status->stats.faults = client->faults;
    status->stats.zero_faults = client->zero_faults;
    pthread_mutex_unlock(&client->lock);
    if (is_whole) {
        return true;
    }
    if (has_hung_up) {
        return halite_fail(err, HALITE_IO, "it died or closed the connection");
    }
    if (hurry && !client->told_hurry) {
        message.type = HALITE_MESSAGE_HURRY;
        message.flags = 0;
        client->told_hurry = halite_message_send(client->socket, &message, NULL, 0, err);
    }
    bool has_beaten = pulse != client->pulse;

    client->pulse = pulse;
    return halite_heartbeat_check(&client->heartbeat, has_beaten, err);
}

bool halite_template_client_await(struct halite_template_client *client, int uffd,
                                  struct halite_error *err)
{
    struct halite_engine_status status;

    client->heartbeat.polled_us = halite_now_us();
    while (halite_template_client_poll(client, true, &status, err)) {
        if (status.state == HALITE_ENGINE_DONE) {
            return keep_uffd(client, uffd, err);
        }
        if (poll(&(struct pollfd){ client->socket, POLLIN, 0 }, 1, TICK_MS) > 0) {
            read_socket(client);
        }
    }
    return halite_fail_prefix(err, "halited could not fill its template");
}

static bool supply(void *opaque, uint32_t first_page, uint32_t count, const uint8_t *bytes,
                   struct halite_error *err)
{
    const struct halite_template_client *client = opaque;
    const struct halite_ram_block *block = halite_machine_block_of(client->ram.machine, first_page);
    uint64_t address = address_of(client, block, first_page);

    return halite_template_suits(block)
               ? halite_template_give(client->tmpl, first_page, count, bytes, client->ram.uffd,
                                      address, err)
               : halite_uffd_fill(client->ram.uffd, address, bytes, count * HALITE_PAGE_BYTES, err);
}

int halite_template_client_take_over(struct halite_template_client *client,
                                     struct halite_installer *installer)
{
    *installer = (struct halite_installer){ supply, client };
    client->is_taken_over = true;
    halite_event_signal(client->wake_fd);
    return client->relay_out_fd;
}

bool halite_template_client_check(const struct halite_template_client *client,
                                  struct halite_error *err)
{
    if (client->has_failed) {
        *err = client->error;
        return false;
    }
    return true;
}

static void join_thread(struct halite_template_client *client)
{
    if (client->has_thread) {
        halite_event_signal(client->wake_fd);
        pthread_join(client->thread, NULL);
        client->has_thread = false;
    }
    free(TAKE(client->waiters));
    free(TAKE(client->swept));
}

bool halite_template_client_finish(struct halite_template_client *client, struct halite_error *err)
{
    client->is_supplied = true;
    join_thread(client);
    return halite_template_client_check(client, err);
}

void halite_template_client_stop(struct halite_template_client *client)
{
    client->stopping = true;
    join_thread(client);
}

void halite_template_client_discard(const struct halite_template_client *client, uint8_t *host,
                                    size_t bytes)
{
    halite_template_discard(client->ram.uffd, host, bytes);
}
