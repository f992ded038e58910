/* The send queue as the program sees it: rule 3, its slots; rule 5, its requests; rule 6, their buffers. */
#include "card.h"

#include <inttypes.h>

static bool is_atomic(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

/* Whether its entries say where an answer goes. */
static bool is_fetch(enum ibv_wr_opcode opcode) { return opcode == IBV_WR_RDMA_READ || is_atomic(opcode); }

static uint64_t mix(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    return hash << 29 | hash >> 35;
}

static uint64_t hash_bytes(const struct qp *qp, const struct ibv_send_wr *request)
{
    uint64_t hash = 0, word;
    FOR_EACH(entry, request->sg_list, request->num_sge) {
        const unsigned char *bytes = registered_bytes(qp->verbs.pd, entry, 0), *end = bytes + entry->length;
#pragma GCC unroll 8
        for (size_t words = entry->length / 8; words; words--, bytes += 8)
            memcpy(&word, bytes, 8), hash = mix(hash, word);
        while (bytes < end)
            hash = mix(hash, *bytes++);
    }
    return hash;
}

/* The error with which a card refuses a request, or 0. */
static int refusal(const struct qp *qp, const struct ibv_send_wr *request)
{
    if (request->opcode > IBV_WR_ATOMIC_FETCH_AND_ADD || (is_atomic(request->opcode) && !limits.atomic_cap) ||
        request->num_sge < 0 || (unsigned) request->num_sge > qp->shape.cap.max_send_sge)
        return EINVAL;
    if (!is_reliable(qp) && request->opcode != IBV_WR_SEND && request->opcode != IBV_WR_SEND_WITH_IMM)
        return EINVAL;
    return qp->posted - qp->retired == qp->shape.cap.max_send_wr ? ENOMEM : 0;
}

static uint64_t checked_length(const struct qp *qp, const struct ibv_send_wr *request)
{
    uint64_t length = 0;
    FOR_EACH(entry, request->sg_list, request->num_sge) {
        if (!entry->length)
            broke(REQUESTS, "a send has an entry of length 0, which a card may read as 2 GiB");
        length += entry->length;
    }
    if (length > carrier.port.max_msg_sz)
        broke(REQUESTS, "a request of %" PRIu64 " bytes is longer than the port's longest", length);
    if (request->send_flags & IBV_SEND_INLINE && is_fetch(request->opcode))
        broke(REQUESTS, "a read or an atomic operation is inline");
    if (request->send_flags & IBV_SEND_INLINE && length > qp->shape.cap.max_inline_data)
        broke(REQUESTS, "%" PRIu64 " bytes are inline, and %u were granted", length,
              qp->shape.cap.max_inline_data);
    if (is_fetch(request->opcode) && !qp->attributes.max_rd_atomic && !has_stopped(qp))
        broke(REQUESTS, "a read or an atomic operation can never start, as max_rd_atomic is 0");
    return length;
}

static void copy_inline(struct qp *qp, struct send *send, const struct ibv_send_wr *request)
{
    char *start = qp->inline_bytes + (send - qp->sends) * qp->shape.cap.max_inline_data, *end = start;
    FOR_EACH(entry, request->sg_list, request->num_sge)
        end = mempcpy(end, (void *) (uintptr_t) entry->addr, entry->length);
    *send->request.sg_list = (struct ibv_sge) { (uintptr_t) start, send->length, 0 };
    send->request.num_sge = send->length > 0;
    if (send->length > REAL_MAX_INLINE) {
        send->request.send_flags &= ~IBV_SEND_INLINE;
        send->request.sg_list->lkey = qp->inline_mr->lkey;
    }
}

/* The program may reuse its request once the call returns, and this one may have to wait. */
static void enqueue(struct qp *qp, const struct ibv_send_wr *request, uint64_t length)
{
    struct send *send = send_numbered(qp, qp->posted++);
    *send = (struct send) { *request, .length = length };
    send->request.sg_list = qp->entries + (send - qp->sends) * MAX(qp->shape.cap.max_send_sge, 1);
    if (request->send_flags & IBV_SEND_INLINE) {
        copy_inline(qp, send, request);
    } else {
        for (int index = 0; index < request->num_sge; index++)
            send->request.sg_list[index] = request->sg_list[index];
        send->is_lent = true;
        if (!is_fetch(request->opcode))
            send->hash = hash_bytes(qp, request);
        else
            FOR_EACH(entry, request->sg_list, request->num_sge)
                registered_bytes(qp->verbs.pd, entry, IBV_ACCESS_LOCAL_WRITE);
    }
    if (qp->shape.sq_sig_all)
        send->request.send_flags |= IBV_SEND_SIGNALED;
    if (send->request.send_flags & IBV_SEND_SIGNALED)
        qp->after_last_signalled = qp->posted;
    uint64_t unsignalled = qp->posted - MAX(qp->retired, qp->after_last_signalled);
    if (unsignalled == qp->shape.cap.max_send_wr && !has_stopped(qp))
        broke(SEND_SLOTS, "queue pair %u is full, and nothing in it is signalled", qp->verbs.qp_num);
    qp->send_cq->owed++;
    summary.sends++;
    summary.datagrams += !is_reliable(qp);
}

int post_send(struct ibv_qp *verbs, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
    LOCKED;
    struct qp *qp = (struct qp *) verbs;
    if (verbs->state < IBV_QPS_RTS)
        broke(STATES, "a send was posted to queue pair %u before RTS", verbs->qp_num);
    int error = 0;
    for (bool follows_bytes = false; request && !(error = refusal(qp, request)); request = request->next) {
        uint64_t length = checked_length(qp, request);
        if (!length && follows_bytes)
            broke(REQUESTS, "an empty request is chained behind one that is not, which bnxt_re may mis-size");
        follows_bytes |= length > 0;
        if (!is_reliable(qp))
            check_handle(qp, request->wr.ud.ah);
        enqueue(qp, request, length);
    }
    check_room(qp->send_cq);
    if (summary.sends >= next_change_at_send)
        make_changes();
    if (is_flushed(qp))
        flush_sends(qp);
    else if (!has_stopped(qp) && !qp->is_stalled)
        forward(qp);
    if (error)
        *refused = request;
    return error;
}

void send_completed(struct qp *qp, uint64_t number, struct ibv_wc wc)
{
    /* After the first error, all the rest are flushed. */
    if (qp->has_failed_send || number < qp->completed)
        return;
    qp->has_failed_send = wc.status != IBV_WC_SUCCESS;
    qp->completed = number + 1;
    summary.retries_exceeded += wc.status == IBV_WC_RETRY_EXC_ERR;
    const struct send *send = send_numbered(qp, number);
    wc.wr_id = send->request.wr_id;
    if (send->is_too_long)
        wc.status = IBV_WC_LOC_LEN_ERR;
    add_completion(qp->send_cq, (struct completion) { wc, qp, .send = number });
}

void retire_sends(struct qp *qp, uint64_t last)
{
    for (; qp->retired <= last; qp->retired++, qp->send_cq->owed--) {
        const struct send *send = send_numbered(qp, qp->retired);
        if (send->is_lent && !has_stopped(qp) && !is_fetch(send->request.opcode) &&
            hash_bytes(qp, &send->request) != send->hash)
            broke(BUFFERS, "the bytes of request %#" PRIx64 " changed before its completion was polled",
                  send->request.wr_id);
    }
}

void check_not_lent(uint32_t key)
{
    const struct qp *qp;
    LIST_FOREACH(qp, &queue_pairs, link)
        for (uint64_t number = qp->retired; number < qp->posted && !has_stopped(qp); number++) {
            const struct send *send = send_numbered(qp, number);
            FOR_EACH(entry, send->request.sg_list, send->request.num_sge)
                if (send->is_lent && entry->lkey == key)
                    broke(BUFFERS, "the bytes of request %#" PRIx64 " were deregistered before its "
                          "completion was polled", send->request.wr_id);
        }
}
