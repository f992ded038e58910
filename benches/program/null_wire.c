/* The data path of the stand-in for libibverbs: see null_verbs.c. */

#define _GNU_SOURCE
#include "null_verbs.h"

static void complete(unsigned queue_index, struct ibv_wc completion)
{
    struct completion_queue *queue = &fabric->completion_queues[queue_index];
    if (queue->added - queue->polled == DEPTH)
        errx(EXIT_FAILURE, "null verbs: a completion queue overran");
    queue->entries[queue->added % DEPTH] = completion;
    queue->added++;
}

int null_poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions)
{
    struct completion_queue *queue = (struct completion_queue *) cq;
    int count = 0;
    for (; count < most && queue->polled != queue->added; queue->polled++)
        completions[count++] = queue->entries[queue->polled % DEPTH];
    return count;
}

/* Returns their length in all. */
static size_t list_pieces(const struct ibv_sge *list, int count, struct iovec *pieces)
{
    size_t length = 0;
    if (count > MOST_PIECES)
        errx(EXIT_FAILURE, "null verbs: a request has %d pieces, and %d are allowed", count, MOST_PIECES);
    for (int i = 0; i < count; i++) {
        pieces[i] = (struct iovec) {(void *) (uintptr_t) list[i].addr, list[i].length};
        length += list[i].length;
    }
    return length;
}

static int post_receives(struct receive_queue *queue, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
    lock();
    for (; request && queue->posted - queue->taken < DEPTH; request = request->next) {
        struct receive *receive = &queue->entries[queue->posted++ % DEPTH];
        *receive = (struct receive) {.id = request->wr_id, .count = request->num_sge};
        list_pieces(request->sg_list, request->num_sge, receive->pieces);
    }
    unlock();
    *refused = request;
    return request ? ENOMEM : 0;
}

int null_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
    return post_receives((struct receive_queue *) srq, request, refused);
}

int null_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
    return post_receives(&fabric->receive_queues[((struct queue_pair *) qp)->receives], request, refused);
}

static struct receive take_receive(const struct queue_pair *receiver)
{
    struct receive_queue *queue = &fabric->receive_queues[receiver->receives];
    if (queue->posted == queue->taken)
        errx(EXIT_FAILURE, "null verbs: a message found no receive posted, and this wire does not retry");
    return queue->entries[queue->taken++ % DEPTH];
}

/* Moves a request's bytes, and tells the peer if the request is of a kind that does. */
static enum ibv_wc_status carry(const struct ibv_send_wr *request, const struct iovec *pieces, size_t length,
                                const struct queue_pair *peer)
{
    enum ibv_wr_opcode opcode = request->opcode;
    bool is_send = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
    bool has_immediate = opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    if (!peer->owner)
        return IBV_WC_RETRY_EXC_ERR;

    struct receive receive = is_send || has_immediate ? take_receive(peer) : (struct receive) {0};
    struct iovec window = {(void *) (uintptr_t) request->wr.rdma.remote_addr, length};
    ssize_t moved = (opcode == IBV_WR_RDMA_READ ? process_vm_readv : process_vm_writev)(
        peer->owner, pieces, request->num_sge, is_send ? receive.pieces : &window, is_send ? receive.count : 1, 0);
    if (moved < 0 && errno != ESRCH && errno != EFAULT)
        err(EXIT_FAILURE, "null verbs: cannot reach the memory of process %d", peer->owner);
    if (moved != (ssize_t) length)
        return IBV_WC_REM_ACCESS_ERR;

    if (is_send || has_immediate)
        complete(peer->receive_completions,
                 (struct ibv_wc) {.wr_id = receive.id,
                                  .opcode = is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
                                  .byte_len = length,
                                  .imm_data = request->imm_data,
                                  .qp_num = peer->verbs.qp_num,
                                  .wc_flags = has_immediate ? IBV_WC_WITH_IMM : 0});
    return IBV_WC_SUCCESS;
}

/* Leaves out the room for a global header, with which every receive of a datagram begins. */
static void skip_header(struct receive *receive)
{
    size_t left = sizeof(struct ibv_grh);
    for (struct iovec *piece = receive->pieces; piece < receive->pieces + receive->count; piece++) {
        size_t skipped = left < piece->iov_len ? left : piece->iov_len;
        *piece = (struct iovec) {(char *) piece->iov_base + skipped, piece->iov_len - skipped};
        left -= skipped;
    }
}

/* A datagram that nobody awaits is lost, and its sender is not told. */
static void deliver(const struct queue_pair *sender, const struct ibv_send_wr *request,
                    const struct iovec *pieces, size_t length)
{
    if (request->wr.ud.remote_qpn >= MOST_OBJECTS)
        return;
    const struct queue_pair *peer = &fabric->queue_pairs[request->wr.ud.remote_qpn];
    const struct receive_queue *queue = &fabric->receive_queues[peer->receives];
    if (!peer->owner || peer->verbs.qp_type != IBV_QPT_UD || peer->verbs.state < IBV_QPS_RTR ||
        peer->qkey != request->wr.ud.remote_qkey || queue->posted == queue->taken)
        return;

    struct receive receive = take_receive(peer);
    skip_header(&receive);
    ssize_t moved =
        process_vm_writev(peer->owner, pieces, request->num_sge, receive.pieces, receive.count, 0);
    if (moved < 0 && errno == ESRCH)
        return;
    if (moved < 0)
        err(EXIT_FAILURE, "null verbs: cannot reach the memory of process %d", peer->owner);
    bool has_immediate = request->opcode == IBV_WR_SEND_WITH_IMM;
    complete(peer->receive_completions,
             (struct ibv_wc) {.wr_id = receive.id,
                              .status = moved == (ssize_t) length ? IBV_WC_SUCCESS : IBV_WC_LOC_LEN_ERR,
                              .opcode = IBV_WC_RECV,
                              .byte_len = sizeof(struct ibv_grh) + length,
                              .imm_data = request->imm_data,
                              .qp_num = peer->verbs.qp_num,
                              .src_qp = sender->verbs.qp_num,
                              .wc_flags = has_immediate ? IBV_WC_WITH_IMM : 0});
}

static int post_one_send(const struct queue_pair *sender, const struct ibv_send_wr *request)
{
    struct iovec pieces[MOST_PIECES];
    size_t length = list_pieces(request->sg_list, request->num_sge, pieces);
    struct ibv_wc completion = {.wr_id = request->wr_id, .byte_len = length, .qp_num = sender->verbs.qp_num};
    switch (request->opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM: completion.opcode = IBV_WC_SEND; break;
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM: completion.opcode = IBV_WC_RDMA_WRITE; break;
    case IBV_WR_RDMA_READ: completion.opcode = IBV_WC_RDMA_READ; break;
    default: return EINVAL;
    }
    if (sender->verbs.state < IBV_QPS_RTS || (request->send_flags & IBV_SEND_INLINE && length > MOST_INLINE))
        return EINVAL;

    if (sender->verbs.state == IBV_QPS_ERR)
        completion.status = IBV_WC_WR_FLUSH_ERR;
    else if (sender->verbs.qp_type == IBV_QPT_RC)
        completion.status = carry(request, pieces, length, &fabric->queue_pairs[sender->peer]);
    else if (completion.opcode != IBV_WC_SEND || !request->wr.ud.ah)
        return EINVAL;
    else if (length > MTU)
        completion.status = IBV_WC_LOC_LEN_ERR;
    else
        deliver(sender, request, pieces, length);
    if (completion.status != IBV_WC_SUCCESS || sender->signals_all || request->send_flags & IBV_SEND_SIGNALED)
        complete(sender->send_completions, completion);
    return 0;
}

/* ferry merges sends that come faster than it can post them. A post that plainly outlasts a call to
 * MPI_Isend keeps that choice from hanging on the machine's speed. */
static void ring_doorbell(void) { usleep(100); }

int null_post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
    int error = 0;
    ring_doorbell();
    lock();
    while (request && !(error = post_one_send((struct queue_pair *) qp, request)))
        request = request->next;
    unlock();
    *refused = request;
    return error;
}

/* A queue pair that has stopped takes nothing more, and gives back the receives that are its own. */
void stop(struct queue_pair *pair)
{
    struct receive_queue *queue = &fabric->receive_queues[pair->receives];
    lock();
    pair->owner = 0;
    while (!pair->verbs.srq && queue->taken != queue->posted)
        complete(pair->receive_completions, (struct ibv_wc) {.wr_id = take_receive(pair).id,
                                                             .status = IBV_WC_WR_FLUSH_ERR,
                                                             .qp_num = pair->verbs.qp_num});
    unlock();
}

/* Forgets its own receives. Completions that it has already made stay in their queues. */
void reset(struct queue_pair *pair)
{
    struct receive_queue *queue = &fabric->receive_queues[pair->receives];
    lock();
    pair->owner = getpid();
    if (!pair->verbs.srq)
        queue->taken = queue->posted;
    unlock();
}
