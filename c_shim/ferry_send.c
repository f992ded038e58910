/* Tagged sends. */

#include "ferry_shim.h"

/* One send's arguments, under the names that MPICH's request macro expects. */
#define SEND_PARAMETERS \
    const void *buf, MPI_Aint count, MPI_Datatype datatype, int rank, int tag, MPIR_Comm *comm, int context_offset
#define SEND_ARGUMENTS buf, count, datatype, rank, tag, comm, context_offset

static inline MPIR_Request *new_request(SEND_PARAMETERS)
{
    MPIR_Request *request;
    MPIDI_Request_create_sreq(request, unused, unused);
    return request;
}

static FerryEnvelope envelope_of(const MPIR_Request * request)
{
    return (FerryEnvelope) { request->comm->rank, request->dev.match.parts.tag, request->dev.match.parts.context_id };
}

int ferry_sent(MPIR_Request * request, bool is_ok)
{
    MPIDI_VC_t *vc = ferry_vc_of(request->comm, request->dev.match.parts.rank);
    return ferry_complete(request, is_ok ? MPI_SUCCESS : ferry_peer_error(vc, "sending to"));
}

/* As in CH3, a failure shows in the request's status and not in the call that starts it. */
static int start(MPIDI_VC_t * vc, MPIR_Request * request, bool is_sync)
{
    FerryBuffer data = ferry_lend_buffer(request);
    ferry_hold_datatype(request);
    int error = ferry_contact(vc, "sending to");
    if (!error && !ferry_send(ferry_vc(vc)->peer, envelope_of(request), data, is_sync, request,
                              &ferry_request(request)->id))
        error = ferry_stopped();
    return error ? ferry_complete(request, error) : MPI_SUCCESS;
}

static inline FerryCopied try_send(MPIDI_VC_t * vc, FerryBuffer data, int tag, MPIR_Comm * comm,
                                   int context_offset, FerryUrgency urgency)
{
    FerryEnvelope envelope = { comm->rank, tag, comm->context_id + context_offset };
    if (ferry_vc(vc)->peer == FERRY_NO_PEER || (!data.start && data.len))
        return (FerryCopied) {.outcome = FERRY_COPY_REFUSED };
    return ferry_try_send(ferry_vc(vc)->peer, envelope, data, urgency);
}

int ferry_blocking_send(MPIDI_VC_t * vc, SEND_PARAMETERS, MPIR_Request ** request)
{
    FerryBuffer data = ferry_locate(buf, count, datatype);
    if (try_send(vc, data, tag, comm, context_offset, FERRY_URGENCY_BLOCKING).outcome != FERRY_COPY_REFUSED) {
        *request = NULL;
        return MPI_SUCCESS;
    }
    *request = new_request(SEND_ARGUMENTS);
    return start(vc, *request, false);
}

int ferry_nonblocking_send(MPIDI_VC_t * vc, SEND_PARAMETERS, MPIR_Request ** result)
{
    FerryBuffer data = ferry_locate(buf, count, datatype);
    FerryCopied copied = try_send(vc, data, tag, comm, context_offset, FERRY_URGENCY_NONBLOCKING);
    /* Even a finished send needs a request of its own, since it can still be cancelled. */
    MPIR_Request *request = *result = new_request(SEND_ARGUMENTS);
    ferry_request(request)->id = copied.id;
    if (copied.outcome == FERRY_COPY_REFUSED)
        return start(vc, request, false);
    if (copied.outcome == FERRY_COPY_HELD) {
        ferry_request(request)->packet_vc = NULL;
        ferry_hold(request);
    } else {
        MPIR_cc_set(&request->cc, 0);
        MPIR_Object_set_ref(request, 1);
    }
    return MPI_SUCCESS;
}

int ferry_synchronous_send(MPIDI_VC_t * vc, SEND_PARAMETERS, MPIR_Request ** request)
{
    *request = new_request(SEND_ARGUMENTS);
    return start(vc, *request, true);
}

/* The request stays open, or opens again, until the receiver has answered. */
int ferry_ask_cancel(MPIDI_VC_t * vc, MPIR_Request * request)
{
    if (ferry_vc(vc)->peer == FERRY_NO_PEER || request->status.MPI_ERROR)
        return MPI_SUCCESS;
    if (!ferry_cancel_send(ferry_vc(vc)->peer, envelope_of(request), ferry_request(request)->id, request))
        return ferry_stopped();
    int was_open;
    MPIDI_CH3U_Request_increment_cc(request, &was_open);
    if (!was_open)
        MPIR_Request_add_ref(request);
    return MPI_SUCCESS;
}
