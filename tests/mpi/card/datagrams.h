/* The two ends with a datagram queue pair each. `a` sends to `b`. */
#ifndef DATAGRAMS_H
#define DATAGRAMS_H

#include "ends.h"

enum { HEADER = sizeof(struct ibv_grh), QKEY = 0x1234 };
enum {
    DATAGRAM_TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
    DATAGRAM_TO_RTS = IBV_QP_STATE | IBV_QP_SQ_PSN,
};

static struct ibv_ah *handle;

static inline void prepare_datagram_ends(unsigned inline_bytes)
{
    open_end(&a), open_end(&b);
    for (struct end *end = &a; end; end = end == &a ? &b : NULL) {
        CHECK(!end->srq || !ibv_destroy_srq(end->srq));
        end->shape.srq = end->srq = NULL;
        end->shape.qp_type = IBV_QPT_UD;
        create_queue_pair(end, inline_bytes);
    }
    find_path(&a, &b), find_path(&b, &a);
    a.path.qkey = b.path.qkey = QKEY;
}

static inline void start_end(struct end *end)
{
    CHECK_EQ(move(end, IBV_QPS_INIT, DATAGRAM_TO_INIT), 0);
    CHECK_EQ(move(end, IBV_QPS_RTR, IBV_QP_STATE), 0);
    CHECK_EQ(move(end, IBV_QPS_RTS, DATAGRAM_TO_RTS), 0);
}

static inline void make_handle(void)
{
    CHECK_THAT(handle = ibv_create_ah(a.pd, &a.path.ah_attr), "ibv_create_ah: %m");
}

static inline void start_ends(unsigned inline_bytes)
{
    prepare_datagram_ends(inline_bytes);
    start_end(&a), start_end(&b);
    make_handle();
}

static inline struct ibv_send_wr datagram(unsigned length, unsigned flags)
{
    struct ibv_send_wr send = request(IBV_WR_SEND, length, flags);
    send.wr.ud = (typeof(send.wr.ud)) { handle, a.path.dest_qp_num, a.path.qkey };
    return send;
}

#endif
