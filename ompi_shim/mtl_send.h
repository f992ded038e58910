/* Sends. Open MPI itself copies buffered ones and restarts persistent ones, and a ready one is a standard one. */

#pragma once

#include "mtl_envelope.h"
#include "mtl_peer.h"
#include "mtl_request.h"

#include <stdatomic.h>

/* A message that has been copied, but has yet to leave, keeps its request open until the next poll. */
static request_t *held_sends;

static atomic_bool uses_buffered_sends;

/* For either of a send's events. */
static void count_send_event(request_t * request)
{
    if (--request->events_due == 0)
        complete(request);
}

static void send_ended(request_t * request, bool is_ok)
{
    status_of(request)->MPI_ERROR = is_ok ? MPI_SUCCESS : PEER_ERROR;
    count_send_event(request);
}

static void cancel_answered(request_t * request, bool is_cancelled)
{
    status_of(request)->_cancelled = is_cancelled;
    count_send_event(request);
}

static void cancel_send(request_t * request)
{
    request->stage = STAGE_BEYOND_RECALL;
    if (request->receiver->id != FERRY_NO_PEER) {
        request->events_due++;
        require(ferry_cancel_send(request->receiver->id, request->envelope, request->id, request));
    }
}

static void await_departure(request_t * request)
{
    request->events_due = 1;
    if (request->receiver->id == FERRY_NO_PEER)
        send_ended(request, request->receiver->state != PEER_LOST);
    else
        require(ferry_await_departure(request->receiver->id, request));
}

/* Call it after a poll. Returns how many it has taken. */
static int settle_held_sends(void)
{
    int count = 0;
    bool have_left = !peers_lost && !ferry_has_backlog();
    /* Completions may hold more, which no poll has seen. */
    request_t *next = held_sends;
    held_sends = NULL;
    for (request_t * request; (request = next); count++) {
        next = request->next_held;
        if (have_left)
            complete(request);
        else
            await_departure(request);
    }
    return count;
}

static __attribute__((noinline)) void start_send(request_t * request, mca_pml_base_send_mode_t mode)
{
    if (!contact(request->receiver)) {
        fail(request);
        return;
    }
    request->stage = STAGE_SENDING;
    request->events_due = 1;
    require(ferry_send(request->receiver->id, request->envelope, locate_send_buffer(request->convertor),
                       mode == MCA_PML_BASE_SEND_SYNCHRONOUS, request, &request->id));
}

static int isend(mca_mtl_base_module_t * module, ompi_communicator_t * comm, int rank, int tag,
                 opal_convertor_t * convertor, mca_pml_base_send_mode_t mode, bool is_blocking, mca_mtl_request_t * base)
{
    FerryEnvelope envelope = make_envelope(comm, comm->c_my_rank, tag);
    request_t *request = begin_request(base, comm, envelope, convertor);
    lock();
    guard_request(base->ompi_req, true);
    if (mode == MCA_PML_BASE_SEND_BUFFERED)
        uses_buffered_sends = true;
    request->receiver = peer_of(ompi_comm_peer_lookup(comm, rank));
    FerryCopy outcome = mode == MCA_PML_BASE_SEND_SYNCHRONOUS ? FERRY_COPY_REFUSED :
        ferry_try_isend(request->receiver->id, envelope, locate_send_buffer(convertor)).outcome;
    if (outcome == FERRY_COPY_SENT) {
        complete(request);
    } else if (outcome == FERRY_COPY_HELD) {
        request->next_held = held_sends;
        held_sends = request;
    } else {
        start_send(request, mode);
    }
    unlock();
    return OMPI_SUCCESS;
}

/* A blocking send comes with no request. */
typedef struct {
    request_t request;
    ompi_request_t for_its_status;
    atomic_bool is_complete;
} blocking_send_t;

static void end_blocking_send(mca_mtl_request_t * base)
{
    atomic_store_explicit(&((blocking_send_t *) base)->is_complete, true, memory_order_release);
}

/* Lets go of the lock. */
static __attribute__((noinline)) int send_and_wait(peer_t * receiver, FerryEnvelope envelope,
                                                   opal_convertor_t * convertor, mca_pml_base_send_mode_t mode,
                                                   bool is_held)
{
    blocking_send_t send = {.request = {.base = {&send.for_its_status, end_blocking_send},.receiver = receiver} };
    request_t *request = begin_request(&send.request.base, NULL, envelope, convertor);
    if (is_held)
        await_departure(request);
    else
        start_send(request, mode);
    unlock();
    while (!atomic_load_explicit(&send.is_complete, memory_order_acquire))
        opal_progress();
    return status_of(request)->MPI_ERROR;
}

static int blocking_send(mca_mtl_base_module_t * module, ompi_communicator_t * comm, int rank, int tag,
                         opal_convertor_t * convertor, mca_pml_base_send_mode_t mode)
{
    FerryEnvelope envelope = make_envelope(comm, comm->c_my_rank, tag);
    lock();
    peer_t *receiver = peer_of(ompi_comm_peer_lookup(comm, rank));
    FerryCopy outcome = mode == MCA_PML_BASE_SEND_SYNCHRONOUS ? FERRY_COPY_REFUSED :
        ferry_try_send(receiver->id, envelope, locate_send_buffer(convertor));
    if (outcome != FERRY_COPY_SENT)
        return send_and_wait(receiver, envelope, convertor, mode, outcome == FERRY_COPY_HELD);
    unlock();
    return OMPI_SUCCESS;
}
