/* Rule 2: a queue pair's transitions, and the attributes of each. */
#include "card.h"

enum {
    TO_INIT = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
    TO_RTR = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
        IBV_QP_MIN_RNR_TIMER,
    TO_RTS = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
    WHILE_SENDING = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER,
    DATAGRAM_TO_INIT = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
    TRANSITIONS = 5,
};

static const struct transition {
    enum ibv_qp_state from, to;
    int required, optional;
} reliable_transitions[TRANSITIONS] = {
    { IBV_QPS_RESET, IBV_QPS_INIT, TO_INIT, 0 },
    { IBV_QPS_INIT, IBV_QPS_RTR, TO_RTR, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX },
    { IBV_QPS_RTR, IBV_QPS_RTS, TO_RTS, WHILE_SENDING },
    { IBV_QPS_INIT, IBV_QPS_INIT, 0, TO_INIT },
    { IBV_QPS_RTS, IBV_QPS_RTS, 0, WHILE_SENDING },
}, datagram_transitions[TRANSITIONS] = {
    { IBV_QPS_RESET, IBV_QPS_INIT, DATAGRAM_TO_INIT, 0 },
    { IBV_QPS_INIT, IBV_QPS_RTR, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY },
    { IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | IBV_QP_QKEY },
    { IBV_QPS_INIT, IBV_QPS_INIT, 0, DATAGRAM_TO_INIT },
    { IBV_QPS_RTS, IBV_QPS_RTS, 0, IBV_QP_CUR_STATE | IBV_QP_QKEY },
};

int attributes_required_for(enum ibv_qp_state state)
{
    return IBV_QP_STATE | reliable_transitions[state - IBV_QPS_INIT].required;
}

static bool is_allowed(const struct qp *qp, enum ibv_qp_state to, int mask)
{
    const struct transition *transitions = is_reliable(qp) ? reliable_transitions : datagram_transitions;
    enum ibv_qp_state from = qp->verbs.state;
    mask &= ~IBV_QP_STATE;
    if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET))
        return !mask;
    if (qp->was_reset && settings.card->reset_is_final)
        return false;
    FOR_EACH(it, transitions, TRANSITIONS)
        if (it->from == from && it->to == to)
            return (mask & ~it->optional) == it->required;
    return false;
}

static void merge(struct ibv_qp_attr *into, const struct ibv_qp_attr *from, int mask)
{
#define TAKE(bit, field) into->field = (mask & IBV_QP_##bit ? from : into)->field
    TAKE(STATE, qp_state), TAKE(PKEY_INDEX, pkey_index), TAKE(PORT, port_num);
    TAKE(AV, ah_attr), TAKE(PATH_MTU, path_mtu), TAKE(DEST_QPN, dest_qp_num), TAKE(RQ_PSN, rq_psn);
    TAKE(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic), TAKE(MIN_RNR_TIMER, min_rnr_timer), TAKE(SQ_PSN, sq_psn);
    TAKE(TIMEOUT, timeout), TAKE(RETRY_CNT, retry_cnt), TAKE(RNR_RETRY, rnr_retry);
    TAKE(MAX_QP_RD_ATOMIC, max_rd_atomic), TAKE(CUR_STATE, cur_qp_state);
    TAKE(ACCESS_FLAGS, qp_access_flags), TAKE(QKEY, qkey);
}

static bool is_in_range(const struct ibv_qp_attr *it, const struct port *port)
{
    return port && it->pkey_index < (port->place.link == INFINIBAND ? PKEY_TABLE_LENGTH : 1) &&
        (it->dest_qp_num | it->rq_psn | it->sq_psn) < 1 << 24 && (it->timeout | it->min_rnr_timer) < 32 &&
        (it->retry_cnt | it->rnr_retry) < 8 &&
        MAX(it->max_rd_atomic, it->max_dest_rd_atomic) <= settings.card->max_rd_atomic;
}

static bool is_valid_path(const struct ibv_qp_attr *it, const struct port *port)
{
    return it->path_mtu >= IBV_MTU_256 && it->path_mtu <= IBV_MTU_4096 && 128u << it->path_mtu <= port->mtu &&
        is_valid_address(&it->ah_attr, port);
}

static void record_path(const struct ibv_qp_attr *it, const struct port *port)
{
    summary.port = port;
    summary.path_mtu = 128 << it->path_mtu;
    summary.traffic_class = it->ah_attr.is_global ? it->ah_attr.grh.traffic_class : 0;
    summary.gid_index = it->ah_attr.is_global ? it->ah_attr.grh.sgid_index : 0;
    summary.service_level = it->ah_attr.sl;
    summary.pkey = port->pkeys[it->pkey_index];
}

/* Whatever the path, Soft-RoCE is told its own address. The fabric decides what may go there, and what it
 * lets through must not be lost to a short timeout because the guest is slow. */
static int modify_real(struct qp *qp, struct ibv_qp_attr attributes, int mask)
{
    enum { ABOUT_A_SECOND = 18 };
    attributes.port_num = 1;
    attributes.pkey_index = 0;
    attributes.ah_attr = carrier.path;
    attributes.timeout = MAX(attributes.timeout, ABOUT_A_SECOND);
    attributes.retry_cnt = 7;
    return REAL(ibv_modify_qp)(qp->real, &attributes, mask);
}

int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *wanted, int mask)
{
    LOCKED;
    struct qp *qp = (struct qp *) verbs;
    struct ibv_qp_attr next = qp->attributes;
    next.qp_state = verbs->state;
    merge(&next, wanted, mask);
    if (!is_allowed(qp, next.qp_state, mask))
        return errno = EINVAL;
    if (next.qp_state == IBV_QPS_ERR) {
        stop(qp);
        return 0;
    }
    struct port *port = port_of(verbs->context, next.port_num);
    if (next.qp_state != IBV_QPS_RESET && !is_in_range(&next, port))
        return errno = EINVAL;
    /* Root may, but jobs do not run as root outside the guest. */
    if (next.qkey & CONTROLLED_QKEY)
        return errno = EPERM;
    if (mask & IBV_QP_AV && !is_valid_path(&next, port))
        return errno = EINVAL;
    if (mask & IBV_QP_AV && summary.rtr_timeouts < settings.rtr_timeouts) {
        summary.rtr_timeouts++;
        return errno = ETIMEDOUT;
    }
    int error = modify_real(qp, next, mask);
    if (error)
        return error;
    if (mask & IBV_QP_AV)
        record_path(&next, port);
    if (next.qp_state == IBV_QPS_RESET) {
        empty_queues(qp);
        qp->was_reset = true;
        next = (struct ibv_qp_attr) { .qp_state = IBV_QPS_RESET };
        port = NULL;
    }
    qp->attributes = next;
    qp->port = port;
    verbs->state = next.qp_state;
    publish(qp);
    return 0;
}

int ibv_query_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attributes, int mask,
                 struct ibv_qp_init_attr *shape)
{
    LOCKED;
    struct qp *qp = (struct qp *) verbs;
    int error = REAL(ibv_query_qp)(qp->real, attributes, mask | IBV_QP_STATE, shape);
    if (error)
        return error;
    if (attributes->qp_state == IBV_QPS_ERR)
        stop(qp);
    *attributes = qp->attributes;
    attributes->qp_state = attributes->cur_qp_state = verbs->state;
    attributes->cap = qp->shape.cap;
    *shape = qp->shape;
    return 0;
}

/* Rule 10 sees to it that no write is. */
int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t flags)
{
    (void) qp, (void) opcode, (void) flags;
    return false;
}
