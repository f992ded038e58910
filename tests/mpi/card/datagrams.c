/* The stand-in's datagrams: which arrive, which are lost in silence, and which fail. */
#include "datagrams.h"

#include <pthread.h>

static void send_and_receive(unsigned length, unsigned flags)
{
    fill(a.buffer, length, length);
    CHECK_EQ(post_receive(&b, UINT64_MAX, HEADER + length), 0);
    CHECK_EQ(post(datagram(length, flags | SIGNALLED)), 0);
    if (flags & INLINE)
        memset(a.buffer, 0, length);
    struct ibv_wc wc = expect(&b, UINT64_MAX, IBV_WC_SUCCESS);
    CHECK(wc.opcode == IBV_WC_RECV && wc.byte_len == HEADER + length && wc.src_qp == a.qp->qp_num);
    VERIFY(b.buffer + HEADER, length, length);
    expect(&a, length, IBV_WC_SUCCESS);
}

/* The argument is the card's limit on inline data. */
static void legal(void)
{
    unsigned most_inline = number_argument(0);
    prepare_datagram_ends(most_inline);
    a.path.ah_attr.is_global |= a.context->device->transport_type != IBV_TRANSPORT_IB;
    start_end(&a), start_end(&b);
    make_handle();
    send_and_receive(0, 0);
    send_and_receive(most_inline, INLINE);
    send_and_receive(4096, 0);
    CHECK_EQ(post_write(8, SIGNALLED), EINVAL);
    /* No receive awaits these. */
    for (int i = 1; i <= DEPTH; i++)
        CHECK_EQ(post(datagram(i, i == DEPTH ? SIGNALLED : 0)), 0);
    CHECK_EQ(post(datagram(8, SIGNALLED)), ENOMEM);
    expect(&a, DEPTH, IBV_WC_SUCCESS);
    CHECK_EQ(ibv_destroy_ah(handle), 0);
    close_end(&a), close_end(&b);
}

/* The send has completed, so a datagram that is coming needs little longer. */
static void print_fate(unsigned length)
{
    static bool is_posted;
    CHECK(is_posted || !post_receive(&b, 1, BUFFER));
    CHECK_EQ(post(datagram(length, SIGNALLED)), 0);
    expect(&a, length, IBV_WC_SUCCESS);
    struct ibv_wc wc;
    double until = now() + 0.5;
    for (bool is_late = false; (is_posted = !ibv_poll_cq(b.cq, 1, &wc)) && !is_late; usleep(1000))
        is_late = now() > until;
    CHECK(is_posted || (wc.status == IBV_WC_SUCCESS && wc.byte_len == HEADER + length));
    printf("%s ", is_posted ? "lost" : "arrived");
}

/* The arguments say what to do to the right address, and then what lengths to send. Prints their fates. */
static void send_over(void)
{
    prepare_datagram_ends(0);
    const char *how = *arguments++;
    if (!strcmp(how, "own_address"))
        a.path.ah_attr = b.path.ah_attr, a.path.ah_attr.port_num = a.port;
    if (!strcmp(how, "global"))
        a.path.ah_attr.is_global = true;
    if (!strcmp(how, "roce_v1"))
        a.path.ah_attr.grh.sgid_index--;
    if (!strcmp(how, "second_pkey"))
        a.path.pkey_index = 1;
    if (!strcmp(how, "wrong_qkey"))
        a.path.qkey++;
    start_end(&a), start_end(&b);
    if (!strcmp(how, "own_qkey"))
        a.path.qkey = 1u << 31;
    make_handle();
    for (; *arguments; arguments++)
        print_fate(number_argument(0));
}

/* b's address changes at the second send. The old handle then leads nowhere, and a new one works. */
static void readdress(void)
{
    start_ends(0);
    print_fate(8), print_fate(8);
    find_path(&a, &b);
    a.path.qkey = QKEY;
    make_handle();
    print_fate(8);
}

/* a's port goes down at the first send. */
static void flap(void)
{
    start_ends(0);
    print_fate(8);
    expect_event(&a, IBV_EVENT_PORT_ERR);
    expect_event(&a, IBV_EVENT_PORT_ACTIVE);
    print_fate(8);
}

static void restart(struct end *end)
{
    CHECK_EQ(move(end, IBV_QPS_RESET, IBV_QP_STATE), 0);
    start_end(end);
    CHECK_EQ(ibv_poll_cq(end->cq, 1, &(struct ibv_wc) { 0 }), 0);
}

/* The argument is the MTU of a's port. */
static void too_long(void)
{
    unsigned mtu = number_argument(0);
    start_ends(512);
    CHECK_EQ(post_receive(&a, 1, BUFFER), 0);
    CHECK_EQ(post_receive(&b, 2, BUFFER), 0);
    CHECK_EQ(post(datagram(mtu, SIGNALLED)), 0);
    CHECK_EQ(post(datagram(mtu + 1, mtu < 512 ? INLINE : 0)), 0);
    CHECK_EQ(post(datagram(3, 0)), 0);
    expect(&a, mtu, IBV_WC_SUCCESS);
    expect(&a, mtu + 1, IBV_WC_LOC_LEN_ERR);
    expect(&a, 1, IBV_WC_WR_FLUSH_ERR);
    expect(&a, 3, IBV_WC_WR_FLUSH_ERR);
    expect(&b, 2, IBV_WC_SUCCESS);
    restart(&a);
    send_and_receive(8, 0);
}

/* From RTS, and from ERR before its flush. A receive that outlived a reset would be too short. */
static void reset_forgets(void)
{
    start_ends(0);
    for (int round = 0; round < 20; round++) {
        for (int i = 0; i < DEPTH; i++)
            CHECK_EQ(post_receive(&b, i, 1), 0);
        struct ibv_send_wr stray = datagram(8, SIGNALLED);
        stray.wr.ud.remote_qkey++;
        CHECK_EQ(post(stray), 0);
        if (round % 2)
            CHECK(!move(&a, IBV_QPS_ERR, IBV_QP_STATE) && !move(&b, IBV_QPS_ERR, IBV_QP_STATE));
        restart(&a), restart(&b);
        send_and_receive(100, 0);
    }
}

static void refusals(void)
{
    prepare_datagram_ends(0);
    CHECK_EQ(move(&a, IBV_QPS_INIT, TO_INIT), EINVAL);
    CHECK_EQ(move(&a, IBV_QPS_INIT, DATAGRAM_TO_INIT & ~IBV_QP_QKEY), EINVAL);
    a.path.qkey = 1u << 31;
    CHECK_EQ(move(&a, IBV_QPS_INIT, DATAGRAM_TO_INIT), EPERM);
    a.path.qkey = QKEY;
    CHECK_EQ(move(&a, IBV_QPS_INIT, DATAGRAM_TO_INIT), 0);
    CHECK_EQ(move(&a, IBV_QPS_RTR, TO_RTR), EINVAL);
    CHECK_EQ(move(&a, IBV_QPS_RTR, IBV_QP_STATE), 0);
    CHECK_EQ(move(&a, IBV_QPS_RTS, IBV_QP_STATE), EINVAL);
    CHECK_EQ(move(&a, IBV_QPS_RTS, TO_RTS), EINVAL);
    struct ibv_ah_attr local = a.path.ah_attr, no_port = local, no_gid = local;
    local.is_global = false, no_port.port_num++, no_gid.grh.sgid_index++;
    CHECK(!ibv_create_ah(a.pd, &local) && errno == EINVAL);
    CHECK(!ibv_create_ah(a.pd, &no_port) && errno == EINVAL);
    CHECK(!ibv_create_ah(a.pd, &no_gid) && errno == EINVAL);
}

/* Prints how many handles fit. */
static void exhaustion(void)
{
    start_ends(0);
    int count = 1;
    while (count < 20 && ibv_create_ah(a.pd, &a.path.ah_attr))
        count++;
    CHECK_EQ(errno, ENOMEM);
    CHECK_EQ(ibv_destroy_ah(handle), 0);
    make_handle();
    printf("%d\n", count);
}

/* A reliable pair shares the completion queues. Neither kind reaches the other. */
static void beside_reliable(void)
{
    start_ends(0);
    struct end datagram_a = a, datagram_b = b;
    a.shape.qp_type = b.shape.qp_type = IBV_QPT_RC;
    create_queue_pair(&a, 0), create_queue_pair(&b, 0);
    find_path(&a, &b), find_path(&b, &a);
    connect_end(&a), connect_end(&b);
    struct end reliable_a = a, reliable_b = b;
    CHECK_EQ(post_receive(&b, 5, BUFFER), 0);

    a = datagram_a, b = datagram_b;
    struct ibv_send_wr stray = datagram(9, SIGNALLED);
    stray.wr.ud.remote_qpn = reliable_b.qp->qp_num;
    CHECK_EQ(post(stray), 0);
    expect(&a, 9, IBV_WC_SUCCESS);
    restart(&a);
    send_and_receive(100, 0);

    a = reliable_a, b = reliable_b;
    CHECK_EQ(post(request(IBV_WR_SEND, 8, SIGNALLED)), 0);
    CHECK_EQ(expect(&b, 5, IBV_WC_SUCCESS).byte_len, 8);
    expect(&a, 8, IBV_WC_SUCCESS);
}

enum { HANDLES = 50 };
static struct ibv_ah *_Atomic made[HANDLES];

static void *make_handles(void *unused)
{
    for (int i = 0; i < HANDLES; i++) {
        struct ibv_ah *back = ibv_create_ah(b.pd, &b.path.ah_attr);
        CHECK(back && !ibv_destroy_ah(back));
        CHECK(made[i] = ibv_create_ah(a.pd, &a.path.ah_attr));
    }
    return unused;
}

/* The first thread polls without a pause meanwhile, as a rank does. */
static void handles_from_a_thread(void)
{
    start_ends(0);
    pthread_t maker;
    CHECK_EQ(pthread_create(&maker, NULL, make_handles, NULL), 0);
    for (int i = 0; i < HANDLES; i++) {
        while (!(handle = made[i]))
            CHECK_EQ(ibv_poll_cq(a.cq, 1, &(struct ibv_wc) { 0 }), 0);
        send_and_receive(i, 0);
        CHECK_EQ(ibv_destroy_ah(handle), 0);
    }
    pthread_join(maker, NULL);
}

static void reset_is_final(void)
{
    prepare_datagram_ends(0);
    CHECK_EQ(move(&a, IBV_QPS_RESET, IBV_QP_STATE), 0);
    CHECK_EQ(move(&a, IBV_QPS_INIT, DATAGRAM_TO_INIT), EINVAL);
}

static void unanswered_arp(void)
{
    prepare_datagram_ends(0);
    CHECK(!ibv_create_ah(a.pd, &a.path.ah_attr));
    CHECK_EQ(errno, ETIMEDOUT);
}

int main(int argc, char **argv)
{
    return RUN_ONE(argc, argv, SCENARIO(legal), SCENARIO(send_over), SCENARIO(readdress), SCENARIO(flap),
                   SCENARIO(too_long), SCENARIO(reset_forgets), SCENARIO(refusals), SCENARIO(exhaustion),
                   SCENARIO(beside_reliable), SCENARIO(handles_from_a_thread), SCENARIO(reset_is_final),
                   SCENARIO(unanswered_arp));
}
