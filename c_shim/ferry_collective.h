/* What the patches to MPICH's collectives call. A step is the request of one of a collective's messages.
 *
 * A collective whose step has failed goes on to its end, and marks what it sends from then on, so that nobody waits
 * for it in vain and everybody who depends on it fails too. */

#ifndef FERRY_COLLECTIVE_H_INCLUDED
#define FERRY_COLLECTIVE_H_INCLUDED

#include "mpiimpl.h"

/* An error as MPICH's algorithms pass it on. */
#define FERRY_ERROR_FLAG(error) \
    (!(error) ? 0 : \
     MPIR_ERR_GET_CLASS(error) == MPIX_ERR_PROC_FAILED ? MPIR_ERR_PROC_FAILED : MPIR_ERR_OTHER)

#ifdef HAVE_NEMESIS_FERRY

/* Take the result of starting a step. One that could not start becomes one that has failed. */
int ferry_step_sending(int error, MPIR_Comm * comm, int rank, MPIR_Request ** step);
int ferry_step_receiving(int error, MPIR_Comm * comm, int rank, MPIR_Request ** step);

/* Waits for all of them, whatever fails. Each one's status has its error, and the first is returned. */
int ferry_steps_wait(int count, MPIR_Request * steps[]);

/* For a nonblocking collective, whose own request is `whole`. */
void ferry_schedule_begin(MPIR_Request * whole, MPIR_Comm * comm);
void ferry_schedule_step_done(MPIR_Request * whole, MPIR_Request * step);

/* The next schedule is a phase of a blocking collective, which has this flag so far. */
void ferry_schedule_inherit(int flag);

/* For calls made of several collectives, which a rank leaves at the first that fails. Either all ranks pass a roll
 * call or none does, unless a peer is lost meanwhile. */
int ferry_roll_call(MPIR_Comm * comm, int error);
int ferry_roll_call_groups(MPIR_Comm * local, int local_leader, MPIR_Comm * bridge, int remote_leader, int tag);

/* Fails the agreement on a context id, for ranks that have gone on to it without this one. */
void ferry_veto_context_id(MPIR_Comm * comm, int error);

#else

#define ferry_step_sending(error, comm, rank, step) (error)
#define ferry_step_receiving(error, comm, rank, step) (error)
#define ferry_steps_wait(count, steps) MPI_SUCCESS
#define ferry_schedule_begin(whole, comm)
#define ferry_schedule_step_done(whole, step)
#define ferry_schedule_inherit(flag)
#define ferry_roll_call(comm, error) (error)
#define ferry_roll_call_groups(local, local_leader, bridge, remote_leader, tag) MPI_SUCCESS
#define ferry_veto_context_id(comm, error) ((void) 0)

#endif
#endif
