/* Two connected queue pairs in one process, for the programs that try the stand-in. They use no MPI. */
#ifndef ENDS_H
#define ENDS_H

#include "check.h"

#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>

enum { DEPTH = 4, CQ_SIZE = 16, BUFFER = 8192, PATIENCE_SECONDS = 30 };
enum { SIGNALLED = IBV_SEND_SIGNALED, INLINE = IBV_SEND_INLINE };
enum {
    TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
    TO_RTR = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    TO_RTS = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
        IBV_QP_MAX_QP_RD_ATOMIC,
};

struct end {
    struct ibv_context *context;
    struct ibv_device_attr limits;
    uint8_t port;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    struct ibv_qp *qp;
    struct ibv_qp_init_attr shape;
    struct ibv_qp_attr path;
    struct ibv_mr *mr;
    char *buffer;
};

/* `a` is on the first port of the first device, and `b` on the last of the last. */
static struct end a, b;

/* As much may be inline as the card grants, and receives are shared if they can be. */
static inline void open_end(struct end *end)
{
    int count;
    struct ibv_device **list = ibv_get_device_list(&count);
    CHECK(end->context = ibv_open_device(list[end == &a ? 0 : count - 1]));
    ibv_free_device_list(list);
    CHECK_EQ(ibv_query_device(end->context, &end->limits), 0);
    end->port = end == &a ? 1 : end->limits.phys_port_cnt;
    CHECK(end->pd = ibv_alloc_pd(end->context));
    CHECK(end->channel = ibv_create_comp_channel(end->context));
    CHECK(end->cq = ibv_create_cq(end->context, CQ_SIZE, end, end->channel, 0));
    CHECK(end->buffer = aligned_alloc(65536, 65536));
    memset(end->buffer, 0, BUFFER);
    int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    CHECK(end->mr = ibv_reg_mr(end->pd, end->buffer, BUFFER, rights | IBV_ACCESS_RELAXED_ORDERING));
    if (end->limits.max_srq)
        CHECK(end->srq = ibv_create_srq(end->pd, &(struct ibv_srq_init_attr) { .attr = { DEPTH, 1, 0 } }));
    end->shape = (struct ibv_qp_init_attr) {
        NULL, end->cq, end->cq, end->srq, { DEPTH, DEPTH, 2, 1, 0 }, IBV_QPT_RC, false,
    };
}

static inline void create_queue_pair(struct end *end, unsigned inline_bytes)
{
    end->shape.cap.max_inline_data = inline_bytes;
    CHECK_THAT(end->qp = ibv_create_qp(end->pd, &end->shape), "ibv_create_qp: %m");
}

/* The last GID of an end's port, which on RoCE is of v2 and IPv4. */
static inline struct ibv_gid_entry best_gid(const struct end *end)
{
    struct ibv_gid_entry table[32];
    ssize_t count = ibv_query_gid_table(end->context, table, COUNT_OF(table), 0);
    CHECK_IS(count, >, 0);
    while (table[count - 1].port_num != end->port)
        count--;
    return table[count - 1];
}

/* Fills in a path that is right. */
static inline void find_path(struct end *from, const struct end *to)
{
    struct ibv_port_attr here, there;
    CHECK_EQ(ibv_query_port(from->context, from->port, &here), 0);
    CHECK_EQ(ibv_query_port(to->context, to->port, &there), 0);
    from->path = (struct ibv_qp_attr) {
        .port_num = from->port, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
        .path_mtu = here.active_mtu, .dest_qp_num = to->qp->qp_num, .max_dest_rd_atomic = 1,
        .min_rnr_timer = 12, .timeout = 18, .retry_cnt = 7, .rnr_retry = 7, .max_rd_atomic = 1,
        .ah_attr = { .grh = { best_gid(to).gid, 0, best_gid(from).gid_index, 64, 0 }, .dlid = there.lid,
                     .is_global = here.flags & IBV_QPF_GRH_REQUIRED, .port_num = from->port },
    };
}

static inline int move(struct end *end, enum ibv_qp_state state, int mask)
{
    end->path.qp_state = state;
    return ibv_modify_qp(end->qp, &end->path, mask);
}

static inline void connect_end(struct end *end)
{
    CHECK_EQ(move(end, IBV_QPS_INIT, TO_INIT), 0);
    CHECK_EQ(move(end, IBV_QPS_RTR, TO_RTR), 0);
    CHECK_EQ(move(end, IBV_QPS_RTS, TO_RTS), 0);
}

static inline void prepare_ends(unsigned inline_bytes)
{
    open_end(&a), open_end(&b);
    create_queue_pair(&a, inline_bytes), create_queue_pair(&b, inline_bytes);
    find_path(&a, &b), find_path(&b, &a);
}

static inline void connect_ends(unsigned inline_bytes)
{
    prepare_ends(inline_bytes);
    connect_end(&a), connect_end(&b);
}

static inline struct ibv_sge *bytes_of(const struct end *end, unsigned length)
{
    static struct ibv_sge entries[8];
    static unsigned used;
    struct ibv_sge *entry = &entries[used++ % COUNT_OF(entries)];
    *entry = (struct ibv_sge) { (uintptr_t) end->buffer, length, end->mr->lkey };
    return entry;
}

/* From the start of a's buffer to the start of b's. Its id is its length. */
static inline struct ibv_send_wr request(enum ibv_wr_opcode opcode, unsigned length, unsigned flags)
{
    return (struct ibv_send_wr) {
        .wr_id = length, .sg_list = bytes_of(&a, length), .num_sge = length > 0, .opcode = opcode,
        .send_flags = flags, .imm_data = 77, .wr.rdma = { (uintptr_t) b.buffer, b.mr->rkey },
    };
}

static inline int post(struct ibv_send_wr request)
{
    struct ibv_send_wr *refused;
    return ibv_post_send(a.qp, &request, &refused);
}

static inline int post_write(unsigned length, unsigned flags)
{
    return post(request(IBV_WR_RDMA_WRITE, length, flags));
}

static inline int post_receive(struct end *end, uint64_t id, unsigned length)
{
    struct ibv_recv_wr receive = { id, NULL, bytes_of(end, length), 1 }, *refused;
    return end->srq ? ibv_post_srq_recv(end->srq, &receive, &refused)
                    : ibv_post_recv(end->qp, &receive, &refused);
}

static inline struct ibv_wc next_completion(struct end *end)
{
    struct ibv_wc wc;
    for (double until = now() + PATIENCE_SECONDS; !ibv_poll_cq(end->cq, 1, &wc); usleep(200))
        CHECK_THAT(now() < until, "no completion came");
    return wc;
}

static inline struct ibv_wc expect(struct end *end, uint64_t id, enum ibv_wc_status status)
{
    struct ibv_wc wc = next_completion(end);
    CHECK_EQ(wc.status, status);
    CHECK_EQ(wc.wr_id, id);
    CHECK_EQ(wc.qp_num, end->qp->qp_num);
    return wc;
}

static inline void await_readable(int descriptor)
{
    CHECK_EQ(poll(&(struct pollfd) { descriptor, POLLIN, 0 }, 1, 1000 * PATIENCE_SECONDS), 1);
}

static inline struct ibv_async_event expect_event(struct end *end, enum ibv_event_type type)
{
    struct ibv_async_event event;
    await_readable(end->context->async_fd);
    CHECK_EQ(ibv_get_async_event(end->context, &event), 0);
    CHECK_EQ(event.event_type, type);
    ibv_ack_async_event(&event);
    return event;
}

static inline void close_end(struct end *end)
{
    CHECK_EQ(ibv_destroy_qp(end->qp), 0);
    CHECK(!end->srq || !ibv_destroy_srq(end->srq));
    CHECK_EQ(ibv_dereg_mr(end->mr), 0);
    CHECK_EQ(ibv_destroy_cq(end->cq), 0);
    CHECK_EQ(ibv_destroy_comp_channel(end->channel), 0);
    CHECK_EQ(ibv_dealloc_pd(end->pd), 0);
    CHECK_EQ(ibv_close_device(end->context), 0);
}

static inline unsigned number_argument(int position)
{
    CHECK_THAT(arguments[position], "an argument is missing");
    return strtoul(arguments[position], NULL, 0);
}

static inline int run_one(int argc, char **argv, const struct scenario *table, int count)
{
    for (int i = 0; i < count && argc > 1; i++)
        if (!strcmp(table[i].name, argv[1])) {
            scenario = argv[1];
            arguments = argv + 2;
            table[i].run();
            return 0;
        }
    printf("Usage: %s SCENARIO [ARGUMENT...]\nScenarios:\n", argv[0]);
    for (int i = 0; i < count; i++)
        printf("  %s\n", table[i].name);
    return 2;
}

#define RUN_ONE(argc, argv, ...)                                                                  \
    run_one(argc, argv, (struct scenario[]) { __VA_ARGS__ }, COUNT_OF(((struct scenario[]) { __VA_ARGS__ })))

#endif
