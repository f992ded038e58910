/* Open MPI's cm wakes a request's waiter before it has finished with the request, and takes no lock. Another thread could
 * then free it a second time, or restart it half-way. So with threads, freeing and starting wait for completions. */

#pragma once

#include "mtl_types.h"

/* Never taken under the shim's lock. */
static pthread_mutex_t handover = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static ompi_request_free_fn_t free_send, free_receive;
static ompi_request_start_fn_t start_requests;

static int free_guarded(ompi_request_free_fn_t free_request, ompi_request_t ** request)
{
    pthread_mutex_lock(&handover);
    int error = free_request(request);
    pthread_mutex_unlock(&handover);
    return error;
}

static int free_send_guarded(ompi_request_t ** request)
{
    return free_guarded(free_send, request);
}

static int free_receive_guarded(ompi_request_t ** request)
{
    return free_guarded(free_receive, request);
}

static int start_guarded(size_t count, ompi_request_t ** requests)
{
    pthread_mutex_lock(&handover);
    int error = start_requests(count, requests);
    pthread_mutex_unlock(&handover);
    return error;
}

/* For a request from one of cm's two free lists, which keep these functions from one use to the next. */
FERRY_INLINE void guard_request(ompi_request_t * request, bool is_send)
{
    if (!opal_using_threads() || request->req_start == start_guarded)
        return;
    *(is_send ? &free_send : &free_receive) = request->req_free;
    start_requests = request->req_start;
    request->req_free = is_send ? free_send_guarded : free_receive_guarded;
    request->req_start = start_guarded;
}

FERRY_INLINE void hand_over(mca_mtl_request_t * request)
{
    /* A request with a callback has no waiter, and the callback may take locks of its own. */
    bool is_guarded = opal_using_threads() && !request->ompi_req->req_complete_cb;
    if (is_guarded)
        pthread_mutex_lock(&handover);
    request->completion_callback(request);
    if (is_guarded)
        pthread_mutex_unlock(&handover);
}
