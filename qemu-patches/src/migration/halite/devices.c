/*
 * Device state, as QEMU's own bytes
 *
 * The two parts that an image holds are a stock stream with its RAM sections
 * cut out.  That keeps them loadable by qemu_loadvm_state(), and lets
 * "halite convert" put the stream together again.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/virtio/virtio-serial.h"
#include "exec/target_page.h"
#include "io/channel-buffer.h"
#include "qapi/error.h"
#include "qemu/units.h"
#include "qobject/json-writer.h"
#include "../migration.h"
#include "../qemu-file.h"
#include "../savevm.h"
#include "devices.h"
#include "error.h"

bool qemu_halite_devices_can_save(Error **errp)
{
    const char *id = qemu_savevm_find_iterative_device();

    if (id) {
        error_setg(errp, "A Halite image cannot hold the state of '%s'; "
                   "remove it, or use 'migrate', which writes a stock stream",
                   id);
    }
    return !id;
}

/* Returns the length of the first part, or a negative errno. */
static ssize_t write_stream(QEMUFile *f, QIOChannelBuffer *buffer)
{
    MigrationState *s = migrate_get_current();
    g_autoptr(JSONWriter) vmdesc =
        should_send_vmdesc() ? json_writer_new(false) : NULL;
    JSONWriter *old_vmdesc = s->vmdesc;
    size_t head_length;
    int ret;

    s->vmdesc = vmdesc;
    qemu_savevm_set_lacks_ram(true);
    qemu_savevm_state_header(f);
    qemu_savevm_set_lacks_ram(false);
    qemu_fflush(f);
    head_length = buffer->usage;
    if (vmdesc) {
        json_writer_int64(vmdesc, "page_size", qemu_target_page_size());
        json_writer_start_array(vmdesc, "devices");
    }
    ret = qemu_savevm_state_complete_precopy_non_iterable(f, false);
    s->vmdesc = old_vmdesc;

    ret = ret ?: qemu_fflush(f);
    return ret ? -abs(ret) : (ssize_t)head_length;
}

bool qemu_halite_devices_save(struct halite_machine *machine, Error **errp)
{
    QIOChannelBuffer *buffer = qio_channel_buffer_new(512 * KiB);
    QEMUFile *f = qemu_file_new_output(QIO_CHANNEL(buffer));
    ssize_t head = write_stream(f, buffer);
    struct halite_error err;
    bool ok = false;

    if (head < 0) {
        error_setg_errno(errp, -head, "Cannot save device state");
    } else {
        ok = (halite_blob_set(&machine->state_head, buffer->data, head, &err) &&
              halite_blob_set(&machine->state_body, buffer->data + head,
                              buffer->usage - head, &err)) ||
             qemu_halite_propagate(errp, &err);
    }
    qemu_fclose(f);
    object_unref(buffer);
    return ok;
}

/*
 * libvirt connects to the guest agent only once the guest runs.  If the guest
 * is told meanwhile that the host has gone, qemu-ga reads EOF and sleeps for
 * 100 ms, which holds up setting its clock.  So it hears only of the new
 * connection.  What it writes until then is dropped, as ever.
 */
static int spare_agent(Object *obj, void *opaque)
{
    VirtIOSerialPort *port =
        (VirtIOSerialPort *)object_dynamic_cast(obj, TYPE_VIRTIO_SERIAL_PORT);
    VirtIOSerialPostLoad *loaded =
        port && port->vser && !g_strcmp0(port->name, "org.qemu.guest_agent.0")
        ? port->vser->post_load : NULL;

    for (uint32_t i = 0; loaded && i < loaded->nr_active_ports; i++) {
        if (loaded->connected[i].port == port) {
            loaded->connected[i].host_connected = false;
        }
    }
    return 0;
}

bool coroutine_fn qemu_halite_devices_load(const struct halite_machine *machine,
                                           Error **errp)
{
    const struct halite_blob *head = &machine->state_head;
    const struct halite_blob *body = &machine->state_body;
    QIOChannelBuffer *buffer =
        qio_channel_buffer_new(head->length + body->length + 1);
    QEMUFile *f = qemu_file_new_input(QIO_CHANNEL(buffer));
    int ret;

    memcpy(buffer->data, head->bytes, head->length);
    memcpy(buffer->data + head->length, body->bytes, body->length);
    buffer->usage = head->length + body->length;
    qemu_savevm_set_lacks_ram(true);
    ret = qemu_loadvm_state(f);
    qemu_savevm_set_lacks_ram(false);
    qemu_fclose(f);
    object_unref(buffer);

    if (ret < 0) {
        error_setg_errno(errp, -ret, "The image's devices do not match this "
                         "machine's; start QEMU as it was when the guest was "
                         "saved");
        return false;
    }
    object_child_foreach_recursive(object_get_root(), spare_agent, NULL);
    return true;
}
