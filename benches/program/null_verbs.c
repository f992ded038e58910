/* A stand-in for libibverbs, to preload where instructions are counted: one RoCE device whose queue pairs,
 * reliable or for datagrams, join the processes that name the same file in NULL_VERBS_FABRIC.
 *
 * All queues lie in that file. The process that posts a request carries it out at once, so a message is
 * at its receiver when the post returns. Memory keys and addresses are not checked. The count leaves out
 * every call to a function whose name begins with null_. */

#define _GNU_SOURCE
#include "null_verbs.h"

#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include "shared_file.h"

/* The header wraps these in macros. */
#undef ibv_get_device_list
#undef ibv_query_port
#undef ibv_reg_mr

struct fabric *fabric;

static const union ibv_gid LOOPBACK = {.raw = {[10] = 0xff, 0xff, 127, 0, 0, 1}};

static void *refuse(int error)
{
    errno = error;
    return NULL;
}

/* The device. */

struct ibv_device **ibv_get_device_list(int *count)
{
    static struct ibv_device device = {.node_type = IBV_NODE_CA,
                                       .transport_type = IBV_TRANSPORT_IB,
                                       .name = "null0",
                                       .ibdev_path = "/sys/class/infiniband/null0"};
    static struct ibv_device *list[] = {&device, NULL};
    if (count)
        *count = 1;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { (void) list; }

static int null_req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    (void) cq, (void) solicited_only;
    return 0;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    if (!fabric) {
        fabric = map_shared_file("NULL_VERBS_FABRIC", sizeof *fabric);
        /* Under Yama, this lets the launcher's other children write here. Elsewhere it fails, and need not work. */
        prctl(PR_SET_PTRACER, getppid());
    }
    struct ibv_context *context = calloc(1, sizeof *context);
    if (context) {
        context->device = device;
        context->async_fd = eventfd(0, EFD_CLOEXEC);
        context->ops = (struct ibv_context_ops) {.poll_cq = null_poll_cq,
                                                 .req_notify_cq = null_req_notify_cq,
                                                 .post_send = null_post_send,
                                                 .post_recv = null_post_recv,
                                                 .post_srq_recv = null_post_srq_recv};
    }
    return context;
}

int ibv_close_device(struct ibv_context *context)
{
    close(context->async_fd);
    free(context);
    return 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    (void) context, (void) event;
    errno = EAGAIN;
    return -1;
}

enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
    (void) context;
    *attributes = (struct ibv_device_attr) {
        .phys_port_cnt = 1,   .max_pkeys = 1,          .max_mr_size = UINT64_MAX,  .max_mr = 1 << 20,
        .max_qp_wr = DEPTH,   .max_qp = MOST_OBJECTS,  .max_sge = MOST_PIECES,     .max_qp_rd_atom = 16,
        .max_cqe = DEPTH,     .max_cq = MOST_OBJECTS,  .max_sge_rd = MOST_PIECES,  .max_qp_init_rd_atom = 16,
        .max_srq_wr = DEPTH,  .max_srq = MOST_OBJECTS, .max_srq_sge = MOST_PIECES, .max_ah = 1 << 20,
    };
    return 0;
}

/* The caller has zeroed a whole ibv_port_attr, of which this call knows only the front. */
int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *front)
{
    (void) context;
    struct ibv_port_attr attributes = {.state = IBV_PORT_ACTIVE,
                                       .max_mtu = IBV_MTU_4096,
                                       .active_mtu = IBV_MTU_4096,
                                       .gid_tbl_len = 1,
                                       .pkey_tbl_len = 1,
                                       .max_msg_sz = 1 << 30,
                                       .link_layer = IBV_LINK_LAYER_ETHERNET};
    memcpy(front, &attributes, offsetof(struct ibv_port_attr, flags));
    return port == 1 ? 0 : EINVAL;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key)
{
    (void) context;
    *key = 0xffff;
    return port == 1 && index == 0 ? 0 : -1;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    (void) context;
    *gid = LOOPBACK;
    return port == 1 && index == 0 ? 0 : -1;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry,
                      uint32_t flags, size_t entry_size)
{
    (void) context;
    if (port != 1 || index != 0 || flags || entry_size < sizeof *entry)
        return EINVAL;
    *entry = (struct ibv_gid_entry) {.gid = LOOPBACK, .port_num = 1, .gid_type = IBV_GID_TYPE_ROCE_V2};
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t most,
                             uint32_t flags, size_t entry_size)
{
    return most == 0 || _ibv_query_gid_ex(context, 1, 0, entries, flags, entry_size) ? -EINVAL : 1;
}

/* Its objects. Those in the file are never used again, so destroying them frees nothing. */

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct ibv_pd *domain = malloc(sizeof *domain);
    if (domain)
        *domain = (struct ibv_pd) {.context = context};
    return domain;
}

int ibv_dealloc_pd(struct ibv_pd *domain)
{
    free(domain);
    return 0;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t length, uint64_t iova, unsigned access)
{
    (void) access;
    if (iova != (uintptr_t) start)
        return refuse(EOPNOTSUPP);
    struct ibv_mr *region = malloc(sizeof *region);
    if (region)
        *region = (struct ibv_mr) {domain->context, domain, start, length, .lkey = 1, .rkey = 1};
    return region;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *start, size_t length, int access)
{
    return ibv_reg_mr_iova2(domain, start, length, (uintptr_t) start, access);
}

int ibv_dereg_mr(struct ibv_mr *region)
{
    free(region);
    return 0;
}

/* There is one port, so a queue pair's number is address enough. */
struct ibv_ah *ibv_create_ah(struct ibv_pd *domain, struct ibv_ah_attr *address)
{
    if (address->port_num != 1 || !address->is_global)
        return refuse(EINVAL);
    struct ibv_ah *handle = malloc(sizeof *handle);
    if (handle)
        *handle = (struct ibv_ah) {.context = domain->context, .pd = domain};
    return handle;
}

int ibv_destroy_ah(struct ibv_ah *handle)
{
    free(handle);
    return 0;
}

/* From 1, since 0 is no number for a queue pair. */
static unsigned next_index(atomic_uint *count)
{
    unsigned index = ++*count;
    if (index >= MOST_OBJECTS)
        errx(EXIT_FAILURE, "null verbs: a job may make only %d queues of a kind", MOST_OBJECTS - 1);
    return index;
}

/* It wakes nobody, so a sleep lasts until its time-out. */
struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct ibv_comp_channel *channel = malloc(sizeof *channel);
    if (channel)
        *channel = (struct ibv_comp_channel) {.context = context, .fd = eventfd(0, EFD_CLOEXEC)};
    return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    close(channel->fd);
    free(channel);
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *user, struct ibv_comp_channel *channel,
                             int vector)
{
    (void) vector;
    if (entries > DEPTH)
        return refuse(EINVAL);
    unsigned index = next_index(&fabric->completion_queue_count);
    struct ibv_cq *cq = &fabric->completion_queues[index].verbs;
    *cq = (struct ibv_cq) {.context = context, .channel = channel, .cq_context = user, .handle = index, .cqe = DEPTH};
    return cq;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    (void) cq;
    return 0;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *domain, struct ibv_srq_init_attr *wanted)
{
    if (wanted->attr.max_wr > DEPTH || wanted->attr.max_sge > MOST_PIECES)
        return refuse(EINVAL);
    unsigned index = next_index(&fabric->receive_queue_count);
    struct ibv_srq *srq = &fabric->receive_queues[index].verbs;
    *srq = (struct ibv_srq) {domain->context, wanted->srq_context, domain, .handle = index};
    return srq;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
    (void) srq;
    return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted)
{
    enum ibv_qp_type type = wanted->qp_type;
    if ((type != IBV_QPT_RC && type != IBV_QPT_UD) || wanted->cap.max_inline_data > MOST_INLINE)
        return refuse(EINVAL);
    wanted->cap.max_inline_data = MOST_INLINE;
    unsigned number = next_index(&fabric->queue_pair_count);
    fabric->queue_pairs[number] = (struct queue_pair) {
        .verbs = {domain->context, wanted->qp_context, domain, wanted->send_cq, wanted->recv_cq, wanted->srq,
                  .qp_num = number, .state = IBV_QPS_RESET, .qp_type = type},
        .owner = getpid(),
        .receives = wanted->srq ? wanted->srq->handle : next_index(&fabric->receive_queue_count),
        .send_completions = wanted->send_cq->handle,
        .receive_completions = wanted->recv_cq->handle,
        .signals_all = wanted->sq_sig_all,
    };
    return &fabric->queue_pairs[number].verbs;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
    struct queue_pair *pair = (struct queue_pair *) qp;
    if (mask & IBV_QP_DEST_QPN) {
        if (attributes->dest_qp_num >= MOST_OBJECTS)
            return EINVAL;
        pair->peer = attributes->dest_qp_num;
    }
    if (mask & IBV_QP_QKEY)
        pair->qkey = attributes->qkey;
    if (mask & IBV_QP_STATE)
        qp->state = attributes->qp_state;
    if (qp->state == IBV_QPS_ERR)
        stop(pair);
    else if (qp->state == IBV_QPS_RESET)
        reset(pair);
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    lock();
    ((struct queue_pair *) qp)->owner = 0;
    unlock();
    return 0;
}
