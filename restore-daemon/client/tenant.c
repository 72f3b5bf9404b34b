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
#include "restore-daemon/client/tenant.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>

#include "halite/base/util.h"
#include "restore-daemon/client/remote.h"

#define TICK_MS 10
#define FAULT_BATCH 32u
/* Words of the bitmaps that a sweep looks at, and that it acts on, before it looks for faults. */
#define SWEEP_WORDS 65536u
#define SWEEP_BUSY_WORDS 16u
#define WAITING_US 1000000
/* A template that ends with its last clone can take the call of the next with it. */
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

struct halite_tenant {
    /* Constant once the thread starts. */
    struct halite_template *tmpl;
    const struct halite_template_board *board;
    struct halite_uffd_ram ram; /* With a duplicate of the fd. */
    int socket, wake_fd, relay_in_fd, relay_out_fd;
    uint32_t server_pid;
    bool was_whole; /* From the start, so that the kernel can map its data unaided. */

    /* The owner's. */
    pthread_t thread;
    bool has_thread, told_hurry;
    struct halite_silence silence;
    uint64_t pulse, earlier_read_bytes, earlier_reads;

    /* Requests to the thread, and its news. Only `has_failed` publishes anything: the error. */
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
DEFINE_AUTO(halite_tenant)

static bool expect(int socket, enum halite_message_type type, int timeout_ms,
                   struct halite_message *message, int *fd, struct halite_error *err)
{
    HALITE_AUTO_FDS fds = { 0 };

    if (!halite_message_receive(socket, message, &fds, timeout_ms, err)) {
        return false;
    }
    if (message->type == HALITE_MESSAGE_FAILURE) {
        return halite_fail(err, HALITE_UNSUPPORTED, "%s; if it has been upgraded, restart it",
                           message->failure.text);
    }
    if (message->type != type || fds.count != 1) {
        return halite_fail(err, HALITE_CORRUPT, "its answer is malformed");
    }
    *fd = take_fd(&fds.fds[0]);
    return true;
}

static bool ask(struct halite_tenant *tenant, const struct halite_daemon *daemon,
                const struct halite_message *join, const struct halite_fds *files,
                struct halite_error *err)
{
    AUTO_CLOSE int worker = halite_client_dial(daemon, err);
    int timeout_ms = (int)MIN((uint64_t)daemon->timeout_ms * HALITE_STARTING_TIMEOUTS, INT32_MAX);
    struct halite_message answer;
    int fd;

    close_fd(&tenant->socket);
    /* If the daemon has refused us and hung up, its reason is still there to be read. */
    if (worker < 0 ||
        (!halite_message_send(worker, join, files, timeout_ms, err) && err->os_errno != EPIPE) ||
        !expect(worker, HALITE_MESSAGE_JOINED, timeout_ms, &answer, &tenant->socket, err) ||
        !expect(tenant->socket, HALITE_MESSAGE_TEMPLATE, timeout_ms, &answer, &fd, err)) {
        return false;
    }
    tenant->server_pid = answer.welcome.pid;
    tenant->tmpl = halite_template_open(fd, join->join.page_count, err);
    return tenant->tmpl;
}

struct halite_tenant *halite_tenant_join(const struct halite_daemon *daemon, int fd,
                                         const struct halite_reader *reader,
                                         const struct halite_engine_options *options, bool io_uring,
                                         struct halite_error *err)
{
    AUTO(halite_tenant) *tenant = halite_alloc(1, sizeof(*tenant), err);
    const struct halite_source *source = halite_reader_source(reader);
    struct halite_fds files = { { fd }, 1 };
    struct halite_message join = {
        .type = HALITE_MESSAGE_JOIN,
        .flags = halite_remote_pace_flags(options, io_uring),
        .join = { .version = HALITE_PROTOCOL_VERSION,
                  .page_count = halite_reader_machine(reader)->page_count,
                  .bases = { source->base } },
    };

    if (!tenant) {
        return NULL;
    }
    tenant->socket = tenant->wake_fd = tenant->relay_in_fd = tenant->relay_out_fd = -1;
    tenant->ram.uffd = -1;
    pthread_mutex_init(&tenant->lock, NULL);
    memcpy(join.join.image_id, halite_reader_info(reader)->id, HALITE_IMAGE_ID_BYTES);
    for (uint32_t i = 0; i < source->annex.ancestor_count; i++) {
        join.join.bases[files.count] = source->annex.ancestors[i]->base;
        files.fds[files.count++] = source->annex.ancestors[i]->fd;
    }
    for (unsigned tries = 1; !ask(tenant, daemon, &join, &files, err); tries++) {
        if (err->code != HALITE_CANCELLED || tries == JOIN_TRIES) {
            halite_error_prefix(err, "halited gave no template");
            return NULL;
        }
    }
    tenant->board = tenant->tmpl->board;
    tenant->was_whole = tenant->board->is_whole;
    tenant->is_warming = options->fill && !tenant->was_whole;
    tenant->earlier_read_bytes = tenant->board->read_bytes;
    tenant->earlier_reads = tenant->board->reads;
    tenant->silence.timeout_ms = daemon->timeout_ms;
    return TAKE(tenant);
}

void halite_tenant_free(struct halite_tenant *tenant)
{
    if (!tenant) {
        return;
    }
    halite_tenant_stop(tenant);
    halite_template_free(tenant->tmpl);
    close_fd(&tenant->socket);
    close_fd(&tenant->wake_fd);
    close_fd(&tenant->relay_in_fd);
    close_fd(&tenant->relay_out_fd);
    close_fd(&tenant->ram.uffd);
    pthread_mutex_destroy(&tenant->lock);
    free(tenant);
}

const struct halite_template *halite_tenant_template(const struct halite_tenant *tenant)
{
    return tenant->tmpl;
}

uint32_t halite_tenant_server_pid(const struct halite_tenant *tenant)
{
    return tenant->server_pid;
}

static uint64_t address_of(const struct halite_tenant *tenant, const struct halite_ram_block *block,
                           uint32_t page)
{
    return tenant->ram.addresses[block - tenant->ram.machine->blocks] +
           (page - block->first_page) * HALITE_PAGE_BYTES;
}

/* Places those pages of a word of the bitmaps that are in `mask`: data, or else zeros. */
static bool place(const struct halite_tenant *tenant, uint32_t first_page, uint64_t mask,
                  struct halite_error *err)
{
    const struct halite_ram_block *block = halite_machine_block_of(tenant->ram.machine, first_page);
    uint32_t limit = MIN(64, block->first_page + block->page_count - first_page);

    for (uint32_t start = 0, end; start < limit; start = end + 1) {
        for (end = start; end < limit && mask >> end & 1;) {
            end++;
        }
        uint32_t page = first_page + start;
        uint64_t address = address_of(tenant, block, page);

        if (halite_template_suits(block)
                ? !halite_template_give(tenant->tmpl, page, end - start, NULL, tenant->ram.uffd,
                                        address, err)
                : !halite_template_copy(tenant->tmpl, page, end - start, tenant->ram.uffd, address,
                                        err)) {
            return false;
        }
    }
    return true;
}

/* Whether every page that the template lacks is zero, or has been placed by the engine. */
static bool is_complete(const struct halite_tenant *tenant)
{
    return tenant->board->is_whole || tenant->is_supplied;
}

/* Returns whether that is all that this thread has to do for the waiter. */
static bool pass_on(const struct halite_tenant *tenant, struct waiter *waiter)
{
    struct halite_message message;
    struct halite_error ignored; /* It is asked for again. */
    uint64_t now_us = halite_now_us();

    if (tenant->is_taken_over) {
        return halite_uffd_relay(
            tenant->relay_in_fd,
            address_of(tenant, halite_machine_block_of(tenant->ram.machine, waiter->page),
                       waiter->page));
    }
    if (now_us - waiter->asked_us >= TICK_MS * UINT64_C(1000)) {
        message.type = HALITE_MESSAGE_WANT;
        message.flags = 0;
        message.want.page = waiter->page;
        waiter->asked_us = now_us;
        halite_message_send(tenant->socket, &message, NULL, 0, &ignored);
    }
    return false;
}

static bool answer_waiters(struct halite_tenant *tenant, struct halite_error *err)
{
    const struct halite_template *tmpl = tenant->tmpl;
    bool complete = is_complete(tenant);
    size_t kept = 0;

    for (size_t i = 0; i < tenant->waiter_count; i++) {
        struct waiter *waiter = &tenant->waiters[i];
        uint32_t word = waiter->page / 64;
        uint64_t known = complete ? UINT64_MAX : tmpl->data[word] | tmpl->zero[word];

        if (!(known >> waiter->page % 64 & 1)) {
            if (!pass_on(tenant, waiter)) {
                tenant->waiters[kept++] = *waiter;
            }
            continue;
        }
        if (!place(tenant, word * 64, known, err)) {
            return false;
        }
        pthread_mutex_lock(&tenant->lock);
        if (halite_template_has_data(tmpl, waiter->page)) {
            halite_fault_stats_add(&tenant->faults, halite_now_us() - waiter->since_us);
        } else {
            tenant->zero_faults++;
        }
        pthread_mutex_unlock(&tenant->lock);
    }
    tenant->waiter_count = kept;
    tenant->waiting_since_us = kept ? tenant->waiters->since_us : 0;
    return true;
}

static bool is_awaited(const struct halite_tenant *tenant, uint32_t page)
{
    for (size_t i = 0; i < tenant->waiter_count; i++) {
        if (tenant->waiters[i].page == page) {
            return true;
        }
    }
    return false;
}

static bool take_faults(struct halite_tenant *tenant, struct halite_error *err)
{
    struct halite_fault faults[FAULT_BATCH];
    int count = halite_uffd_read(tenant->ram.uffd, faults, FAULT_BATCH, err);

    if (count < 0 || !halite_grow(&tenant->waiters, &tenant->waiter_capacity,
                                  tenant->waiter_count + FAULT_BATCH, sizeof(struct waiter), err)) {
        return false;
    }
    for (int i = 0; i < count; i++) {
        uint32_t page = halite_machine_page_mapped(tenant->ram.machine, tenant->ram.addresses,
                                                   faults[i].address);

        if (page == HALITE_NO_PAGE) {
            return halite_fail(err, HALITE_INVALID, "a fault lies outside the image's RAM");
        }
        if (!is_awaited(tenant, page)) {
            tenant->waiters[tenant->waiter_count++] = (struct waiter){ page, halite_now_us(), 0 };
        }
    }
    return true;
}

/* What the sweep has to place of the word that it has come to. */
static uint64_t due_in_word(const struct halite_tenant *tenant)
{
    uint32_t page = tenant->sweep.page;
    uint64_t data = tenant->tmpl->data[page / 64];
    uint64_t due = (tenant->sweep.is_last ? UINT64_MAX : data) & ~tenant->swept[page / 64];
    const struct halite_ram_block *block =
        due ? halite_machine_block_of(tenant->ram.machine, page) : NULL;

    if (!block) {
        return 0;
    }
    return tenant->was_whole && halite_template_suits(block) ? due & ~data : due;
}

static bool advance_sweep(struct halite_tenant *tenant, struct halite_error *err)
{
    struct sweep *sweep = &tenant->sweep;

    if (!sweep->is_under_way && !sweep->is_last &&
        (is_complete(tenant) || tenant->board->pulse != sweep->pulse)) {
        *sweep = (struct sweep){ .is_under_way = true, .pulse = tenant->board->pulse };
        sweep->has_hot = tenant->board->has_hot;
        sweep->is_last = is_complete(tenant);
    }
    for (unsigned seen = 0, busy = 0;
         sweep->is_under_way && seen < SWEEP_WORDS && busy < SWEEP_BUSY_WORDS; seen++) {
        uint64_t due = due_in_word(tenant);

        if (due) {
            if (!place(tenant, sweep->page, due, err)) {
                return false;
            }
            tenant->swept[sweep->page / 64] |= due;
            busy++;
        }
        sweep->page += 64;
        sweep->is_under_way = sweep->page < tenant->tmpl->page_count;
    }
    if (!sweep->is_under_way && sweep->has_hot) {
        tenant->is_warming = false;
    }
    return true;
}

static void hear(struct halite_tenant *tenant)
{
    struct halite_message message;
    struct halite_error err;

    if (!halite_message_receive(tenant->socket, &message, NULL, 0, &err) &&
        err.os_errno != ETIMEDOUT) {
        tenant->has_hung_up = true;
    }
}

static bool is_swept(const struct halite_tenant *tenant)
{
    return tenant->sweep.is_last && !tenant->sweep.is_under_way;
}

/* A template that was given up on can become whole long before the engine is done with RAM. */
static void *serve(void *opaque)
{
    struct halite_tenant *tenant = opaque;
    struct pollfd fds[] = { { tenant->ram.uffd, POLLIN, 0 },
                            { tenant->socket, POLLIN, 0 },
                            { tenant->wake_fd, POLLIN, 0 } };

    while (!tenant->stopping && !(tenant->is_supplied && is_swept(tenant))) {
        bool is_busy = tenant->sweep.is_under_way || (is_complete(tenant) && !is_swept(tenant));

        fds[1].fd = tenant->has_hung_up ? -1 : tenant->socket;
        poll(fds, ARRAY_COUNT(fds), is_busy ? 0 : TICK_MS);
        if (fds[1].revents) {
            hear(tenant);
        }
        if (fds[2].revents) {
            halite_event_clear(tenant->wake_fd);
        }
        if ((fds[0].revents && !take_faults(tenant, &tenant->error)) ||
            !answer_waiters(tenant, &tenant->error) || !advance_sweep(tenant, &tenant->error)) {
            tenant->has_failed = true;
            break;
        }
    }
    return NULL;
}

/* Registering comes before emptying, so that no stray access can leave a wrong page there. */
static bool arm(const struct halite_tenant *tenant, const struct halite_ram_block *block,
                uint8_t *host, struct halite_error *err)
{
    size_t bytes = block->page_count * HALITE_PAGE_BYTES;
    bool maps = halite_template_suits(block);

    return (!maps ||
            halite_template_map(tenant->tmpl, block->first_page, block->page_count, host, err)) &&
           (maps && !tenant->was_whole ? halite_uffd_register_minor : halite_uffd_register)(
               tenant->ram.uffd, (uintptr_t)host, bytes, err) &&
           (madvise(host, bytes, MADV_DONTNEED) == 0 ||
            halite_fail_errno(err, errno, "cannot empty guest RAM"));
}

bool halite_tenant_start(struct halite_tenant *tenant, const struct halite_mapping *mappings,
                         struct halite_uffd_ram ram, struct halite_error *err)
{
    tenant->ram = ram;
    if ((tenant->ram.uffd = fcntl(ram.uffd, F_DUPFD_CLOEXEC, 0)) < 0) {
        return halite_fail_errno(err, errno, "cannot keep the userfaultfd");
    }
    if ((tenant->wake_fd = halite_event_new(err)) < 0 ||
        !halite_uffd_relay_new(&tenant->relay_out_fd, &tenant->relay_in_fd, err) ||
        !(tenant->swept = halite_bitmap_new(ram.machine->page_count, err))) {
        return false;
    }
    for (size_t i = 0; i < ram.machine->block_count; i++) {
        if (!arm(tenant, &ram.machine->blocks[i], mappings[i].host, err)) {
            return false;
        }
    }
    tenant->silence.polled_us = halite_now_us();
    tenant->has_thread = halite_thread_start(&tenant->thread, "halite-tenant", serve, tenant, err);
    return tenant->has_thread;
}

bool halite_tenant_is_warming(const struct halite_tenant *tenant)
{
    return tenant->is_warming && !tenant->is_taken_over;
}

bool halite_tenant_poll(struct halite_tenant *tenant, bool hurry,
                        struct halite_engine_status *status, struct halite_error *err)
{
    const struct halite_template_board *board = tenant->board;
    /* Noted first, since a process that has filled the template is free to go. */
    bool has_hung_up = tenant->has_hung_up, is_whole = board->is_whole;
    uint64_t since_us = tenant->waiting_since_us, pulse = board->pulse;
    struct halite_message message;

    *status = (struct halite_engine_status){
        .state = is_whole ? HALITE_ENGINE_DONE : HALITE_ENGINE_RUNNING,
        .waiting = since_us && halite_now_us() - since_us >= WAITING_US,
        .stats = { .read_bytes = board->read_bytes - tenant->earlier_read_bytes,
                   .reads = board->reads - tenant->earlier_reads,
                   .installed_blocks = board->installed_blocks,
                   .installed_pages = board->installed_pages },
    };
    pthread_mutex_lock(&tenant->lock);
    status->stats.faults = tenant->faults;
    status->stats.zero_faults = tenant->zero_faults;
    pthread_mutex_unlock(&tenant->lock);
    if (is_whole) {
        return true;
    }
    if (has_hung_up) {
        return halite_fail(err, HALITE_IO, "it died or hung up");
    }
    if (hurry && !tenant->told_hurry) {
        message.type = HALITE_MESSAGE_HURRY;
        message.flags = 0;
        tenant->told_hurry = halite_message_send(tenant->socket, &message, NULL, 0, err);
    }
    bool has_spoken = pulse != tenant->pulse;

    tenant->pulse = pulse;
    return halite_silence_check(&tenant->silence, has_spoken, err);
}

static bool supply(void *opaque, uint32_t first_page, uint32_t count, const uint8_t *bytes,
                   struct halite_error *err)
{
    const struct halite_tenant *tenant = opaque;
    const struct halite_ram_block *block = halite_machine_block_of(tenant->ram.machine, first_page);
    uint64_t address = address_of(tenant, block, first_page);

    return halite_template_suits(block)
               ? halite_template_give(tenant->tmpl, first_page, count, bytes, tenant->ram.uffd,
                                      address, err)
               : halite_uffd_fill(tenant->ram.uffd, address, bytes, count * HALITE_PAGE_BYTES, err);
}

void halite_tenant_take_over(struct halite_tenant *tenant, struct halite_uffd_ram *ram,
                             struct halite_engine_options *options)
{
    ram->uffd = tenant->relay_out_fd;
    options->installer = (struct halite_installer){ supply, tenant };
    tenant->is_taken_over = true;
    halite_event_signal(tenant->wake_fd);
}

bool halite_tenant_check(const struct halite_tenant *tenant, struct halite_error *err)
{
    if (tenant->has_failed) {
        *err = tenant->error;
        return false;
    }
    return true;
}

static void join_thread(struct halite_tenant *tenant)
{
    if (tenant->has_thread) {
        halite_event_signal(tenant->wake_fd);
        pthread_join(tenant->thread, NULL);
        tenant->has_thread = false;
    }
    free(TAKE(tenant->waiters));
    free(TAKE(tenant->swept));
}

bool halite_tenant_settle(struct halite_tenant *tenant, struct halite_error *err)
{
    tenant->is_supplied = true;
    join_thread(tenant);
    return halite_tenant_check(tenant, err);
}

void halite_tenant_stop(struct halite_tenant *tenant)
{
    tenant->stopping = true;
    join_thread(tenant);
}

void halite_tenant_discard(const struct halite_tenant *tenant, uint8_t *host, size_t bytes)
{
    halite_template_discard(tenant->ram.uffd, host, bytes);
}
