/* Tagged sends. */

#include "ferry_shim.h"

/* One send's arguments, under the names that MPICH's request macro expects. */
#define SEND_PARAMETERS \
    const void *buf, MPI_Aint count, MPI_Datatype datatype, int rank, int tag, MPIR_Comm *comm, int context_offset
#define SEND_ARGUMENTS buf, count, datatype, rank, tag, comm, context_offset

FERRY_INLINE MPIR_Request *new_request(SEND_PARAMETERS)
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
static __attribute__((noinline)) int start(MPIDI_VC_t * vc, MPIR_Request * request, bool is_sync)
{
    FerryBuffer data = ferry_lend_buffer(request);
    ferry_hold_datatype(request);
    int error = ferry_contact(vc, "sending to");
    if (!error && !ferry_send(ferry_vc(vc)->peer, envelope_of(request), data, is_sync, request,
                              &ferry_request(request)->id))
        error = ferry_stopped();
    return error ? ferry_complete(request, error) : MPI_SUCCESS;
}

int ferry_blocking_send(MPIDI_VC_t * vc, SEND_PARAMETERS, MPIR_Request ** request)
{
    FerryEnvelope envelope = { comm->rank, tag, comm->context_id + context_offset };
    FerryBuffer data = ferry_locate(buf, count, datatype);
    *request = NULL;
    if (ferry_try_send(ferry_vc(vc)->peer, envelope, data, FERRY_URGENCY_BLOCKING).outcome != FERRY_COPY_REFUSED)
        return MPI_SUCCESS;
    *request = new_request(SEND_ARGUMENTS);
    return start(vc, *request, false);
}

/* Even a finished send needs a request of its own, since it can still be cancelled. */
__attribute__((flatten))
int ferry_nonblocking_send(MPIDI_VC_t * vc, SEND_PARAMETERS, MPIR_Request ** result)
{
    MPIR_Request *request = *result = new_request(SEND_ARGUMENTS);
    FerryEnvelope envelope = { comm->rank, tag, request->dev.match.parts.context_id };
    FerryBuffer data = ferry_locate(buf, count, datatype);
    FerryCopied copied = ferry_try_send(ferry_vc(vc)->peer, envelope, data, FERRY_URGENCY_NONBLOCKING);
    ferry_request(request)->id = copied.id;
    if (copied.outcome == FERRY_COPY_HELD) {
        ferry_hold(&ferry_held_sends, request);
    } else if (copied.outcome == FERRY_COPY_SENT) {
        MPIR_cc_set(&request->cc, 0);
        MPIR_Object_set_ref(request, 1);
    } else {
        return start(vc, request, false);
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
