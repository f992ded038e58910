/* What the two halves of the stand-in for libibverbs share: see null_verbs.c. */

#ifndef NULL_VERBS_H
#define NULL_VERBS_H

#include <err.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

/* A preloaded library's names would otherwise replace the program's. */
#pragma GCC visibility push(hidden)

enum { MOST_OBJECTS = 64, DEPTH = 8192, MOST_PIECES = 4, MOST_INLINE = 256, MTU = 4096 };

struct receive {
    uint64_t id;
    int count;
    struct iovec pieces[MOST_PIECES];
};

struct receive_queue {
    struct ibv_srq verbs; /* unused in a queue pair's own queue */
    unsigned posted, taken;
    struct receive entries[DEPTH];
};

struct completion_queue {
    struct ibv_cq verbs;
    atomic_uint added, polled;
    struct ibv_wc entries[DEPTH];
};

/* Its number is its index. Processes map the file at different addresses, so it names its queues so too. */
struct queue_pair {
    struct ibv_qp verbs;
    pid_t owner;
    unsigned peer, receives, send_completions, receive_completions;
    uint32_t qkey;
    bool signals_all;
};

extern struct fabric {
    atomic_flag is_locked;
    atomic_uint queue_pair_count, receive_queue_count, completion_queue_count;
    struct queue_pair queue_pairs[MOST_OBJECTS];
    struct receive_queue receive_queues[MOST_OBJECTS];
    struct completion_queue completion_queues[MOST_OBJECTS];
} *fabric;

static inline void lock(void)
{
    while (atomic_flag_test_and_set(&fabric->is_locked))
        sched_yield();
}

static inline void unlock(void) { atomic_flag_clear(&fabric->is_locked); }

/* null_wire.c */

int null_poll_cq(struct ibv_cq *, int most, struct ibv_wc *);
int null_post_srq_recv(struct ibv_srq *, struct ibv_recv_wr *, struct ibv_recv_wr **refused);
int null_post_recv(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **refused);
int null_post_send(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **refused);
void stop(struct queue_pair *);
void reset(struct queue_pair *);

#pragma GCC visibility pop

#endif
