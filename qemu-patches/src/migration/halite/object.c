/*
 * The halite object and its properties
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migration/misc.h"
#include "qapi/error.h"
#include "qapi/visitor.h"
#include "qemu/module.h"
#include "qom/object_interfaces.h"
#include "error.h"
#include "object.h"

#include <restore-daemon/client/client.h>

static Halite *the_halite;
static unsigned use_count;

Halite *qemu_halite_get(Error **errp)
{
    if (!the_halite) {
        error_setg(errp, "Halite is off; start QEMU with "
                   "'-object halite,id=halite0' (for a libvirt domain, run "
                   "'halite enable')");
    }
    return the_halite;
}

void qemu_halite_use_begin(void)
{
    use_count++;
}

void qemu_halite_use_end(void)
{
    assert(use_count);
    use_count--;
}

struct halite_layout qemu_halite_get_layout(const Halite *h)
{
    static const enum halite_codec codecs[HALITE_CODEC__MAX] = {
        [HALITE_CODEC_AUTO] = HALITE_COMPRESS_AUTO,
        [HALITE_CODEC_NONE] = HALITE_COMPRESS_NONE,
        [HALITE_CODEC_LZ4] = HALITE_COMPRESS_LZ4,
        [HALITE_CODEC_ZLIB] = HALITE_COMPRESS_ZLIB,
        [HALITE_CODEC_ZSTD] = HALITE_COMPRESS_ZSTD,
    };

    return (struct halite_layout) {
        .has_codec = true,
        .codec = codecs[h->codec],
        .level = h->level,
        .memory_block_bytes = h->memory_block_size,
        .locality_block_bytes = h->locality_block_size,
    };
}

typedef struct HaliteProperty {
    const char *name;
    const char *type;
    size_t offset;
    const QEnumLookup *lookup;
    const char *description;
} HaliteProperty;

#define PROPERTY(name, type, field, lookup, description) \
    { name, type, offsetof(Halite, field), lookup, description }

static const HaliteProperty halite_properties[] = {
    PROPERTY("codec", "HaliteCodec", codec, &HaliteCodec_lookup,
             "auto, none, lz4, zlib or zstd"),
    PROPERTY("level", "uint32", level, NULL, "compression level"),
    PROPERTY("memory-block-size", "size", memory_block_size, NULL,
             "bytes that are traced and placed as one"),
    PROPERTY("locality-block-size", "size", locality_block_size, NULL,
             "compressed bytes that are read as one"),
    PROPERTY("daemon", "string", daemon, NULL,
             "socket of halited; empty for none"),
    PROPERTY("daemon-timeout-ms", "uint32", daemon_timeout_ms, NULL,
             "how long halited may stay silent"),
    PROPERTY("restore", "HaliteRestoreMode", restore,
             &HaliteRestoreMode_lookup, "auto, lazy or eager"),
    PROPERTY("unpack", "HaliteUnpackMode", unpack, &HaliteUnpackMode_lookup,
             "auto or on-demand"),
    PROPERTY("verify", "bool", verify, NULL,
             "check the whole image before the guest starts"),
    PROPERTY("retry-ms", "uint32", retry_ms, NULL,
             "how long reads fail before a block counts as lost"),
    PROPERTY("error-policy", "HaliteErrorPolicy", error_policy,
             &HaliteErrorPolicy_lookup, "auto, wait or exit"),
    PROPERTY("record-ms", "uint32", record_ms, NULL,
             "how long a restore records the guest's accesses"),
    PROPERTY("trace-file", "string", trace_file, NULL,
             "where a restore writes what it recorded"),
    PROPERTY("x-fill", "bool", fill, NULL, NULL),
    PROPERTY("x-huge-fill", "bool", huge_fill, NULL, NULL),
    PROPERTY("x-readahead", "bool", readahead, NULL, NULL),
    PROPERTY("x-throttle", "bool", throttle, NULL, NULL),
    PROPERTY("x-io-uring", "bool", io_uring, NULL, NULL),
};

static void property_visit(Object *obj, Visitor *v, const char *name,
                           void *opaque, Error **errp)
{
    const HaliteProperty *prop = opaque;
    void *field = (char *)obj + prop->offset;

    if (prop->lookup) {
        visit_type_enum(v, name, field, prop->lookup, errp);
    } else if (g_str_equal(prop->type, "uint32")) {
        visit_type_uint32(v, name, field, errp);
    } else if (g_str_equal(prop->type, "size")) {
        visit_type_size(v, name, field, errp);
    } else if (g_str_equal(prop->type, "bool")) {
        visit_type_bool(v, name, field, errp);
    } else {
        visit_type_str(v, name, field, errp);
    }
}

static void property_set(Object *obj, Visitor *v, const char *name,
                         void *opaque, Error **errp)
{
    const HaliteProperty *prop = opaque;

    /* Threads of a save or restore read them without a lock */
    if (HALITE(obj) == the_halite) {
        error_setg(errp, "Property '%s' cannot be changed; delete the object "
                   "and add it again", name);
        return;
    }
    HALITE(obj)->has_record_ms |= prop->offset == offsetof(Halite, record_ms);
    if (g_str_equal(prop->type, "string")) {
        g_free(*(char **)((char *)obj + prop->offset));
    }
    property_visit(obj, v, name, opaque, errp);
}

static void object_complete(UserCreatable *uc, Error **errp)
{
    Halite *h = HALITE(uc);
    struct halite_layout layout = qemu_halite_get_layout(h);
    struct halite_error err;

    if (the_halite) {
        error_setg(errp, "There can be only one halite object");
    } else if (qemu_real_host_page_size() != HALITE_PAGE_BYTES) {
        error_setg(errp, "Halite needs a host with 4 KiB pages");
    } else if (!halite_layout_settle(&layout, &err)) {
        qemu_halite_propagate(errp, &err);
    } else {
        the_halite = h;
    }
}

static bool object_can_be_deleted(UserCreatable *uc)
{
    return !use_count && !migration_is_running();
}

static void object_forget(Object *obj)
{
    if (the_halite == HALITE(obj)) {
        the_halite = NULL;
    }
}

static void object_instance_init(Object *obj)
{
    Halite *h = HALITE(obj);

    h->daemon = g_strdup(HALITE_DEFAULT_SOCKET);
    h->daemon_timeout_ms = 1000;
    h->retry_ms = 30000;
    h->record_ms = 2000;
    h->trace_file = g_strdup("");
    h->fill = h->huge_fill = h->readahead = h->throttle = h->io_uring = true;
}

static void object_instance_finalize(Object *obj)
{
    g_free(HALITE(obj)->daemon);
    g_free(HALITE(obj)->trace_file);
}

static void object_type_init(ObjectClass *oc, void *data)
{
    UserCreatableClass *ucc = USER_CREATABLE_CLASS(oc);

    oc->unparent = object_forget;
    ucc->complete = object_complete;
    ucc->can_be_deleted = object_can_be_deleted;

    for (size_t i = 0; i < ARRAY_SIZE(halite_properties); i++) {
        const HaliteProperty *prop = &halite_properties[i];

        object_class_property_add(oc, prop->name, prop->type, property_visit,
                                  property_set, NULL, (void *)prop);
        object_class_property_set_description(oc, prop->name,
                                              prop->description);
    }
}

static const TypeInfo halite_types[] = {
    {
        .name = TYPE_HALITE,
        .parent = TYPE_OBJECT,
        .instance_size = sizeof(Halite),
        .instance_init = object_instance_init,
        .instance_finalize = object_instance_finalize,
        .class_init = object_type_init,
        .interfaces = (InterfaceInfo[]) {
            { TYPE_USER_CREATABLE },
            { }
        },
    },
};

DEFINE_TYPES(halite_types)
