/* Finds out when a thread is blocked, so that it may sleep.
 *
 * Open MPI polls alike for MPI_Test and MPI_Wait. But it calls everything that waits through two tables, so with SPIN
 * set, those entries are wrapped. */

#pragma once

#include "mtl_types.h"

#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/pml/pml.h"
#include "ompi/request/request.h"

static _Thread_local int blocking_calls;
static mca_pml_base_module_t plain_pml;
static ompi_request_fns_t plain_requests;

FERRY_INLINE bool is_blocked(void)
{
    return flags.wants_sleep && blocking_calls > 0;
}

#define BLOCKING(table, name, parameters, ...)          \
    static int blocking_##name parameters               \
    {                                                   \
        blocking_calls++;                               \
        int error = table.name(__VA_ARGS__);            \
        blocking_calls--;                               \
        return error;                                   \
    }

typedef ompi_status_public_t status_t;

BLOCKING(plain_requests, req_wait, (ompi_request_t ** request, status_t * status), request, status)
BLOCKING(plain_requests, req_wait_any, (size_t count, ompi_request_t ** requests, int *index, status_t * status),
         count, requests, index, status)
BLOCKING(plain_requests, req_wait_all, (size_t count, ompi_request_t ** requests, status_t * statuses),
         count, requests, statuses)
BLOCKING(plain_requests, req_wait_some,
         (size_t count, ompi_request_t ** requests, int *found, int *indices, status_t * statuses),
         count, requests, found, indices, statuses)
BLOCKING(plain_pml, pml_send, (const void *buffer, size_t count, ompi_datatype_t * type, int rank, int tag,
                               mca_pml_base_send_mode_t mode, ompi_communicator_t * comm),
         buffer, count, type, rank, tag, mode, comm)
BLOCKING(plain_pml, pml_recv, (void *buffer, size_t count, ompi_datatype_t * type, int rank, int tag,
                               ompi_communicator_t * comm, status_t * status),
         buffer, count, type, rank, tag, comm, status)
BLOCKING(plain_pml, pml_probe, (int rank, int tag, ompi_communicator_t * comm, status_t * status), rank, tag, comm, status)
BLOCKING(plain_pml, pml_mprobe,
         (int rank, int tag, ompi_communicator_t * comm, struct ompi_message_t ** message, status_t * status),
         rank, tag, comm, message, status)
BLOCKING(plain_pml, pml_mrecv,
         (void *buffer, size_t count, ompi_datatype_t * type, struct ompi_message_t ** message, status_t * status),
         buffer, count, type, message, status)

static void wrap_blocking_calls(void)
{
    plain_pml = mca_pml;
    plain_requests = ompi_request_functions;
    ompi_request_functions.req_wait = blocking_req_wait;
    ompi_request_functions.req_wait_any = blocking_req_wait_any;
    ompi_request_functions.req_wait_all = blocking_req_wait_all;
    ompi_request_functions.req_wait_some = blocking_req_wait_some;
    mca_pml.pml_send = blocking_pml_send;
    mca_pml.pml_recv = blocking_pml_recv;
    mca_pml.pml_probe = blocking_pml_probe;
    mca_pml.pml_mprobe = blocking_pml_mprobe;
    mca_pml.pml_mrecv = blocking_pml_mrecv;
}

/* The component is unloaded before the tables go. */
static void unwrap_blocking_calls(void)
{
    if (ompi_request_functions.req_wait == blocking_req_wait) {
        mca_pml = plain_pml;
        ompi_request_functions = plain_requests;
    }
}
