/* Programs that the stand-in must not abort, and the answers that they must get from it. */
#include "ends.h"

#include <pthread.h>

static void send_and_receive(unsigned length, unsigned flags)
{
    fill(a.buffer, length, length);
    CHECK_EQ(post_receive(&b, UINT64_MAX, BUFFER), 0);
    CHECK_EQ(post(request(IBV_WR_SEND_WITH_IMM, length, flags | SIGNALLED)), 0);
    if (flags & INLINE)
        memset(a.buffer, 0, length);
    struct ibv_wc wc = expect(&b, UINT64_MAX, IBV_WC_SUCCESS);
    CHECK(wc.opcode == IBV_WC_RECV && wc.byte_len == length);
    CHECK(wc.wc_flags & IBV_WC_WITH_IMM && wc.imm_data == 77);
    VERIFY(b.buffer, length, length);
    expect(&a, length, IBV_WC_SUCCESS);
}

/* The argument is the card's limit on inline data. */
static void legal(void)
{
    unsigned most_inline = number_argument(0);
    connect_ends(most_inline);
    CHECK_EQ(a.shape.cap.max_inline_data, most_inline);
    send_and_receive(most_inline, INLINE);
    send_and_receive(BUFFER, 0);
    for (unsigned length = 1; length < BUFFER; length *= 3) {
        fill(a.buffer, length, length);
        CHECK_EQ(post_write(length, 0), 0);
        CHECK_EQ(post_write(length, SIGNALLED), 0);
        expect(&a, length, IBV_WC_SUCCESS);
        VERIFY(b.buffer, length, length);
    }
    fill(b.buffer, 100, 5);
    CHECK_EQ(post(request(IBV_WR_RDMA_READ, 100, SIGNALLED)), 0);
    CHECK_EQ(expect(&a, 100, IBV_WC_SUCCESS).byte_len, 100);
    VERIFY(a.buffer, 100, 5);
    close_end(&a), close_end(&b);
}

/* Prints what becomes of a queue pair that asks for one inline byte more than the argument. */
static void limits(void)
{
    open_end(&a);
    printf("%s sge=%d wr=%d reads=%d srq=%d ", a.context->device->name, a.limits.max_sge, a.limits.max_qp_wr,
           a.limits.max_qp_rd_atom, !!a.srq);
    CHECK(a.srq || !ibv_create_srq(a.pd, &(struct ibv_srq_init_attr) { .attr = { 1, 1, 0 } }));
    struct ibv_qp_init_attr deep = a.shape, wide = a.shape;
    deep.cap.max_send_wr = a.limits.max_qp_wr + 1;
    wide.cap.max_send_sge = a.limits.max_sge + 1;
    CHECK(!ibv_create_qp(a.pd, &deep) && !ibv_create_qp(a.pd, &wide));
    a.shape.cap.max_inline_data = number_argument(0) + 1;
    errno = EDOM;
    if (ibv_create_qp(a.pd, &a.shape))
        printf("granted=%u\n", a.shape.cap.max_inline_data);
    else
        printf("errno=%d\n", errno);
}

static void bad_transitions(void)
{
    prepare_ends(0);
    const struct ibv_qp_attr right = a.path;
    CHECK_EQ(move(&a, IBV_QPS_ERR, IBV_QP_STATE), EINVAL);
    CHECK_EQ(move(&a, IBV_QPS_INIT, TO_INIT & ~IBV_QP_PKEY_INDEX), EINVAL);
    CHECK_EQ(move(&a, IBV_QPS_INIT, TO_INIT), 0);
    CHECK_EQ(move(&a, IBV_QPS_RTS, TO_RTS), EINVAL);
    a.path.max_dest_rd_atomic = a.limits.max_qp_rd_atom + 1;
    CHECK_EQ(move(&a, IBV_QPS_RTR, TO_RTR), EINVAL);
    a.path = right, a.path.ah_attr.is_global = false;
    CHECK_EQ(move(&a, IBV_QPS_RTR, TO_RTR), EINVAL);
    a.path = right;
    CHECK_EQ(move(&a, IBV_QPS_RTR, TO_RTR), 0);
    a.path.retry_cnt = 8;
    CHECK_EQ(move(&a, IBV_QPS_RTS, TO_RTS), EINVAL);
    a.path = right;
    CHECK_EQ(move(&a, IBV_QPS_RESET, IBV_QP_STATE), 0);
    connect_end(&a), connect_end(&b);
    send_and_receive(8, 0);
}

static void slots_wait_for_the_poll(void)
{
    connect_ends(0);
    CHECK_EQ(ibv_req_notify_cq(a.cq, false), 0);
    for (int i = 1; i <= DEPTH; i++)
        CHECK_EQ(post_write(i, i == 2 ? SIGNALLED : 0), 0);
    await_readable(a.channel->fd);
    CHECK_EQ(post_write(8, SIGNALLED), ENOMEM);
    expect(&a, 2, IBV_WC_SUCCESS);
    CHECK_EQ(post_write(8, SIGNALLED), 0);
    CHECK_EQ(post_write(8, SIGNALLED), 0);
    CHECK_EQ(post_write(8, SIGNALLED), ENOMEM);
}

static void undefined_fields(void)
{
    connect_ends(0);
    CHECK_EQ(post_receive(&b, 1, BUFFER), 0);
    CHECK_EQ(post(request(IBV_WR_SEND, 8, 0)), 0);
    struct ibv_wc wc = expect(&b, 1, IBV_WC_SUCCESS);
    CHECK(wc.byte_len == 8 && !(wc.wc_flags & IBV_WC_WITH_IMM) && wc.imm_data > 1 << 24);
    struct ibv_send_wr stray = request(IBV_WR_RDMA_WRITE, 9, 0);
    stray.wr.rdma.rkey ^= 1;
    CHECK_EQ(post(stray), 0);
    wc = expect(&a, 9, IBV_WC_REM_ACCESS_ERR);
    CHECK(wc.byte_len > BUFFER && wc.opcode > IBV_WC_DRIVER3);
}

/* Prints how many more queue pairs fit, and then how many more registrations of one byte. */
static void exhaustion(void)
{
    open_end(&a);
    int queue_pairs = 0, registrations = 0;
    a.shape.cap = (struct ibv_qp_cap) { 64, 0, 1, 0, 256 };
    for (struct ibv_qp *qp; queue_pairs < 20 && (qp = ibv_create_qp(a.pd, &a.shape)); queue_pairs++)
        a.qp = qp;
    CHECK_EQ(errno, ENOMEM);
    CHECK_EQ(ibv_destroy_qp(a.qp), 0);
    CHECK(ibv_create_qp(a.pd, &a.shape));
    while (registrations < 20 && ibv_reg_mr(a.pd, a.buffer, 1, 0))
        registrations++;
    printf("%d %d\n", queue_pairs, registrations);
}

/* The argument is the flush's delay in milliseconds. Prints the ids that are flushed. */
static void late_flush(void)
{
    prepare_ends(0);
    connect_end(&a);
    CHECK_EQ(post_receive(&a, 1, 8), 0);
    CHECK_EQ(post_receive(&a, 2, 8), 0);
    CHECK_EQ(post_write(3, 0), 0);
    CHECK_EQ(ibv_req_notify_cq(a.cq, false), 0);
    double stopped_at = now();
    CHECK_EQ(move(&a, IBV_QPS_ERR, IBV_QP_STATE), 0);

    struct ibv_cq *cq;
    void *user;
    await_readable(a.channel->fd);
    CHECK(!ibv_get_cq_event(a.channel, &cq, &user) && cq == a.cq && user == &a);
    ibv_ack_cq_events(cq, 1);
    if (a.srq)
        CHECK(expect_event(&a, IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == a.qp);
    for (uint64_t id = 0; id != 3;) {
        struct ibv_wc wc = next_completion(&a);
        CHECK(wc.status == IBV_WC_WR_FLUSH_ERR && now() - stopped_at >= number_argument(0) / 1000.);
        printf("%d ", (int) (id = wc.wr_id));
    }
    CHECK_EQ(post_write(4, 0), 0);
    expect(&a, 4, IBV_WC_WR_FLUSH_ERR);
    close_end(&a);
}

static void destruction_before_the_flush(void)
{
    connect_ends(0);
    for (int id = 0; id < DEPTH; id++)
        CHECK_EQ(post_receive(&a, id, 8), 0);
    CHECK_EQ(post_write(8, SIGNALLED), 0);
    CHECK_EQ(move(&a, IBV_QPS_ERR, IBV_QP_STATE), 0);
    CHECK_EQ(ibv_destroy_qp(a.qp), 0);
    CHECK_EQ(ibv_poll_cq(a.cq, 1, &(struct ibv_wc) { 0 }), 0);
}

static _Atomic bool is_torn;

/* Reads as a ring that trusts its last byte would. Each write holds the next number throughout. */
static void *watch_the_last_byte(void *unused)
{
    volatile const char *cell = b.buffer;
    while (!is_torn) {
        char last = cell[BUFFER - 1];
        is_torn = cell[0] == (char) (last - 1);
    }
    return unused;
}

static void last_byte_lands_early(void)
{
    connect_ends(0);
    pthread_t watcher;
    CHECK_EQ(pthread_create(&watcher, NULL, watch_the_last_byte, NULL), 0);
    double until = now() + PATIENCE_SECONDS;
    for (char number = 1; !is_torn; number++) {
        CHECK_THAT(now() < until, "every write landed in order");
        memset(a.buffer, number, BUFFER);
        CHECK_EQ(post_write(BUFFER, SIGNALLED), 0);
        expect(&a, BUFFER, IBV_WC_SUCCESS);
        CHECK(!memcmp(a.buffer, b.buffer, BUFFER));
    }
    pthread_join(watcher, NULL);
}

int main(int argc, char **argv)
{
    return RUN_ONE(argc, argv, SCENARIO(legal), SCENARIO(limits), SCENARIO(bad_transitions),
                   SCENARIO(slots_wait_for_the_poll), SCENARIO(undefined_fields), SCENARIO(exhaustion),
                   SCENARIO(late_flush), SCENARIO(destruction_before_the_flush),
                   SCENARIO(last_byte_lands_early));
}
