/* Sends CH3's own packets: one-sided operations, connect and accept, revoke, close. */

#pragma once

#include "ferry_window.h"

static MPIR_Request *held_packets;

/* Operations come in bursts, and are always followed by a synchronisation that waits for their requests. */
static FerryUrgency urgency_of(const MPIDI_CH3_Pkt_type_t * header)
{
    switch (*header) {
        case MPIDI_CH3_PKT_PUT:
        case MPIDI_CH3_PKT_PUT_IMMED:
        case MPIDI_CH3_PKT_ACCUMULATE:
        case MPIDI_CH3_PKT_ACCUMULATE_IMMED:
        case MPIDI_CH3_PKT_GET_RESP:
        case MPIDI_CH3_PKT_GET_RESP_IMMED:
            return FERRY_URGENCY_NONBLOCKING;
        default:
            return FERRY_URGENCY_NOW;
    }
}

/* A header may be on the caller's stack, and takes its full size on the wire whatever its own is. */
static FerryBuffer copy_header(void *copy, const void *header, intptr_t len)
{
    memset(copy, 0, sizeof(MPIDI_CH3_Pkt_t));
    memcpy(copy, header, MPL_MIN((size_t) len, sizeof(MPIDI_CH3_Pkt_t)));
    return (FerryBuffer) { copy, sizeof(MPIDI_CH3_Pkt_t) };
}

static FerryBuffer adopt(MPIR_Request * request, MPIDI_VC_t * vc, const void *header, intptr_t len)
{
    ferry_request_t *own = our_request(request);
    own->packet_vc = vc;
    own->is_scattered = false;
    return copy_header(own->header, header, len);
}

/* After a failure the VC may have been freed. */
static int packet_ended(MPIR_Request * request, bool is_ok)
{
    return_buffer(request);
    if (!is_ok)
        return fail_packet(request, mpi_error(MPIX_ERR_PROC_FAILED, "a packet was lost with its connection"));
    int is_complete, error = MPIDI_CH3U_Handle_send_req(our_request(request)->packet_vc, request, &is_complete);
    /* Only CH3's own non-contiguous send refills a request, and send_scattered takes its place. */
    return error || is_complete ? error : mpi_error(MPI_ERR_INTERN, "a packet's request asked for more");
}

/* A packet for a lost peer is dropped with no error, as its sender may be a handler inside any call. */
static int prepare_packet(MPIDI_VC_t * vc, FerryBuffer header)
{
    MPIDI_CH3_Pkt_t packet;
    memcpy(&packet, header.start, sizeof packet);
    if (is_lost(vc) || packet.type == MPIDI_CH3_PKT_CLOSE)
        return MPI_SUCCESS;
    if (MPIDI_CH3I_RMA_PKT_IS_READ_OP(packet))
        note_fetch(vc, &packet);
    return contact(vc, "sending a packet to");
}

/* Queues the header, the vectors and then the last part, which brings the request. */
static int enqueue(MPIDI_VC_t * vc, MPIR_Request * request, FerryBuffer header, const struct iovec *vectors,
                   int count, FerryBuffer last)
{
    uint32_t peer = our_vc(vc)->peer;
    if (peer == FERRY_NO_PEER)
        return packet_ended(request, false);
    bool is_ok = ferry_send_packet(peer, header, NULL);
    for (int index = 0; index < count && is_ok; index++)
        is_ok = ferry_send_packet(peer, (FerryBuffer) { vectors[index].iov_base, vectors[index].iov_len }, NULL);
    return is_ok && ferry_send_packet(peer, last, request) ? MPI_SUCCESS : stop_error();
}

static FerryCopy try_send(MPIDI_VC_t * vc, FerryBuffer header, FerryBuffer data)
{
    return ferry_try_send_packet(our_vc(vc)->peer, header, data, urgency_of(header.start)).outcome;
}

static int follow_up(MPIDI_VC_t * vc, MPIR_Request * request, FerryCopy outcome, FerryBuffer header, FerryBuffer data)
{
    if (outcome == FERRY_COPY_REFUSED)
        return enqueue(vc, request, header, NULL, 0, data);
    if (outcome == FERRY_COPY_SENT)
        return packet_ended(request, true);
    hold_request(&held_packets, request);
    return MPI_SUCCESS;
}

static int start_contiguous(MPIDI_VC_t * vc, void *header, intptr_t header_len, void *bytes, intptr_t len,
                            MPIR_Request ** result)
{
    MPIDI_CH3_Pkt_t copy;
    FerryBuffer whole = copy_header(&copy, header, header_len), data = { bytes, len };
    *result = NULL;
    if (copy.type == MPIDI_CH3_PKT_CLOSE && our_vc(vc)->peer == FERRY_NO_PEER) {
        close_uncontacted(vc);
        return MPI_SUCCESS;
    }
    int error = prepare_packet(vc, whole);
    if (error)
        return error;
    FerryCopy outcome = try_send(vc, whole, data);
    if (outcome == FERRY_COPY_SENT)
        return MPI_SUCCESS;

    MPIR_Request *request = *result = MPIR_Request_create(MPIR_REQUEST_KIND__SEND);
    MPIR_Object_set_ref(request, 2);
    return follow_up(vc, request, outcome, adopt(request, vc, header, header_len), data);
}

static int send_contiguous(MPIDI_VC_t * vc, MPIR_Request * request, void *header, intptr_t header_len,
                           void *bytes, intptr_t len)
{
    FerryBuffer whole = adopt(request, vc, header, header_len), data = { bytes, len };
    int error = prepare_packet(vc, whole);
    return error ? error : follow_up(vc, request, try_send(vc, whole, data), whole, data);
}

static int send_vectors(MPIDI_VC_t * vc, MPIR_Request * request, void *header, intptr_t header_len,
                        struct iovec *vectors, int count)
{
    FerryBuffer whole = adopt(request, vc, header, header_len);
    int error = prepare_packet(vc, whole);
    return error ? error : enqueue(vc, request, whole, vectors, count, (FerryBuffer) { NULL, 0 });
}

static int send_scattered(MPIDI_VC_t * vc, MPIR_Request * request, void *header, intptr_t header_len,
                          struct iovec *vectors, int count)
{
    FerryBuffer whole = adopt(request, vc, header, header_len);
    int error = prepare_packet(vc, whole);
    if (error)
        return error;
    /* Nothing is left to refill once ferry has sent it all. */
    request->dev.OnDataAvail = request->dev.OnFinal;
    return enqueue(vc, request, whole, vectors, count, scatter(request, request->dev.msg_offset, request->dev.msgsize));
}

static void install_packet_hooks(MPIDI_VC_t * vc)
{
    vc->ch.iStartContigMsg = start_contiguous;
    vc->ch.iSendContig = send_contiguous;
    vc->ch.iSendIov = send_vectors;
    vc->sendNoncontig_fn = send_scattered;
}
