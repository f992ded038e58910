/* The synchronisation of ferry's windows. */

#pragma once

#include "ferry_progress.h"

/* Starts a call that must be in a certain epoch, unless its window is CH3's. Loads and stores are ordered at both of
 * its ends. */
#define BEGIN(name, is_allowed, cause, ...)             \
    GENERAL(name);                                      \
    window_t *window = our_window(win);                 \
    if (!window)                                        \
        return MPIDI_general_##name(__VA_ARGS__);       \
    if (unlikely(!(is_allowed)))                        \
        return sync_error(cause);                       \
    MPL_atomic_read_write_barrier()

static int ordered(int error)
{
    MPL_atomic_read_write_barrier();
    return error;
}

static int end_access(window_t * window, enum MPIDI_RMA_states next, int error)
{
    window->win->states.access_state = next;
    if (next != MPIDI_RMA_PER_TARGET)
        ferry_window_end_epoch(window->id);
    return ordered(error);
}

int MPID_Win_fence(int assertion, MPIR_Win * win)
{
    BEGIN(Win_fence, is_between_epochs(win) && win->states.exposure_state == MPIDI_RMA_NONE,
          "a fence came within another epoch", assertion, win);
    int error = await_goal(window, EVERY_TARGET, FERRY_GOAL_REMOTE, ferry_window_flush(window->id, FERRY_NO_PEER));
    if (!(assertion & MPI_MODE_NOPRECEDE) || !(assertion & MPI_MODE_NOSUCCEED))
        error = either(error, MPIR_Barrier(win->comm_ptr, AFTER(MPI_SUCCESS)));
    return end_access(window, assertion & MPI_MODE_NOSUCCEED ? MPIDI_RMA_NONE : MPIDI_RMA_FENCE_GRANTED, error);
}

/* Gives a group's ranks in the window, which the caller frees. */
static int find_members(const window_t * window, MPIR_Group * group, int **ranks)
{
    MPIR_Group *whole;
    int size = group->size, error = MPIR_Comm_group_impl(window->win->comm_ptr, &whole);
    if (error)
        return error;
    if (!(*ranks = MPL_malloc((2 * size + 1) * sizeof **ranks, MPL_MEM_RMA)))
        MPID_Abort(NULL, MPI_ERR_NO_MEM, 1, "ferry: no memory for a group");
    for (int index = 0; index < size; index++)
        (*ranks)[size + index] = index;
    error = either(MPIR_Group_translate_ranks_impl(group, size, *ranks + size, whole, *ranks), MPIR_Group_free_impl(whole));
    for (int index = 0; index < size && !error; index++)
        if ((*ranks)[index] == MPI_UNDEFINED)
            error = mpi_error(MPI_ERR_GROUP, "process %d of the group is no member of the window", index);
    if (error) {
        MPL_free(*ranks);
        *ranks = NULL;
    }
    return error;
}

/* An origin that is lost fails the wait, and not the post. */
int MPID_Win_post(MPIR_Group * group, int assertion, MPIR_Win * win)
{
    BEGIN(Win_post, win->states.exposure_state == MPIDI_RMA_NONE, "it is exposed already", group, assertion, win);
    int *ranks, error = find_members(window, group, &ranks);
    if (error)
        return error;
    for (int index = 0; index < group->size; index++) {
        int failure = contact_member(window, ranks[index]);
        window->exposure_error = either(window->exposure_error, failure);
        if (!failure)
            ferry_window_post(window->id, peer_of(window, ranks[index]), !(assertion & MPI_MODE_NOCHECK));
    }
    MPL_free(ranks);
    win->states.exposure_state = MPIDI_RMA_PSCW_EXPO;
    return MPI_SUCCESS;
}

static int end_exposure(window_t * window, int error)
{
    error = either(window->exposure_error, error);
    window->exposure_error = MPI_SUCCESS;
    window->win->states.exposure_state = MPIDI_RMA_NONE;
    return ordered(error);
}

int MPID_Win_wait(MPIR_Win * win)
{
    BEGIN(Win_wait, win->states.exposure_state == MPIDI_RMA_PSCW_EXPO, "a wait needs a post", win);
    return end_exposure(window, await_goal(window, EVERY_TARGET, FERRY_GOAL_EXPOSURE, 0));
}

int MPID_Win_test(MPIR_Win * win, int *flag)
{
    BEGIN(Win_test, win->states.exposure_state == MPIDI_RMA_PSCW_EXPO, "a test needs a post", win, flag);
    int error = MPID_nem_ferry_test_progress(false);
    FerryOutcome outcome = error ? FERRY_OUTCOME_PENDING : ferry_window_check(window->id, FERRY_NO_PEER, FERRY_GOAL_EXPOSURE, 0);
    *flag = outcome != FERRY_OUTCOME_PENDING;
    if (!*flag)
        return error;
    return end_exposure(window, outcome == FERRY_OUTCOME_DONE ? MPI_SUCCESS : outcome_error(window, EVERY_TARGET, outcome));
}

/* Operations on mapped memory are done at once, so those targets must have posted. A loss shows at the end. */
int MPID_Win_start(MPIR_Group * group, int assertion, MPIR_Win * win)
{
    BEGIN(Win_start, is_between_epochs(win), "a start came within another epoch", group, assertion, win);
    MPL_free(window->started);
    window->started = NULL;
    int error = find_members(window, group, &window->started);
    if (error)
        return error;
    window->started_count = group->size;
    win->states.access_state = MPIDI_RMA_PSCW_GRANTED;
    for (int index = 0; index < group->size; index++) {
        int rank = window->started[index];
        if (contact_member(window, rank) || assertion & MPI_MODE_NOCHECK)
            continue;
        ferry_window_start(window->id, peer_of(window, rank));
        if (is_mapped_neighbour(window, rank))
            await_goal(window, rank, FERRY_GOAL_ACCESS, 0);
    }
    return ordered(MPI_SUCCESS);
}

int MPID_Win_complete(MPIR_Win * win)
{
    BEGIN(Win_complete, win->states.access_state == MPIDI_RMA_PSCW_GRANTED, "a complete needs a start", win);
    int error = MPI_SUCCESS;
    for (int index = 0; index < window->started_count; index++) {
        int rank = window->started[index], failure = contact_member(window, rank);
        error = either(error, failure);
        if (!failure)
            ferry_window_complete(window->id, peer_of(window, rank));
    }
    FerryGoal goal = window->is_dynamic ? FERRY_GOAL_REMOTE : FERRY_GOAL_LOCAL;
    error = either(error, await_goal(window, EVERY_TARGET, goal, ferry_window_ticket(window->id)));
    return end_access(window, MPIDI_RMA_NONE, error);
}

/* The program may load and store as soon as it has locked memory that is mapped here. */
static int await_grant_if_mapped(const window_t * window, int rank)
{
    bool is_mapped = is_own_rank(window, rank) || is_mapped_neighbour(window, rank);
    return is_mapped ? await_goal(window, rank, FERRY_GOAL_ACCESS, 0) : MPI_SUCCESS;
}

static _Thread_local struct {
    const window_t *window;
    int rank;
} last_lock;

/* A lock waits for the grant of its thread's last, so that a program which takes its locks in order cannot deadlock. */
int MPID_Win_lock(int type, int rank, int assertion, MPIR_Win * win)
{
    BEGIN(Win_lock, is_between_epochs(win) || win->states.access_state == MPIDI_RMA_PER_TARGET,
          "a lock came within another kind of epoch", type, rank, assertion, win);
    if (win->lock_epoch_count > 0 && last_lock.window == window && last_lock.rank < win->comm_ptr->local_size)
        await_goal(window, last_lock.rank, FERRY_GOAL_ACCESS, 0);
    int error = contact_member(window, rank);
    if (error)
        return error;
    FerryLock kind = assertion & MPI_MODE_NOCHECK ? FERRY_LOCK_UNCHECKED :
        type == MPI_LOCK_SHARED ? FERRY_LOCK_SHARED : FERRY_LOCK_EXCLUSIVE;
    if (!ferry_window_lock(window->id, peer_of(window, rank), kind))
        return sync_error("this target is locked already");
    last_lock.window = window, last_lock.rank = rank;
    win->lock_epoch_count++;
    win->states.access_state = MPIDI_RMA_PER_TARGET;
    error = await_grant_if_mapped(window, rank);
    return error && --win->lock_epoch_count == 0 ? end_access(window, MPIDI_RMA_NONE, error) : ordered(error);
}

/* A rank may wait for others by using only its own window. */
static int serve_others(const window_t * window, int rank)
{
    return rank == EVERY_TARGET || is_own_rank(window, rank) ? MPID_nem_ferry_test_progress(false) : MPI_SUCCESS;
}

/* For a call that a program may spin on, and that is too quick to poll each time. The thread may be off, or paused. */
FERRY_INLINE int serve_now_and_then(window_t * window)
{
    return unlikely(++window->quick_calls % POLL_INTERVAL == 0) ? MPID_nem_ferry_test_progress(false) : MPI_SUCCESS;
}

static int await_ticket(const window_t * window, int rank, FerryGoal goal, uint64_t (*begin) (uint16_t, uint32_t))
{
    uint32_t peer = peer_of(window, rank);
    bool is_known = rank == EVERY_TARGET || peer != FERRY_NO_PEER;
    int error = await_goal(window, rank, goal, is_known ? begin(window->id, peer) : 0);
    return either(error, serve_others(window, rank));
}

int MPID_Win_unlock(int rank, MPIR_Win * win)
{
    BEGIN(Win_unlock, win->states.access_state == MPIDI_RMA_PER_TARGET, "an unlock needs a lock", rank, win);
    if (last_lock.rank == rank && last_lock.window == window)
        last_lock.window = NULL;
    int error = await_ticket(window, rank, FERRY_GOAL_REMOTE, ferry_window_unlock);
    return end_access(window, --win->lock_epoch_count > 0 ? MPIDI_RMA_PER_TARGET : MPIDI_RMA_NONE, error);
}

/* A neighbour that is lost fails only the operations on it. */
int MPID_Win_lock_all(int assertion, MPIR_Win * win)
{
    BEGIN(Win_lock_all, is_between_epochs(win), "a lock came within another epoch", assertion, win);
    win->states.access_state = MPIDI_RMA_LOCK_ALL_GRANTED;
    if (assertion & MPI_MODE_NOCHECK)
        return MPI_SUCCESS;
    ferry_window_lock(window->id, FERRY_NO_PEER, FERRY_LOCK_SHARED);
    ferry_window_lock(window->id, FERRY_SELF, FERRY_LOCK_SHARED);
    for (int index = 0; index < window->neighbour_count; index++)
        if (contact_member(window, window->neighbours[index]) == MPI_SUCCESS)
            ferry_window_lock(window->id, peer_of(window, window->neighbours[index]), FERRY_LOCK_SHARED);
    return ordered(await_goal(window, EVERY_TARGET, FERRY_GOAL_ACCESS, 0));
}

int MPID_Win_unlock_all(MPIR_Win * win)
{
    BEGIN(Win_unlock_all, win->states.access_state == MPIDI_RMA_LOCK_ALL_GRANTED, "an unlock needs a lock", win);
    return end_access(window, MPIDI_RMA_NONE, await_ticket(window, EVERY_TARGET, FERRY_GOAL_REMOTE, ferry_window_unlock));
}

static uint64_t take_ticket(uint16_t window, uint32_t peer ATTRIBUTE((unused)))
{
    return ferry_window_ticket(window);
}

FERRY_INLINE int flush(window_t * window, int rank, FerryGoal goal)
{
    if (rank != EVERY_TARGET && !window->is_dynamic && is_own_rank(window, rank))
        return serve_others(window, rank);
    if (rank != EVERY_TARGET && is_mapped_neighbour(window, rank) && !is_lost(member(window, rank)))
        return serve_now_and_then(window);
    return ordered(await_ticket(window, rank, goal, goal == FERRY_GOAL_LOCAL ? take_ticket : ferry_window_flush));
}

int MPID_Win_flush(int rank, MPIR_Win * win)
{
    BEGIN(Win_flush, is_passive(win), "a flush needs a lock", rank, win);
    return flush(window, rank, FERRY_GOAL_REMOTE);
}

int MPID_Win_flush_local(int rank, MPIR_Win * win)
{
    BEGIN(Win_flush_local, is_passive(win), "a flush needs a lock", rank, win);
    return flush(window, rank, FERRY_GOAL_LOCAL);
}

int MPID_Win_flush_all(MPIR_Win * win)
{
    BEGIN(Win_flush_all, is_passive(win), "a flush needs a lock", win);
    return flush(window, EVERY_TARGET, FERRY_GOAL_REMOTE);
}

int MPID_Win_flush_local_all(MPIR_Win * win)
{
    BEGIN(Win_flush_local_all, is_passive(win), "a flush needs a lock", win);
    return flush(window, EVERY_TARGET, FERRY_GOAL_LOCAL);
}

int MPID_Win_sync(MPIR_Win * win)
{
    BEGIN(Win_sync, is_passive(win), "a sync needs a lock", win);
    return ordered(flags.background ? serve_now_and_then(window) : serve_others(window, EVERY_TARGET));
}
