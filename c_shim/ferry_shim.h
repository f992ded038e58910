/* What the files of the shim share. The shim translates between MPICH and ferry.h, and holds no protocol. */

#ifndef FERRY_SHIM_H_INCLUDED
#define FERRY_SHIM_H_INCLUDED

#include "mpid_nem_impl.h"

#include "ferry.h"

#if defined(MPICH_IS_THREADED) && MPICH_THREAD_GRANULARITY != MPICH_THREAD_GRANULARITY__GLOBAL
#error "ferry needs MPICH's global lock: configure with --enable-thread-cs=global"
#endif

#pragma GCC visibility push(hidden)

#define FERRY_INLINE static inline __attribute__((always_inline))

/* Ferry's part of a VC. */
typedef struct {
    uint32_t peer;              /* FERRY_NO_PEER until it is contacted, and once it has closed or failed */
    char *loss;                 /* why it failed, or null */
    MPIDI_VC_t *next_closing;

    /* For the temporary VCs of connect and accept. */
    bool is_unannounced;        /* ferry made it, and MPICH has not heard of it yet */
    bool is_awaited;            /* some call is waiting for its packets */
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
    bool is_claimed;            /* a wildcard receive that ferry is taking out of CH3's list */
    uint32_t id;                /* of a send */
    MPIR_Request *next_held;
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

FERRY_INLINE ferry_vc_t *ferry_vc(MPIDI_VC_t * vc)
{
    return (void *) vc->ch.netmod_area.padding;
}

FERRY_INLINE ferry_request_t *ferry_request(MPIR_Request * request)
{
    return (void *) request->ch.netmod_area.padding;
}

FERRY_INLINE MPIDI_VC_t *ferry_vc_of(const MPIR_Comm * comm, int rank)
{
    return comm->dev.vcrt->vcr_table[rank];
}

FERRY_INLINE FerryEnvelope ferry_envelope(int source, int tag, int context)
{
    _Static_assert(MPI_ANY_TAG == FERRY_ANY, "tags are passed as they are");
    return (FerryEnvelope) { source == MPI_ANY_SOURCE ? FERRY_ANY : source, tag, context };
}

/* ferry_netmod.c */
extern FerryFlags ferry_flags;
extern MPIDI_Comm_ops_t ferry_comm_ops;
int ferry_mpi_error(int errclass, const char *format, ...) __attribute__((cold, format(printf, 2, 3)));
int ferry_stopped(void);
int ferry_card_of(const char *business_card, char card[MPI_MAX_PORT_NAME]);
int ferry_look_up_card(MPIDI_PG_t * group, int rank, char card[MPI_MAX_PORT_NAME]);

/* ferry_vc.c */
extern int ferry_connections_opened;
int ferry_vc_init(MPIDI_VC_t * vc);
int ferry_vc_destroy(MPIDI_VC_t * vc);
int ferry_vc_terminate(MPIDI_VC_t * vc);
int ferry_connect_to_root(const char *port_name, MPIDI_VC_t * vc);
int ferry_contact(MPIDI_VC_t * vc, const char *operation);
int ferry_peer_error(MPIDI_VC_t * vc, const char *operation);
bool ferry_comm_has(const MPIR_Comm * comm, const MPIDI_VC_t * vc);
void ferry_close_uncontacted(MPIDI_VC_t * vc);
int ferry_finish_uncontacted(void);
FerryIdentity ferry_identify(const char *group, uint32_t number, void **endpoint, uint32_t * peer);
void ferry_bind(void *endpoint, uint32_t peer);
int ferry_opened(MPIDI_VC_t * vc);
int ferry_closed(MPIDI_VC_t * vc);
int ferry_lost(MPIDI_VC_t * vc, const char *cause);

/* ferry_progress.c */
void ferry_set_has_peers(bool has_any);
int ferry_progress(int is_blocking);
bool ferry_has_mail(void);
extern MPIR_Request *ferry_held_sends, *ferry_held_packets;

/* A merged message's request stays open until the next poll sends it, so that waiting for it does. */
FERRY_INLINE void ferry_hold(MPIR_Request ** list, MPIR_Request * request)
{
    ferry_request(request)->next_held = *list;
    *list = request;
}

/* ferry_datatype.c */
FerryBuffer ferry_scatter(MPIR_Request * request, MPI_Aint offset, MPI_Aint end);
void ferry_free_cursor(ferry_cursor_t * cursor);
void ferry_free_spare_segments(void);
void ferry_pack(void *request, void *into, size_t len);
void ferry_unpack(void *request, const void *from, size_t len);

/* Where a buffer's bytes are. The start is null if they are scattered. */
FERRY_INLINE FerryBuffer ferry_locate(const void *buffer, MPI_Aint count, MPI_Datatype datatype)
{
    int is_contiguous;
    intptr_t size;
    MPI_Aint lower_bound;
    MPIR_Datatype *type;
    MPIDI_Datatype_get_info(count, datatype, is_contiguous, size, type, lower_bound);
    return (FerryBuffer) { is_contiguous ? (void *) ((uintptr_t) buffer + lower_bound) : NULL, size };
}

/* Makes a request's buffer ready for ferry, which ferry_return_buffer undoes. */
FERRY_INLINE FerryBuffer ferry_lend_buffer(MPIR_Request * request)
{
    FerryBuffer buffer = ferry_locate(request->dev.user_buf, request->dev.user_count, request->dev.datatype);
    ferry_request(request)->is_scattered = false;
    return buffer.start || !buffer.len ? buffer : ferry_scatter(request, 0, buffer.len);
}

FERRY_INLINE void ferry_return_buffer(MPIR_Request * request)
{
    if (ferry_request(request)->is_scattered)
        ferry_free_cursor(&ferry_request(request)->cursor);
}

/* The user may free a datatype while a request still needs it. */
FERRY_INLINE void ferry_hold_datatype(MPIR_Request * request)
{
    if (!HANDLE_IS_BUILTIN(request->dev.datatype)) {
        MPIR_Datatype_get_ptr(request->dev.datatype, request->dev.datatype_ptr);
        MPIR_Datatype_ptr_add_ref(request->dev.datatype_ptr);
    }
}

/* Completes a request that ferry has finished with. */
FERRY_INLINE int ferry_complete(MPIR_Request * request, int error)
{
    ferry_return_buffer(request);
    if (error)
        request->status.MPI_ERROR = error;
    return MPID_Request_complete(request);
}

/* ferry_send.c */
typedef int ferry_send_fn(MPIDI_VC_t * vc, const void *buf, MPI_Aint count, MPI_Datatype datatype, int rank,
                          int tag, MPIR_Comm * comm, int context_offset, MPIR_Request ** request);
ferry_send_fn ferry_blocking_send, ferry_nonblocking_send, ferry_synchronous_send;
int ferry_ask_cancel(MPIDI_VC_t * vc, MPIR_Request * request);
int ferry_sent(MPIR_Request * request, bool is_ok);

/* ferry_recv.c */
int ferry_recv_posted(MPIDI_VC_t * vc, MPIR_Request * request);
void ferry_wildcard_posted(MPIR_Request * request);
int ferry_wildcard_dequeued(MPIR_Request * request);
int ferry_cancel_recv(MPIDI_VC_t * vc, MPIR_Request * request);
int ferry_iprobe(MPIDI_VC_t * vc, int source, int tag, MPIR_Comm * comm, int context_offset, int *flag,
                 MPI_Status * status);
int ferry_improbe(MPIDI_VC_t * vc, int source, int tag, MPIR_Comm * comm, int context_offset, int *flag,
                  MPIR_Request ** message, MPI_Status * status);
int ferry_imrecv(MPIDI_VC_t * vc, MPIR_Request * request);
int ferry_comm_created(MPIR_Comm * comm, void *unused);
int ferry_comm_destroyed(MPIR_Comm * comm, void *unused);
void ferry_claim(void *request);
bool ferry_depends_on(void *request, void *endpoint);
int ferry_received(MPIR_Request * request, FerryStatus status);
int ferry_receive_failed(MPIR_Request * request, int source);

/* ferry_packet.c */
void ferry_install_packet_hooks(MPIDI_VC_t * vc);
int ferry_packet_sent(MPIR_Request * request, bool is_ok);

/* ferry_mpit.c */
void ferry_collect_settings(void);

/* Called by the patches to MPICH's core. */
void MPID_nem_ferry_revoke(MPIR_Comm * comm);
void MPID_nem_ferry_register_variables(void);

#pragma GCC visibility pop

#endif
