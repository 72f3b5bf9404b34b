/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* libvirt restores a file with the QEMU that its XML names, and stock QEMU reads no image. */
#ifndef HALITE_OPS_IMAGE_CONVERT_XML_H
#define HALITE_OPS_IMAGE_CONVERT_XML_H

#include "halite/convert/libvirt-file.h"

/* Does to the XML what `halite enable` or `halite disable` does to a domain. */
bool saved_xml_update(struct halite_libvirt_header *header, bool for_halite,
                      struct halite_error *err);

/* Says on stderr if the XML is for the other kind of QEMU. */
void saved_xml_advise(const struct halite_libvirt_header *header, bool for_halite);

#endif
