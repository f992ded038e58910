/* Each scenario does one thing that a card would silently get wrong. The stand-in must abort it. */
#include "datagrams.h"

static void send_before_rts(void)
{
    prepare_ends(0);
    CHECK_EQ(move(&a, IBV_QPS_INIT, TO_INIT), 0);
    CHECK_EQ(move(&a, IBV_QPS_RTR, TO_RTR), 0);
    post_write(8, SIGNALLED);
}

static void receive_before_init(void)
{
    prepare_ends(0);
    post_receive(&a, 0, 8);
}

static void nothing_signalled(void)
{
    connect_ends(0);
    for (int i = 0; i < DEPTH; i++)
        post_write(8, 0);
}

/* One receive, and one send that is not signalled. */
static void small_completion_queue(void)
{
    open_end(&a), open_end(&b);
    a.shape.send_cq = a.shape.recv_cq = ibv_create_cq(a.context, 1, NULL, NULL, 0);
    create_queue_pair(&a, 0), create_queue_pair(&b, 0);
    find_path(&a, &b);
    connect_end(&a);
    CHECK_EQ(post_receive(&a, 0, 8), 0);
    post_write(8, 0);
}

static void empty_entry(void)
{
    connect_ends(0);
    struct ibv_send_wr empty = request(IBV_WR_SEND, 0, SIGNALLED);
    empty.num_sge = 1;
    post(empty);
}

static void excess_inline(void)
{
    connect_ends(64);
    post_write(a.shape.cap.max_inline_data + 1, INLINE);
}

static void send_outside_key(void)
{
    connect_ends(0);
    post_write(BUFFER + 1, SIGNALLED);
}

static void receive_outside_key(void)
{
    connect_ends(0);
    post_receive(&b, 0, BUFFER + 1);
}

static void empty_behind_bytes(void)
{
    connect_ends(0);
    struct ibv_send_wr first = request(IBV_WR_RDMA_WRITE, 8, 0);
    struct ibv_send_wr second = request(IBV_WR_RDMA_WRITE, 0, SIGNALLED);
    first.next = &second;
    post(first);
}

static void changed_buffer(void)
{
    connect_ends(0);
    post_write(1001, 0);
    a.buffer[500]++;
    post_write(0, SIGNALLED);
    next_completion(&a);
}

static void early_deregistration(void)
{
    connect_ends(0);
    post_write(8, SIGNALLED);
    ibv_dereg_mr(a.mr);
}

static void unacknowledged_event(void)
{
    connect_ends(0);
    CHECK_EQ(move(&a, IBV_QPS_ERR, IBV_QP_STATE), 0);
    await_readable(a.context->async_fd);
    CHECK_EQ(ibv_get_async_event(a.context, &(struct ibv_async_event) { 0 }), 0);
    ibv_destroy_qp(a.qp);
}

static void handle_destroyed_early(void)
{
    start_ends(8);
    post(datagram(8, INLINE | SIGNALLED));
    ibv_destroy_ah(handle);
}

static void destroyed_handle(void)
{
    start_ends(0);
    ibv_destroy_ah(handle);
    post(datagram(8, SIGNALLED));
}

static void foreign_handle(void)
{
    start_ends(0);
    handle = ibv_create_ah(b.pd, &b.path.ah_attr);
    post(datagram(8, SIGNALLED));
}

static void changed_datagram(void)
{
    start_ends(0);
    post(datagram(8, SIGNALLED));
    a.buffer[0]++;
    next_completion(&a);
}

int main(int argc, char **argv)
{
    return RUN_ONE(argc, argv, SCENARIO(send_before_rts), SCENARIO(receive_before_init),
                   SCENARIO(nothing_signalled), SCENARIO(small_completion_queue), SCENARIO(empty_entry),
                   SCENARIO(excess_inline), SCENARIO(send_outside_key), SCENARIO(receive_outside_key),
                   SCENARIO(empty_behind_bytes), SCENARIO(changed_buffer), SCENARIO(early_deregistration),
                   SCENARIO(unacknowledged_event), SCENARIO(handle_destroyed_early),
                   SCENARIO(destroyed_handle), SCENARIO(foreign_handle), SCENARIO(changed_datagram));
}
