/* What the shim keeps in MPICH's connections and requests. */

#pragma once

#define FERRY_IS_SHIM
#include "mpid_nem_impl.h"

#include "ferry.h"
#include "ferry_collective.h"

#if defined(MPICH_IS_THREADED) && MPICH_THREAD_GRANULARITY != MPICH_THREAD_GRANULARITY__GLOBAL
#error "ferry needs MPICH's global lock: configure with --enable-thread-cs=global"
#endif

/* For the functions that the patches to MPICH's core call. */
#define FERRY_HOOK __attribute__((visibility("hidden")))
#define FERRY_INLINE static inline __attribute__((always_inline))

/* The last argument of a collective that follows an error, or none. */
#if MPICH_NUMVERSION < 40200000
#define AFTER(error) (&(MPIR_Errflag_t) { FERRY_ERROR_FLAG(error) })
#else
#define AFTER(error) FERRY_ERROR_FLAG(error)
#endif

/* Ferry's part of a VC. */
typedef struct {
    uint32_t peer;              /* FERRY_NO_PEER until it is contacted, and once it has closed or failed */
    char *loss;                 /* why it failed, or null */
    MPIDI_VC_t *next;           /* among those that close uncontacted, or that are expected */
    bool is_expected;           /* by a freed receive, in MPI_Finalize */
    bool is_unannounced;        /* a temporary VC of MPI_Comm_accept that MPICH has not heard of yet */

    /* What waits for the connection to open. */
    bool is_open;
    bool is_needed;             /* by something that the program cannot cancel */
    int early_sends;
    bool was_absent;            /* it was lost because it had gone before the first call */

    /* One-sided operations that wait for data from this peer, oldest first. */
    MPIR_Request *first_fetch, *last_fetch;
} ferry_vc_t;

/* More than the largest element that a datatype engine will not split. */
#define FERRY_CARRY_LEN 48

/* How far a scattered buffer has been packed or unpacked. */
typedef struct {
    /* The layout, in one of two forms. */
    const struct MPII_Dataloop *vector;
    struct MPIR_Segment *segment;
    MPI_Aint offset;
    MPI_Aint end;
    /* An element that straddles two pieces of the stream. */
    char carry[FERRY_CARRY_LEN];
    uint8_t carry_start;
    uint8_t carry_end;
} ferry_cursor_t;

/* Ferry's part of a request. Nothing zeroes it. */
typedef struct {
    bool is_scattered;
    uint32_t id;                /* of a send */
    MPIR_Request *next;         /* among the held requests, a peer's fetches, or an operation's cursors */
    MPIDI_VC_t *packet_vc;
    ferry_cursor_t cursor;
    union {
        char header[sizeof(MPIDI_CH3_Pkt_t)];   /* of a packet, whose own type may need more alignment */
        struct {
            size_t capacity;    /* of a receive's buffer */
            size_t probed;      /* the handle from a matched probe */
        };
    };
} ferry_request_t;

_Static_assert(sizeof(ferry_vc_t) <= MPIDI_NEM_VC_NETMOD_AREA_LEN, "ferry's part must fit in a VC");
_Static_assert(sizeof(ferry_request_t) <= MPIDI_NEM_REQ_NETMOD_AREA_LEN, "ferry's part must fit in a request");
_Static_assert(_Alignof(ferry_request_t) <= _Alignof(void *), "MPICH aligns ferry's part only for a pointer");

FERRY_INLINE ferry_vc_t *our_vc(MPIDI_VC_t * vc)
{
    return (void *) vc->ch.netmod_area.padding;
}

FERRY_INLINE ferry_request_t *our_request(MPIR_Request * request)
{
    return (void *) request->ch.netmod_area.padding;
}

/* One of those that connect and accept use for their handshake. */
FERRY_INLINE bool is_temporary(const MPIDI_VC_t * vc)
{
    return vc->pg == NULL;
}

FERRY_INLINE bool is_lost(MPIDI_VC_t * vc)
{
    return vc->comm_ops && our_vc(vc)->loss;
}

FERRY_INLINE MPIDI_VC_t *vc_of(const MPIR_Comm * comm, int rank)
{
    return comm->dev.vcrt->vcr_table[rank];
}

/* False under another netmod, and for the communicator of a temporary VC. A wildcard goes by the first rank. */
FERRY_INLINE bool is_ours(const MPIR_Comm * comm, int rank)
{
    return vc_of(comm, MPL_MAX(rank, 0))->comm_ops;
}

/* Counts what can change the answer of lost_member: losses, and the ends of communicators. */
static unsigned membership_changes;

/* After a loss every wildcard receive asks, so the answers are kept. */
static MPIDI_VC_t *lost_member(const MPIR_Comm * comm)
{
    static struct answer {
        const MPIR_Comm *comm;
        unsigned changes;
        MPIDI_VC_t *lost;
    } answers[61];
    if (MPIDI_Failed_vc_count == 0)
        return NULL;
    struct answer *answer = &answers[comm->recvcontext_id % (sizeof answers / sizeof *answers)];
    unsigned changes = membership_changes + MPIDI_Failed_vc_count;
    if (answer->comm != comm || answer->changes != changes) {
        *answer = (struct answer) { comm, changes, NULL };
        for (int rank = 0; !answer->lost && rank < comm->remote_size; rank++)
            answer->lost = is_lost(vc_of(comm, rank)) ? vc_of(comm, rank) : NULL;
    }
    return answer->lost;
}

static double seconds_now(void)
{
    MPL_time_t now;
    double seconds;
    MPL_wtime(&now);
    MPL_wtime_todouble(&now, &seconds);
    return seconds;
}

FERRY_INLINE FerryEnvelope make_pattern(int source, int tag, int context)
{
    _Static_assert(MPI_ANY_TAG == FERRY_ANY, "tags are passed as they are");
    return (FerryEnvelope) { source == MPI_ANY_SOURCE ? FERRY_ANY : source, tag, context };
}

static FerryFlags flags;

extern MPID_nem_netmod_funcs_t MPIDI_nem_ferry_funcs;
