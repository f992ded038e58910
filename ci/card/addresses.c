/* What a port answers when asked: its state, LID, GIDs and partition keys. */
#include "card.h"

#include <endian.h>

struct port *port_of(struct ibv_context *context, unsigned number)
{
    struct device *device = (struct device *) context->device;
    /* So that a program which has just made a change's file need not wait for the clock. */
    make_changes();
    return number >= 1 && number <= device->port_count ? device->ports[number - 1] : NULL;
}

/* A RoCE port lists its link-local address and then its IPv4 one, each as v1 if it can, and as v2. */
bool gid_at(const struct place *place, unsigned index, struct ibv_gid_entry *entry)
{
    uint64_t prefix = place->prefix, interface = UINT64_C(0x0200) << 48 | place->address;
    *entry = (struct ibv_gid_entry) { .gid_index = index, .gid_type = IBV_GID_TYPE_IB };
    if (place->link == ETHERNET) {
        unsigned kinds = place->has_roce_v1 ? 2 : 1;
        if (index >= 2 * kinds)
            return false;
        entry->gid_type = index % kinds == kinds - 1 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
        entry->ndev_ifindex = carrier.gid.ndev_ifindex;
        if (index >= kinds)
            prefix = 0, interface = UINT64_C(0xffff0a) << 24 | place->subnet << 16 | place->address;
    } else if (index > 0) {
        return false;
    }
    entry->gid.global.subnet_prefix = htobe64(prefix);
    entry->gid.global.interface_id = htobe64(interface);
    return true;
}

bool is_valid_address(const struct ibv_ah_attr *path, const struct port *port)
{
    struct ibv_gid_entry source;
    if (path->port_num != port->number || path->sl > 15 || port->place.link == IWARP)
        return false;
    if (!path->is_global)
        return port->place.link == INFINIBAND && !port->place.needs_global_header;
    return gid_at(&port->place, path->grh.sgid_index, &source) && path->grh.flow_label < 1 << 20;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *answer)
{
    enum { POLLING = 2, LINK_UP = 5 };
    LOCKED;
    const struct port *port = port_of(context, number);
    if (!port)
        return errno = EINVAL;
    const struct place *place = &port->place;
    bool is_infiniband = place->link == INFINIBAND, has_lid = is_infiniband && place->state != IBV_PORT_INIT;
    struct ibv_port_attr attributes = {
        .state = place->state,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = __builtin_ctz(port->mtu / 128),
        .gid_tbl_len = GID_TABLE_LENGTH,
        .max_msg_sz = MIN(carrier.port.max_msg_sz, 1u << 30),
        .pkey_tbl_len = is_infiniband ? PKEY_TABLE_LENGTH : 1,
        .lid = has_lid ? place->lid : 0,
        .sm_lid = has_lid ? port->manager_lid : 0,
        .active_width = port->rate->lanes == 4 ? 2 : 1,
        .active_speed = port->rate->speed,
        .phys_state = place->state == IBV_PORT_DOWN ? POLLING : LINK_UP,
        .link_layer = is_infiniband      ? IBV_LINK_LAYER_INFINIBAND
            : place->link == PROPRIETARY ? IBV_LINK_LAYER_UNSPECIFIED
                                         : IBV_LINK_LAYER_ETHERNET,
        .flags = place->link == ETHERNET || place->needs_global_header ? IBV_QPF_GRH_REQUIRED : 0,
    };
    /* The structure of this entry point ends here. */
    memcpy(answer, &attributes, offsetof(struct ibv_port_attr, port_cap_flags2));
    return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t number, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
    LOCKED;
    const struct port *port = port_of(context, number);
    if (!port || index >= GID_TABLE_LENGTH || flags || entry_size < sizeof *entry)
        return EINVAL;
    bool is_there = gid_at(&port->place, index, entry);
    entry->port_num = number;
    return is_there ? 0 : ENODATA;
}

int ibv_query_gid(struct ibv_context *context, uint8_t number, int index, union ibv_gid *gid)
{
    struct ibv_gid_entry entry;
    if (ibv_query_gid_ex(context, number, index, &entry, 0) == EINVAL)
        return errno = EINVAL, -1;
    *gid = entry.gid;
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t most,
                             uint32_t flags, size_t entry_size)
{
    if (flags || entry_size != sizeof *entries)
        return -EINVAL;
    size_t count = 0;
    struct ibv_gid_entry entry;
    for (unsigned number = 1; number <= ((struct device *) context->device)->port_count; number++)
        for (unsigned index = 0; !ibv_query_gid_ex(context, number, index, &entry, 0); index++) {
            if (count == most)
                return -EINVAL;
            entries[count++] = entry;
        }
    return count;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t number, int index, __be16 *key)
{
    LOCKED;
    const struct port *port = port_of(context, number);
    if (!port || index < 0 || index >= (port->place.link == INFINIBAND ? PKEY_TABLE_LENGTH : 1))
        return errno = EINVAL, -1;
    *key = htobe16(port->pkeys[index]);
    return 0;
}

int ibv_get_pkey_index(struct ibv_context *context, uint8_t number, __be16 wanted)
{
    __be16 key;
    for (int index = 0; !ibv_query_pkey(context, number, index, &key); index++)
        if (key == wanted)
            return index;
    return -1;
}
