/* Listing and opening the made-up devices, which all lie on rxe0, and what they say of their limits. */
#include "card.h"

#include <endian.h>
#include <netinet/in.h>

struct contexts contexts;
struct carrier carrier;
struct ibv_device_attr limits;

static struct ibv_device *real_device;
static pid_t started_in;

static void start(void)
{
    read_settings();
    /* The list is kept, since that keeps its devices. */
    for (struct ibv_device **list = REAL(ibv_get_device_list)(NULL); list && *list; list++)
        if (!strcmp((*list)->name, "rxe0"))
            real_device = *list;
    make_ports();
    plan_faults();
    if (!real_device)
        give_up("there is no rxe0: run this under ci/guest");
    started_in = getpid();
}

__attribute__((destructor)) static void finish(void)
{
    if (started_in != getpid())
        return;
    if (settings.summary)
        print_summary();
    remove_sysfs();
}

struct ibv_device **ibv_get_device_list(int *count)
{
    LOCKED;
    if (!started_in)
        start();
    struct ibv_device **list = allocate(device_count + 1, sizeof *list);
    for (unsigned index = 0; index < device_count; index++)
        list[index] = &devices[index].verbs;
    if (count)
        *count = device_count;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

int ibv_get_device_index(struct ibv_device *device) { return (struct device *) device - devices; }

__be64 ibv_get_device_guid(struct ibv_device *device)
{
    return htobe64(UINT64_C(0x0200) << 48 | ((struct device *) device)->ports[0]->place.address);
}

static void study_carrier(struct ibv_context *real)
{
    if (REAL(ibv_query_device)(real, &carrier.limits) ||
        REAL(ibv_query_port)(real, 1, (void *) &carrier.port))
        give_up("cannot query rxe0: %m");
    for (int index = 0; !IN6_IS_ADDR_V4MAPPED((struct in6_addr *) &carrier.gid.gid); index++) {
        if (index == carrier.port.gid_tbl_len)
            give_up("rxe0 has no IPv4 address");
        REAL(_ibv_query_gid_ex)(real, 1, index, &carrier.gid, 0, sizeof carrier.gid);
    }
    carrier.path = (struct ibv_ah_attr) {
        .grh = { .dgid = carrier.gid.gid, .sgid_index = carrier.gid.gid_index, .hop_limit = 64 },
        .is_global = 1,
        .port_num = 1,
    };

    const struct profile *card = settings.card;
    limits = carrier.limits;
    limits.vendor_id = card->vendor;
    limits.max_qp = card->max_qp;
    limits.max_qp_wr = card->max_wr;
    limits.max_sge = limits.max_sge_rd = MIN(limits.max_sge, (int) card->max_sge);
    limits.max_qp_rd_atom = limits.max_qp_init_rd_atom = card->max_rd_atomic;
    limits.atomic_cap = card->has_atomics ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE;
    limits.max_srq = card->has_srq ? limits.max_srq : 0;
    limits.max_srq_wr = card->has_srq ? MIN(limits.max_srq_wr, (int) card->max_wr) : 0;
    limits.max_srq_sge = card->has_srq ? MIN(limits.max_srq_sge, limits.max_sge) : 0;
    limits.max_pkeys = PKEY_TABLE_LENGTH;
    limits.max_mw = 0;
}

/* The context is not an extended one, so the header's newer calls fall back to those that are wrapped. */
struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    LOCKED;
    struct ibv_context *real = REAL(ibv_open_device)(real_device);
    if (!real)
        return NULL;
    if (!summary.opens++)
        study_carrier(real);
    struct context *context = allocate(1, sizeof *context);
    context->real = real;
    open_news(&context->events, real->async_fd);
    context->verbs = (struct ibv_context) {
        .device = device,
        .ops = { .poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_srq_recv = post_srq_recv,
                 .post_send = post_send, .post_recv = post_recv },
        .cmd_fd = real->cmd_fd,
        .async_fd = context->events.descriptor,
        .num_comp_vectors = real->num_comp_vectors,
    };
    LIST_INSERT_HEAD(&contexts, context, link);
    return &context->verbs;
}

int ibv_close_device(struct ibv_context *verbs)
{
    LOCKED;
    struct context *context = (struct context *) verbs;
    struct qp *qp;
    LIST_FOREACH(qp, &queue_pairs, link)
        if (qp->verbs.context == verbs)
            broke(TEARDOWN, "the device was closed before queue pair %u was destroyed", qp->verbs.qp_num);
    int status = REAL(ibv_close_device)(context->real);
    close_news(&context->events);
    LIST_REMOVE(context, link);
    free(context);
    return status;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
    *attributes = limits;
    attributes->node_guid = attributes->sys_image_guid = ibv_get_device_guid(context->device);
    attributes->phys_port_cnt = ((struct device *) context->device)->port_count;
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct ibv_pd *real = REAL(ibv_alloc_pd)(((struct context *) context)->real);
    if (!real)
        return NULL;
    struct pd *pd = allocate(1, sizeof *pd);
    *pd = (struct pd) { { context, real->handle }, real };
    return &pd->verbs;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    int error = REAL(ibv_dealloc_pd)(((struct pd *) pd)->real);
    if (!error)
        free(pd);
    return error;
}
