/* What the shim keeps for each request and process, and the lock around it. */

#pragma once

#include "mtl_release.h"

#include "ompi/communicator/communicator.h"
#include "ompi/mca/mtl/mtl.h"
#include "ompi/proc/proc.h"
#include "ompi/runtime/mpiruntime.h"
#include "opal/datatype/opal_convertor.h"
#include "opal/runtime/opal_progress.h"

#include "ferry.h"

#define FERRY_INLINE static inline __attribute__((always_inline))

/* Open MPI 4 has no class for a process that has failed. The log has the cause. */
#define PEER_ERROR MPI_ERR_OTHER

typedef struct peer {
    /* Among all, and among those that are lost. */
    struct peer *next, *next_lost;
    ompi_proc_t *process;
    /* FERRY_NO_PEER before the first contact, and after the last. */
    uint32_t id;
    enum { PEER_LIVE, PEER_FINALIZED, PEER_LOST } state;
} peer_t;

typedef struct request {
    mca_mtl_request_t base;
    ompi_communicator_t *comm;
    opal_convertor_t *convertor;
    struct cursor *cursor;
    FerryEnvelope envelope;
    /* What a cancel can still do. */
    enum { STAGE_SENDING, STAGE_RECEIVING, STAGE_BEYOND_RECALL } stage;
    /* The rest is for sends. A cancel's answer is a second event. */
    int events_due;
    uint32_t id;
    peer_t *receiver;
    struct request *next_held;
} request_t;

static FerryFlags flags;

/* Communicators have been freed by then, so no request may be looked at. */
static bool is_finalizing;

/* Every entry runs under this lock, but no completion does, since those may call any entry. */
static opal_mutex_t mutex = OPAL_MUTEX_STATIC_INIT;

FERRY_INLINE void lock(void)
{
    OPAL_THREAD_LOCK(&mutex);
}

FERRY_INLINE void unlock(void)
{
    OPAL_THREAD_UNLOCK(&mutex);
}

/* Open MPI's waits end only by completion, so a failure that belongs to no request must end the job. */
__attribute__((cold, noreturn))
static void end_job(const char *cause)
{
    ferry_report_error(cause);
    ompi_mpi_abort(&ompi_mpi_comm_world.comm, MPI_ERR_INTERN);
    abort();
}

/* Takes what a function of ferry's has returned. */
FERRY_INLINE void require(bool is_running)
{
    if (OPAL_UNLIKELY(!is_running))
        end_job(ferry_error());
}

static void *allocate(size_t size)
{
    void *memory = malloc(size);
    if (!memory)
        end_job("out of memory");
    return memory;
}
