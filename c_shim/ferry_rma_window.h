/* The windows that ferry has taken over: making and freeing them, and waiting on them.
 *
 * CH3 still makes each window, with its memory and its table of members, and keeps its attributes. */

#pragma once

#include "ferry_names.h"
#include "ferry_peer.h"

#include "mpidrma.h"

#if MPICH_NUMVERSION < 40100000
typedef int count_t;
#else
typedef MPI_Aint count_t;
#endif

/* Declares CH3's own version of a call, under the name that ferry_renames.h gives it. */
#define GENERAL(name) __typeof__(MPID_##name) MPIDI_general_##name

#ifdef MPIR_BYTE_INTERNAL
#define MPIR_BYTES MPIR_BYTE_INTERNAL
#else
#define MPIR_BYTES MPI_BYTE
#endif

#define EVERY_TARGET MPI_ANY_SOURCE
/* What each member tells the others of a new window. */
typedef struct {
    FerryKeys keys;
    bool declines;              /* it leaves its windows to CH3 */
} member_t;

typedef struct {
    MPIR_Win *win;
    uint16_t id;
    bool is_dynamic;
    member_t *members;          /* by rank, or null if none has keys */
    int *neighbours;            /* the other ranks whose memory is mapped here */
    int neighbour_count;
    int *started;               /* the targets of MPI_Win_start */
    int started_count;
    unsigned quick_calls;
    int exposure_error;         /* for an origin that was lost before the post */
    pthread_mutex_t *guard, own_guard;
} window_t;

/* By the context id of its communicator, which is the same in every member. */
static window_t *windows[UINT16_MAX + 1];

static uint64_t *mapped_operations, *mapped_bytes;

/* Null for a window of CH3's. */
FERRY_INLINE window_t *our_window(const MPIR_Win * win)
{
    return windows[(uint16_t) win->comm_ptr->recvcontext_id];
}

FERRY_INLINE MPIDI_VC_t *member(const window_t * window, int rank)
{
    return vc_of(window->win->comm_ptr, rank);
}

FERRY_INLINE uint32_t peer_of(const window_t * window, int rank)
{
    return rank == EVERY_TARGET ? FERRY_NO_PEER : our_vc(member(window, rank))->peer;
}

FERRY_INLINE bool is_own_rank(const window_t * window, int rank)
{
    return rank == window->win->comm_ptr->rank;
}

FERRY_INLINE bool is_mapped_neighbour(const window_t * window, int rank)
{
    return window->win->shm_allocated && !is_own_rank(window, rank) &&
        MPIR_Get_intranode_rank(window->win->comm_ptr, rank) >= 0;
}

/* A process that died with it has left one accumulate half done, as it could a put. */
static void guard_window(uint16_t id, bool is_held)
{
    if (!is_held)
        pthread_mutex_unlock(windows[id]->guard);
    else if (pthread_mutex_lock(windows[id]->guard) == EOWNERDEAD)
        pthread_mutex_consistent(windows[id]->guard);
}

__attribute__((cold))
static int sync_error(const char *cause)
{
    return mpi_error(MPI_ERR_RMA_SYNC, "wrong synchronization of a window: %s", cause);
}

static int contact_member(const window_t * window, int rank)
{
    return contact(member(window, rank), "one-sided communication with");
}

__attribute__((cold))
static int target_error(MPIDI_VC_t * target, FerryOutcome outcome)
{
    if (outcome == FERRY_OUTCOME_OUT_OF_RANGE)
        return mpi_error(MPI_ERR_RMA_RANGE, "an operation was for memory that its target has not attached to the window");
    if (outcome == FERRY_OUTCOME_STOPPED)
        return stop_error();
    return target ? peer_error(target, "one-sided communication with") :
        mpi_error(MPIX_ERR_PROC_FAILED, "a one-sided operation failed, as its target has");
}

__attribute__((cold))
static int outcome_error(const window_t * window, int rank, FerryOutcome outcome)
{
    return target_error(rank == EVERY_TARGET ? lost_member(window->win->comm_ptr) : member(window, rank), outcome);
}

static int await_goal(const window_t * window, int rank, FerryGoal goal, uint64_t ticket)
{
    for (int error = MPI_SUCCESS;; error = wait_progress_engine()) {
        uint32_t peer = peer_of(window, rank);
        if (error || (rank != EVERY_TARGET && peer == FERRY_NO_PEER))
            return error || !is_lost(member(window, rank)) ? error : outcome_error(window, rank, FERRY_OUTCOME_LOST);
        FerryOutcome outcome = ferry_window_await(window->id, peer, goal, ticket);
        if (outcome != FERRY_OUTCOME_PENDING)
            return outcome == FERRY_OUTCOME_DONE ? MPI_SUCCESS : outcome_error(window, rank, outcome);
    }
}

static void drop_window(window_t * window)
{
    ferry_window_close(window->id);
    windows[window->id] = NULL;
    MPL_free(window->members);
    MPL_free(window->neighbours);
    MPL_free(window->started);
    MPL_free(window);
}

static void find_neighbours(window_t * window)
{
    MPIR_Win *win = window->win;
    for (int rank = 0; win->shm_allocated && rank < win->comm_ptr->local_size; rank++)
        if (is_mapped_neighbour(window, rank))
            window->neighbours[window->neighbour_count++] = rank;
    window->guard = win->shm_allocated && win->shm_mutex ? win->shm_mutex : &window->own_guard;
    /* CH3's would stay locked if its holder died. */
    if (win->shm_mutex && win->create_flavor != MPI_WIN_FLAVOR_CREATE && win->comm_ptr->node_comm->rank == 0) {
        pthread_mutexattr_t attributes;
        pthread_mutexattr_init(&attributes);
        pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
        pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
        pthread_mutex_init(win->shm_mutex, &attributes);
        pthread_mutexattr_destroy(&attributes);
    }
}

/* Ferry's thread answers only the calls of its own job. */
static int connect_to_other_jobs(const window_t * window)
{
    int error = MPI_SUCCESS, size = window->win->comm_ptr->local_size;
    for (int rank = 0; rank < size && !error; rank++)
        if (member(window, rank)->pg != MPIDI_Process.my_pg)
            error = contact_member(window, rank);
    for (int rank = 0; rank < size && !error; rank++) {
        MPIDI_VC_t *vc = member(window, rank);
        while (vc->pg != MPIDI_Process.my_pg && !our_vc(vc)->is_open && !is_lost(vc) && !error)
            error = MPID_Progress_poke();
    }
    return error;
}

/* A window is open here before any member can leave the exchange of keys. */
static int take_over(int error, MPIR_Win ** made)
{
    if (error || MPID_nem_netmod_func != &MPIDI_nem_ferry_funcs)
        return error;
    MPIR_Win *win = *made;
    MPIR_Comm *comm = win->comm_ptr;
    int node_size = comm->node_comm ? comm->node_comm->local_size : 1;
    window_t *window = MPL_malloc(sizeof *window, MPL_MEM_RMA);
    member_t *members = MPL_calloc(comm->local_size, sizeof *members, MPL_MEM_RMA);
    int *neighbours = MPL_malloc(node_size * sizeof *neighbours, MPL_MEM_RMA);
    if (!window || !members || !neighbours)
        MPID_Abort(NULL, MPI_ERR_NO_MEM, 1, "ferry: no memory for a window");
    *window = (window_t) {.win = win,.id = comm->recvcontext_id,.is_dynamic = win->create_flavor == MPI_WIN_FLAVOR_DYNAMIC,
        .members = members,.neighbours = neighbours,.own_guard = PTHREAD_MUTEX_INITIALIZER
    };
    windows[window->id] = window;
    remember_window(win);
    mapped_operations = ferry_mapped_operations();
    mapped_bytes = ferry_mapped_bytes();
    find_neighbours(window);
    bool wants_key = flags.windows && node_size < comm->local_size;
    FerryKeys keys = ferry_window_open(window->id, (FerryBuffer) { win->base, win->size }, window->is_dynamic, wants_key);
    /* Field by field, so that no undefined padding is sent. */
    members[comm->rank].keys.are_valid = keys.are_valid;
    memcpy(members[comm->rank].keys.keys, keys.keys, sizeof keys.keys);
    members[comm->rank].declines = !flags.windows;
    error = MPIR_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, members, sizeof *members, MPIR_BYTES, comm, AFTER(MPI_SUCCESS));

    bool is_declined = false, has_keys = false;
    for (int rank = 0; rank < comm->local_size && !error; rank++) {
        is_declined |= members[rank].declines;
        has_keys |= members[rank].keys.are_valid;
    }
    if (!has_keys) {
        MPL_free(members);
        window->members = NULL;
    }
    if (error || is_declined || (error = connect_to_other_jobs(window)))
        drop_window(window);
    return error;
}

GENERAL(Win_create);
int MPID_Win_create(void *base, MPI_Aint size, count_t unit, MPIR_Info * info, MPIR_Comm * comm, MPIR_Win ** win)
{
    return take_over(MPIDI_general_Win_create(base, size, unit, info, comm, win), win);
}

GENERAL(Win_allocate);
int MPID_Win_allocate(MPI_Aint size, count_t unit, MPIR_Info * info, MPIR_Comm * comm, void *base, MPIR_Win ** win)
{
    return take_over(MPIDI_general_Win_allocate(size, unit, info, comm, base, win), win);
}

GENERAL(Win_allocate_shared);
int MPID_Win_allocate_shared(MPI_Aint size, count_t unit, MPIR_Info * info, MPIR_Comm * comm, void *base, MPIR_Win ** win)
{
    return take_over(MPIDI_general_Win_allocate_shared(size, unit, info, comm, base, win), win);
}

GENERAL(Win_create_dynamic);
int MPID_Win_create_dynamic(MPIR_Info * info, MPIR_Comm * comm, MPIR_Win ** win)
{
    return take_over(MPIDI_general_Win_create_dynamic(info, comm, win), win);
}

GENERAL(Win_attach);
int MPID_Win_attach(MPIR_Win * win, void *base, MPI_Aint size)
{
    if (!our_window(win))
        return MPIDI_general_Win_attach(win, base, size);
    return ferry_window_attach(our_window(win)->id, (FerryBuffer) { base, size }) ? MPI_SUCCESS : stop_error();
}

GENERAL(Win_detach);
int MPID_Win_detach(MPIR_Win * win, const void *base)
{
    if (!our_window(win))
        return MPIDI_general_Win_detach(win, base);
    return ferry_window_detach(our_window(win)->id, base) ? MPI_SUCCESS : stop_error();
}

/* The epochs are kept in CH3's own fields. A fence may or may not have begun one. */
static bool is_between_epochs(const MPIR_Win * win)
{
    return win->states.access_state == MPIDI_RMA_NONE || win->states.access_state == MPIDI_RMA_FENCE_GRANTED;
}

/* CH3's has a barrier, after which no member has anything left. A member that is lost fails that too. */
GENERAL(Win_free);
int MPID_Win_free(MPIR_Win ** win)
{
    window_t *window = our_window(*win);
    if (window && is_between_epochs(*win)) {
        ferry_window_flush(window->id, FERRY_NO_PEER);
        await_goal(window, EVERY_TARGET, FERRY_GOAL_REMOTE, UINT64_MAX);
    }
    int error = MPIDI_general_Win_free(win);
    if (window && !error)
        drop_window(window);
    return error;
}
