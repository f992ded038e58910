/* A strict stand-in for an RDMA card, preloaded over libibverbs and Soft-RoCE: see docs/stand-in.md.
 *
 * The program is given the stand-in's own objects. Each begins with the structure that verbs declares, and
 * points to the real one, so no call can reach Soft-RoCE unchecked. One lock covers them all. */
#ifndef CARD_H
#define CARD_H

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define FOR_EACH(item, array, count) for (typeof(&*(array)) item = (array); item < (array) + (count); item++)
#define PRINTS(position) __attribute__((format(printf, position, position + 1)))

/* Times are in nanoseconds. */
#define MILLISECOND UINT64_C(1000000)
#define NEVER UINT64_MAX

enum { MAX_PORTS = 8, GID_TABLE_LENGTH = 16, PKEY_TABLE_LENGTH = 16, FULL_MEMBER = 0x8000 };

/* profiles.c */

enum link { INFINIBAND, ETHERNET, IWARP, PROPRIETARY };

struct profile {
    const char *name, *device;
    uint32_t vendor;
    enum link link;
    unsigned max_inline, max_sge, max_wr, max_rd_atomic, max_qp;
    bool has_rc, has_srq, has_atomics, has_roce_v1, pins_queues;
    enum { SETS_EINVAL, LEAVES_ERRNO, GRANTS_LESS } on_excess_inline;
    bool drops_flushed_shared_receives, reset_is_final, has_one_receive_opcode;
};

const struct profile *profile_named(const char *name);

/* settings.c */

extern struct settings {
    const struct profile *card;
    unsigned rank;
    const char *ports, *changes, *faults;
    uint64_t path_mtu, inbound_mtu;
    uint64_t rtr_timeouts, queue_pairs, pin_limit, page, flush_ms, flush_receives, split, seed;
    uint64_t receives, address_handles, arp_ms, vlan, hide_sysfs, summary;
} settings;

#define UNSET UINT64_MAX

void read_settings(void);
uint64_t parse_number(const char *name, const char *text, uint64_t least, uint64_t most);
/* The next of the seed's numbers. Each use has its own series, so that the timing of one moves no other. */
enum series { FAULTS, JUNK, PLACEMENT, FLUSHES, SERIES };
uint32_t draw(enum series);

/* report.c */

enum rule { STATES = 2, SEND_SLOTS, COMPLETION_QUEUE, REQUESTS, BUFFERS, TEARDOWN = 9 };

extern struct summary {
    uint64_t opens, registrations, relaxed_registrations, most_pinned, queue_pairs, refused_queue_pairs;
    uint64_t rtr_timeouts, sends, split_writes, retries_exceeded, lost_receives, changes;
    uint64_t datagrams, lost_datagrams, address_handles;
    /* Of a reliable queue pair's latest move to RTR. */
    const struct port *port;
    unsigned path_mtu, traffic_class, service_level, pkey, gid_index;
} summary;

/* The program did what a card would silently get wrong. */
_Noreturn PRINTS(2) void broke(enum rule, const char *format, ...);
/* The stand-in cannot go on, through no fault of the program. */
_Noreturn PRINTS(1) void give_up(const char *format, ...);
void print_summary(void);

/* support.c */

void *real_function(const char *name);
#define REAL(function)                                                                            \
    ({                                                                                            \
        static void *_Atomic found;                                                               \
        (typeof(&(function))) (found ?: (found = real_function(#function)));                      \
    })

void *allocate(size_t count, size_t size);
/* Sets errno, and returns NULL. */
void *refuse(int error);

/* clock.c */

extern pthread_mutex_t card_lock;
static inline void unlock_card(int *unused) { (void) unused, pthread_mutex_unlock(&card_lock); }
/* Holds the lock until the end of the block. */
#define LOCKED __attribute__((cleanup(unlock_card))) int locked = pthread_mutex_lock(&card_lock)

uint64_t now(void);
/* Has the clock look again at what is due, and when. */
void wake_clock(void);

/* ports.c */

/* As much of a port as decides who reaches it. */
struct place {
    enum link link;
    enum ibv_port_state state;
    unsigned fabric, lid, address, subnet;
    uint64_t prefix;
    bool needs_global_header, has_roce_v1;
};

struct port {
    struct device *device;
    unsigned number, manager_lid, mtu;
    const struct rate {
        unsigned gbps, lanes, speed;
        const char *name;
    } *rate;
    int traffic_class, numa_node;
    uint16_t pkeys[PKEY_TABLE_LENGTH];
    struct place place;
};

struct device {
    struct ibv_device verbs;
    unsigned port_count;
    struct port *ports[MAX_PORTS];
};

extern struct device devices[MAX_PORTS];
extern struct port ports[MAX_PORTS];
extern unsigned device_count, port_count;

void make_ports(void);
/* By "DEVICE:NUMBER", or NULL. */
struct port *port_named(const char *name);
/* Applies one "KEY=VALUE". */
void describe_port(struct port *, const char *word);

/* addresses.c */

/* NULL if the device has no such port. */
struct port *port_of(struct ibv_context *, unsigned number);
/* False for an empty entry. */
bool gid_at(const struct place *, unsigned index, struct ibv_gid_entry *);
/* Whether a card would take this address for this port, wherever it leads. */
bool is_valid_address(const struct ibv_ah_attr *, const struct port *);

/* sysfs.c */

void write_sysfs(const struct port *);
void remove_sysfs(void);

/* faults.c */

void plan_faults(void);
/* Makes the changes that are due, and returns when to look again. */
uint64_t make_changes(void);
/* The count of sends at which a change is due. */
extern uint64_t next_change_at_send;

/* events.c */

/* A descriptor that is readable when a real one is, or when the stand-in has queued news of its own. */
struct news {
    int descriptor, real, count;
    TAILQ_HEAD(, item) items;
};

void open_news(struct news *, int real);
void close_news(struct news *);
void add_news(struct news *, struct ibv_async_event);
void withdraw_news(struct news *, const void *object);
/* Call it without the lock. It blocks unless the program has made the descriptor non-blocking. */
enum source { NO_NEWS, OWN_NEWS, REAL_NEWS } next_news(struct news *, struct ibv_async_event *);
void raise_port_event(const struct port *, enum ibv_event_type);

/* devices.c */

struct context {
    struct ibv_context verbs, *real;
    struct news events;
    LIST_ENTRY(context) link;
};

struct pd {
    struct ibv_pd verbs, *real;
};

extern LIST_HEAD(contexts, context) contexts;

/* Soft-RoCE's port, which carries everything. */
extern struct carrier {
    struct ibv_device_attr limits;
    struct ibv_port_attr port;
    struct ibv_gid_entry gid;
    struct ibv_ah_attr path;
} carrier;

/* The card's limits, or Soft-RoCE's where those are lower. */
extern struct ibv_device_attr limits;

/* memory.c */

/* False if the limit does not allow it. */
bool pin(size_t bytes);
void unpin(size_t bytes);
size_t pinned_by_queue(size_t entries, size_t entry_bytes);
/* Where an entry's bytes are. It must lie in a registration of this domain that has these rights. */
void *registered_bytes(const struct ibv_pd *, const struct ibv_sge *, unsigned rights);

/* completions.c and channels.c */

struct cq {
    struct ibv_cq verbs, *real;
    /* A ring of the completions that the program has not polled yet. */
    struct completion {
        struct ibv_wc wc;
        struct qp *qp;
        bool is_receive;
        uint64_t send;
    } *ring;
    unsigned first, count;
    /* Requests that may yet complete here, besides those in shared receive queues. */
    unsigned owed;
    unsigned dropped_receives, unacknowledged;
    size_t pinned;
    bool is_armed;
};

void add_completion(struct cq *, struct completion);
/* Takes over every completion that Soft-RoCE has. */
void collect_completions(struct cq *);
void discard_completions(struct cq *, struct qp *);
void check_room(struct cq *);
int poll_cq(struct ibv_cq *, int most, struct ibv_wc *);

struct channel {
    struct ibv_comp_channel verbs, *real;
    struct news events;
};

int req_notify_cq(struct ibv_cq *, int solicited_only);
/* Tells of a completion that Soft-RoCE did not make. */
void notify(struct cq *);

/* receives.c */

/* Marks the id of a real request as a receive's. */
#define RECEIVE_BIT (UINT64_C(1) << 63)

TAILQ_HEAD(receive_list, receive);

struct receive_queue {
    struct receive *slots;
    struct receive_list free, posted;
    unsigned depth, max_sge, unpolled;
};

struct srq {
    struct ibv_srq verbs, *real;
    struct receive_queue queue;
    size_t pinned;
};

void open_receive_queue(struct receive_queue *, unsigned depth, unsigned max_sge);
int post_recv(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **refused);
int post_srq_recv(struct ibv_srq *, struct ibv_recv_wr *, struct ibv_recv_wr **refused);
void receive_completed(struct qp *, struct ibv_wc);
/* Has the queue pair hold a shared buffer, as if in mid-message. */
void hold_receive(struct qp *, uint64_t real_id);
void flush_receives(struct qp *);
/* Frees the slot of a completion that has been polled or discarded. */
void retire_receive(struct qp *);

/* shared_receives.c */

/* Counts a queue pair that joins (1) or leaves (-1) its shared receive queue. */
void count_feed(struct qp *, int change);
unsigned shared_receives_of(const struct cq *);
void check_room_behind(const struct srq *);
/* Takes one buffer out of a real shared queue, for `hold_receive`. False if it is empty. */
bool take_shared_receive(struct srq *, uint64_t *real_id);

/* queue_pairs.c, states.c and flushes.c */

/* A write is posted in up to this many. */
enum { PIECES = 3, REAL_MAX_INLINE = 512 };

struct send {
    struct ibv_send_wr request;
    uint64_t length, hash;
    /* Whether the card may read the program's memory until this completes. */
    bool is_lent;
    /* A datagram above its port's MTU. */
    bool is_too_long;
};

struct qp {
    struct ibv_qp verbs, *real;
    struct ibv_qp_init_attr shape;
    struct ibv_qp_attr attributes;
    struct cq *send_cq, *receive_cq;
    struct srq *srq;
    struct port *port;

    /* The send queue, by number: retired <= completed <= forwarded <= posted, until a flush. */
    struct send *sends;
    struct ibv_sge *entries;
    char *inline_bytes;
    struct ibv_mr *inline_mr;
    uint64_t retired, completed, forwarded, posted, after_last_signalled;
    bool has_failed_send;

    struct receive_queue own_receives, *receives;
    struct receive_list held_receives;

    /* What the fabric last said of the path, and of which versions of its two ends. */
    int widest_packet;
    uint64_t versions;
    unsigned retries;
    uint64_t retry_at, flush_at;
    bool is_stalled, was_reset;

    unsigned unacknowledged;
    size_t pinned;
    LIST_ENTRY(qp) link, same_bucket;
};

extern LIST_HEAD(queue_pairs, qp) queue_pairs;

struct qp *qp_numbered(uint32_t number);
/* Forgets every request and completion, as a reset or destruction does. */
void empty_queues(struct qp *);
static inline bool is_reliable(const struct qp *qp) { return qp->shape.qp_type == IBV_QPT_RC; }
static inline bool has_stopped(const struct qp *qp) { return qp->verbs.state == IBV_QPS_ERR; }
static inline bool is_flushed(const struct qp *qp) { return has_stopped(qp) && qp->flush_at == NEVER; }
/* On a reliable queue pair's way from RESET to RTS. */
int attributes_required_for(enum ibv_qp_state);
/* Enters the error state. The flush comes later. */
void stop(struct qp *);
void flush(struct qp *);
void flush_sends(struct qp *);

/* sends.c and wire.c */

static inline struct send *send_numbered(const struct qp *qp, uint64_t number)
{
    return &qp->sends[number % qp->shape.cap.max_send_wr];
}

int post_send(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **refused);
void send_completed(struct qp *, uint64_t number, struct ibv_wc);
void retire_sends(struct qp *, uint64_t last);
void check_not_lent(uint32_t key);
/* Gives Soft-RoCE the requests that the fabric would carry. */
void forward(struct qp *);
void retry(struct qp *);

/* datagrams.c */

/* Marks a Q_Key that only a privileged program may own. In a send, it stands for the sender's own. */
#define CONTROLLED_QKEY (UINT32_C(1) << 31)

/* The queue pair must be able to send with this handle. */
void check_handle(const struct qp *, const struct ibv_ah *);
/* Turns a copy of the send's request into what Soft-RoCE should get. */
void route_datagram(const struct qp *, struct send *, struct ibv_send_wr *real);

/* fabric.c */

/* Tells every process where this queue pair is and where it sends. */
void publish(const struct qp *);
void unpublish(const struct qp *);
/* The most payload that a packet can take to the peer and back, or -1 if none gets there. */
int widest_packet(struct qp *);
/* The most payload that a datagram can take to this queue pair, or -1 if none gets there. */
int widest_datagram(const struct qp *, const struct ibv_ah_attr *, uint32_t number, uint32_t qkey);

#endif
