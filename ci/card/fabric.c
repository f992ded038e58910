/* Rule 11: which packets would arrive. Soft-RoCE numbers the queue pairs of all processes alike, so each
 * describes its own in a shared table, and a sender checks its path against the one that it names. */
#include "card.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define TABLE "/dev/shm/ferry-card-fabric"
/* Soft-RoCE's numbers end here. Only the pages in use take memory. */
enum { LAST_NUMBER = 1 << 20 };

struct end {
    bool is_receiving, is_reliable;
    struct place place;
    uint16_t pkey, widest_packet, widest_inbound;
    uint32_t peer, qkey;
    struct ibv_ah_attr path;
};

static struct entry {
    /* Odd while its owner writes. */
    _Atomic uint32_t version;
    struct end end;
} *table;

static void map_table(void)
{
    size_t bytes = (LAST_NUMBER + 1) * sizeof *table;
    /* An existing file of another user's opens only without O_CREAT. */
    int file = open(TABLE, O_RDWR | O_CLOEXEC);
    if (file < 0 && (file = open(TABLE, O_RDWR | O_CLOEXEC | O_CREAT, 0666)) >= 0)
        fchmod(file, 0666);
    if (file < 0 || ftruncate(file, bytes) ||
        (table = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)) == MAP_FAILED)
        give_up("cannot map " TABLE ": %m");
    close(file);
}

static void write_entry(uint32_t number, struct end end)
{
    if (!table)
        map_table();
    if (number > LAST_NUMBER)
        give_up("the queue pair number %u is beyond the fabric's table", number);
    struct entry *entry = &table[number];
    entry->version |= 1;
    entry->end = end;
    entry->version++;
}

void unpublish(const struct qp *qp) { write_entry(qp->verbs.qp_num, (struct end) { 0 }); }

void publish(const struct qp *qp)
{
    const struct ibv_qp_attr *it = &qp->attributes;
    if (qp->verbs.state != IBV_QPS_RTR && qp->verbs.state != IBV_QPS_RTS)
        unpublish(qp);
    else
        write_entry(qp->verbs.qp_num,
                    (struct end) { true, is_reliable(qp), qp->port->place, qp->port->pkeys[it->pkey_index],
                                   MIN(settings.path_mtu, qp->port->mtu), settings.inbound_mtu,
                                   it->dest_qp_num, it->qkey, it->ah_attr });
}

/* Whether the header's destination is one of the port's GIDs, of the same kind as its source. */
static bool header_reaches(const struct end *from, const struct place *to)
{
    const struct ibv_global_route *header = &from->path.grh;
    struct ibv_gid_entry source, target;
    if (!from->path.is_global || !gid_at(&from->place, header->sgid_index, &source))
        return false;
    bool is_ipv4 = to->link == ETHERNET && !source.gid.global.subnet_prefix;
    bool passes_routers = is_ipv4 && source.gid_type == IBV_GID_TYPE_ROCE_V2 && header->hop_limit > 1;
    for (unsigned index = 0; gid_at(to, index, &target); index++)
        if (!memcmp(&target.gid, &header->dgid, sizeof target.gid) && target.gid_type == source.gid_type &&
            target.gid.global.subnet_prefix == source.gid.global.subnet_prefix)
            return from->place.subnet == to->subnet || passes_routers;
    return false;
}

static bool reaches(const struct end *from, const struct end *to)
{
    const struct place *here = &from->place, *there = &to->place;
    if (!to->is_receiving || from->is_reliable != to->is_reliable || here->state != IBV_PORT_ACTIVE ||
        there->state != IBV_PORT_ACTIVE || here->link != there->link || here->fabric != there->fabric)
        return false;
    if (here->link != INFINIBAND)
        return header_reaches(from, there);
    /* Another prefix is another subnet, and there is no router. */
    return here->prefix == there->prefix && from->path.dlid == there->lid &&
        (from->path.is_global ? header_reaches(from, there) : !there->needs_global_header);
}

static bool share_partition(uint16_t one, uint16_t other)
{
    return one & ~FULL_MEMBER && !((one ^ other) & ~FULL_MEMBER) && (one | other) & FULL_MEMBER;
}

/* False if its owner never finishes writing it, as when a process has died there. */
static bool read_entry(const struct entry *entry, struct end *end, uint32_t *version)
{
    for (int tries = 0; tries < 1000; tries++) {
        *version = entry->version;
        *end = entry->end;
        atomic_thread_fence(memory_order_acquire);
        if (*version % 2 == 0 && *version == entry->version)
            return true;
        sched_yield();
    }
    return false;
}

static int widest_one_way(const struct end *from, const struct end *to)
{
    if (!reaches(from, to) || !share_partition(from->pkey, to->pkey))
        return -1;
    return MIN(MIN(from->widest_packet, to->widest_packet), to->widest_inbound);
}

int widest_packet(struct qp *qp)
{
    if (qp->attributes.dest_qp_num > LAST_NUMBER)
        return -1;
    const struct entry *ours = &table[qp->verbs.qp_num], *theirs = &table[qp->attributes.dest_qp_num];
    uint64_t our_version = (uint64_t) ours->version << 32;
    if ((our_version | theirs->version) == qp->versions)
        return qp->widest_packet;
    struct end there;
    uint32_t version;
    if (!read_entry(theirs, &there, &version))
        return -1;
    qp->versions = our_version | version;
    /* Acknowledgements take the peer's own path back. */
    bool is_answered = there.peer == qp->verbs.qp_num && reaches(&there, &ours->end);
    return qp->widest_packet = is_answered ? widest_one_way(&ours->end, &there) : -1;
}

int widest_datagram(const struct qp *qp, const struct ibv_ah_attr *path, uint32_t number, uint32_t qkey)
{
    struct end here = table[qp->verbs.qp_num].end, there;
    here.path = *path;
    if (number > LAST_NUMBER || !read_entry(&table[number], &there, &(uint32_t) { 0 }) || there.qkey != qkey)
        return -1;
    return widest_one_way(&here, &there);
}
