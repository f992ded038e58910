/* Carries the failure of a message to every rank whose collective depends on it. */

#pragma once

#include "ferry_collective.h"
#include "ferry_peer.h"

/* A progress engine that fails this often in one wait has stopped, and will complete nothing more. */
#define MOST_PROGRESS_ERRORS 4096

static int inherited_flag;

static bool is_fatal(const MPIR_Errhandler * handler)
{
    return !handler || handler->handle == MPI_ERRORS_ARE_FATAL || handler->handle == MPI_ERRORS_ABORT;
}

/* A step's communicator is often an internal one, which does not tell whose handler will get the error. */
static bool every_error_is_fatal(void)
{
    MPIR_Comm *world = MPIR_Process.comm_world, *comm = world;
    if (MPIR_CVAR_ENABLE_FT || !world || !world->dev.prev)
        return false;
    /* Backwards, CH3's list is a ring. */
    do {
        if (!is_fatal(comm->errhandler))
            return false;
        comm = comm->dev.prev;
    } while (comm != world);

    MPIR_Win *lists[] = { MPIDI_RMA_Win_active_list_head, MPIDI_RMA_Win_inactive_list_head };
    for (int list = 0; list < 2; list++)
        for (MPIR_Win * window = lists[list]; window; window = window->next)
            if (!is_fatal(window->errhandler))
                return false;
    return true;
}

/* Later steps might never end, and a rank that only hears of the failure could not name its cause. */
static void end_job_if_fatal(int error)
{
    if (every_error_is_fatal())
        MPIR_Handle_fatal_error(MPIR_Process.comm_world, "a collective operation", error);
}

static int replace_with_failed(MPIR_Request ** step, MPIR_Request_kind_t kind, int rank, int error)
{
    *step = MPIR_Request_create(kind);
    if (!*step)
        return error;
    MPIR_cc_set(&(*step)->cc, 0);
    (*step)->status.MPI_SOURCE = rank;
    (*step)->status.MPI_TAG = 0;
    (*step)->status.MPI_ERROR = error;
    return MPI_SUCCESS;
}

int ferry_step_sending(int error, MPIR_Comm * comm, int rank, MPIR_Request ** step)
{
    if (likely(!error))
        return MPI_SUCCESS;
    /* CH3 refuses to send to a lost peer, without saying how it was lost. */
    MPIDI_VC_t *vc = vc_of(comm, rank);
    if (vc->comm_ops && our_vc(vc)->loss && MPIR_ERR_GET_CLASS(error) != MPIX_ERR_REVOKED)
        error = peer_error(vc, "sending to");
    return replace_with_failed(step, MPIR_REQUEST_KIND__SEND, rank, error);
}

int ferry_step_receiving(int error, MPIR_Comm * comm, int rank, MPIR_Request ** step)
{
    if (unlikely(error))
        return replace_with_failed(step, MPIR_REQUEST_KIND__RECV, rank, error);
    if (rank == MPI_ANY_SOURCE || !*step || MPIR_Request_is_complete(*step))
        return MPI_SUCCESS;
    /* A sender that cannot reach this rank, and survives that, cannot say so either. Calling it finds out. */
    MPIDI_VC_t *vc = vc_of(comm, rank);
    if (vc->comm_ops && our_vc(vc)->peer == FERRY_NO_PEER && !every_error_is_fatal())
        contact(vc, "receiving from");
    return MPI_SUCCESS;
}

/* The error of a completed step. A message that its sender has marked counts as one. */
static int outcome_of(MPIR_Request * step)
{
    MPI_Status *status = &step->status;
    bool is_receive = step->kind == MPIR_REQUEST_KIND__RECV;
    if (is_receive && !status->MPI_ERROR && status->MPI_SOURCE != MPI_PROC_NULL &&
        unlikely(MPIR_TAG_CHECK_ERROR_BIT(status->MPI_TAG))) {
        int class = MPIR_TAG_CHECK_PROC_FAILURE_BIT(status->MPI_TAG) ? MPIX_ERR_PROC_FAILED : MPI_ERR_OTHER;
        status->MPI_ERROR = mpi_error(class, "the collective had already failed on a rank that this one needs");
        MPIR_TAG_CLEAR_ERROR_BITS(status->MPI_TAG);
    }
    if (likely(!status->MPI_ERROR))
        return MPI_SUCCESS;
    /* The program's own mistakes, such as a short buffer, are better reported by the call that it made. */
    if (step->kind == MPIR_REQUEST_KIND__SEND || MPIR_ERR_GET_CLASS(status->MPI_ERROR) == MPIX_ERR_PROC_FAILED)
        end_job_if_fatal(status->MPI_ERROR);
    return status->MPI_ERROR;
}

static int first_error(int count, MPIR_Request * steps[])
{
    int first = MPI_SUCCESS;
    for (int i = 0; i < count; i++) {
        int error = MPIR_Request_is_complete(steps[i]) ? outcome_of(steps[i]) : MPI_SUCCESS;
        first = first ? first : error;
    }
    return first;
}

/* An error from progress does not end the wait, as the step would keep its buffer. */
static void wait_for_first(int count, MPIR_Request * steps[])
{
    int trouble = MPI_SUCCESS, troubles = 0;
    MPID_Progress_state state;
    MPID_Progress_start(&state);
    while (!MPIR_Request_is_complete(steps[0]) && troubles < MOST_PROGRESS_ERRORS) {
        /* The failure of a later step may be why this one never ends. */
        if (unlikely(MPIDI_Failed_vc_count)) {
            first_error(count, steps);
            if (MPIR_Request_is_anysrc_mismatched(steps[0]))
                break;
        }
        int error = MPID_Progress_wait(&state);
        if (unlikely(error)) {
            end_job_if_fatal(error);
            trouble = error;
            troubles++;
        }
    }
    MPID_Progress_end(&state);
    if (unlikely(trouble) && !steps[0]->status.MPI_ERROR)
        steps[0]->status.MPI_ERROR = trouble;
}

int ferry_steps_wait(int count, MPIR_Request * steps[])
{
    for (int i = 0; i < count; i++)
        if (!MPIR_Request_is_complete(steps[i]))
            wait_for_first(count - i, steps + i);
    return first_error(count, steps);
}

static void mark_failed(MPIR_Request * whole, int flag)
{
#if MPICH_NUMVERSION < 50000000
    whole->u.nbc.errflag = flag;
#else
    whole->u.nbc.coll_attr = flag;
#endif
}

void ferry_schedule_inherit(int flag)
{
    inherited_flag = flag;
}

void ferry_schedule_begin(MPIR_Request * whole, MPIR_Comm * comm)
{
    /* Without a communicator, the error would go to MPI_COMM_WORLD's handler. */
    if (comm && !whole->comm) {
        MPIR_Comm_add_ref(comm);
        whole->comm = comm;
    }
    if (inherited_flag)
        mark_failed(whole, inherited_flag);
    inherited_flag = 0;
}

void ferry_schedule_step_done(MPIR_Request * whole, MPIR_Request * step)
{
    int error = outcome_of(step);
    if (unlikely(error) && !whole->status.MPI_ERROR) {
        whole->status.MPI_ERROR = error;
        mark_failed(whole, FERRY_ERROR_FLAG(error));
    }
}

/* Later releases leave an algorithm at its first error, so a barrier cannot spread one. */
#if MPICH_NUMVERSION < 40300000

/* A link that fails in a barrier's last round fails only its two ends. The second barrier tells the rest. */
int ferry_roll_call(MPIR_Comm * comm, int error)
{
    for (int round = 0; round < 2; round++)
        error = either(error, MPIR_Barrier(comm, AFTER(error)));
    return error;
}

int ferry_roll_call_groups(MPIR_Comm * local, int local_leader, MPIR_Comm * bridge, int remote_leader, int tag)
{
    char mine = 0, theirs = 0;
    int error = ferry_roll_call(local, MPI_SUCCESS);
    if (local->rank == local_leader)
        error = either(error, MPIC_Sendrecv(&mine, 1, MPI_BYTE, remote_leader, tag, &theirs, 1, MPI_BYTE,
                                            remote_leader, tag, bridge, MPI_STATUS_IGNORE, AFTER(error)));
    return either(error, MPIR_Bcast(&theirs, 1, MPI_BYTE, local_leader, local, AFTER(error)));
}

/* This matches the first reduction in MPIR_Get_contextid_sparse. */
void ferry_veto_context_id(MPIR_Comm * comm, int error)
{
    int mask[MPIR_MAX_CONTEXT_MASK + 1] = { 0 };
    MPIR_Allreduce_impl(MPI_IN_PLACE, mask, MPIR_MAX_CONTEXT_MASK + 1, MPI_INT, MPI_BAND, comm, AFTER(error));
}

#endif
