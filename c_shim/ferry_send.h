/* Tagged sends. */

#pragma once

#include "ferry_request.h"
#include "ferry_peer.h"

/* One send's arguments, under the names that MPICH's request macro expects. */
#define SEND_PARAMETERS \
    const void *buf, MPI_Aint count, MPI_Datatype datatype, int rank, int tag, MPIR_Comm *comm, int context_offset
#define SEND_ARGUMENTS buf, count, datatype, rank, tag, comm, context_offset

static MPIR_Request *held_sends;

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

static MPIDI_VC_t *receiver_of(const MPIR_Request * request)
{
    return vc_of(request->comm, request->dev.match.parts.rank);
}

static int send_ended(MPIR_Request * request, bool is_ok)
{
    MPIDI_VC_t *vc = receiver_of(request);
    our_vc(vc)->early_sends -= our_vc(vc)->early_sends > 0;
    return complete_request(request, is_ok ? MPI_SUCCESS : peer_error(vc, "sending to"));
}

/* For a held send that the last poll may not have sent. */
static __attribute__((noinline)) int await_departure(MPIR_Request * request)
{
    uint32_t peer = our_vc(receiver_of(request))->peer;
    our_request(request)->is_scattered = false;
    if (peer == FERRY_NO_PEER)
        return send_ended(request, !our_vc(receiver_of(request))->loss);
    return ferry_await_departure(peer, request) ? MPI_SUCCESS : complete_request(request, stop_error());
}

/* As in CH3, a failure shows in the request's status and not in the call that starts it. */
static __attribute__((noinline)) int start_send(MPIDI_VC_t * vc, MPIR_Request * request, bool is_sync)
{
    FerryBuffer data = lend_buffer(request);
    hold_datatype(request);
    bool is_collective = request->dev.match.parts.context_id != request->comm->context_id;
    our_vc(vc)->is_needed |= is_collective;
    int error = try_contact(vc, "sending to");
    our_vc(vc)->early_sends += !error && !our_vc(vc)->is_open;
    if (!error && !ferry_send(our_vc(vc)->peer, envelope_of(request), data, is_sync, request,
                              &our_request(request)->id))
        error = stop_error();
    return error ? complete_request(request, error) : MPI_SUCCESS;
}

static int blocking_send(MPIDI_VC_t * vc, SEND_PARAMETERS, MPIR_Request ** request)
{
    FerryEnvelope envelope = { comm->rank, tag, comm->context_id + context_offset };
    FerryBuffer data = locate_buffer(buf, count, datatype);
    FerryCopy outcome = ferry_try_send(our_vc(vc)->peer, envelope, data);
    *request = NULL;
    if (outcome == FERRY_COPY_SENT)
        return MPI_SUCCESS;
    *request = new_request(SEND_ARGUMENTS);
    our_vc(vc)->is_needed = true;
    return outcome == FERRY_COPY_HELD ? await_departure(*request) : start_send(vc, *request, false);
}

/* Even a finished send needs a request of its own, since it can still be cancelled. */
static int nonblocking_send(MPIDI_VC_t * vc, SEND_PARAMETERS, MPIR_Request ** result)
{
    MPIR_Request *request = *result = new_request(SEND_ARGUMENTS);
    FerryEnvelope envelope = { comm->rank, tag, request->dev.match.parts.context_id };
    FerryBuffer data = locate_buffer(buf, count, datatype);
    FerryCopied copied = ferry_try_isend(our_vc(vc)->peer, envelope, data);
    our_request(request)->id = copied.id;
    if (copied.outcome == FERRY_COPY_HELD) {
        hold_request(&held_sends, request);
    } else if (copied.outcome == FERRY_COPY_SENT) {
        MPIR_cc_set(&request->cc, 0);
        MPIR_Object_set_ref(request, 1);
    } else {
        return start_send(receiver_of(request), request, false);
    }
    return MPI_SUCCESS;
}

static int synchronous_send(MPIDI_VC_t * vc, SEND_PARAMETERS, MPIR_Request ** request)
{
    *request = new_request(SEND_ARGUMENTS);
    return start_send(vc, *request, true);
}

static int blocking_synchronous_send(MPIDI_VC_t * vc, SEND_PARAMETERS, MPIR_Request ** request)
{
    our_vc(vc)->is_needed = true;
    return synchronous_send(vc, SEND_ARGUMENTS, request);
}

/* The request stays open, or opens again, until the receiver has answered. A send that has failed for want of a
 * receiver is as good as cancelled. */
static int ask_cancel(MPIDI_VC_t * vc, MPIR_Request * request)
{
    if (request->status.MPI_ERROR && our_vc(vc)->was_absent) {
        request->status.MPI_ERROR = MPI_SUCCESS;
        MPIR_STATUS_SET_CANCEL_BIT(request->status, TRUE);
    }
    if (our_vc(vc)->peer == FERRY_NO_PEER || request->status.MPI_ERROR)
        return MPI_SUCCESS;
    if (!ferry_cancel_send(our_vc(vc)->peer, envelope_of(request), our_request(request)->id, request))
        return stop_error();
    int was_open;
    MPIDI_CH3U_Request_increment_cc(request, &was_open);
    if (!was_open)
        MPIR_Request_add_ref(request);
    return MPI_SUCCESS;
}
