/* One-sided operations. The plain ones on memory that is mapped here are done at once, and ferry takes the rest. */

#pragma once

#include "ferry_reduce.h"
#include "ferry_request.h"
#include "ferry_rma_window.h"

/* With this many of a target's operations waiting to start, the next one polls; and with the second, it blocks. */
#define POLL_INTERVAL 256
#define MOST_WAITING 20000

typedef struct {
    const void *start;
    MPI_Aint count;
    MPI_Datatype type;
} data_t;

/* The target's data starts at a displacement. What an action does not need has a count of 0. */
typedef struct {
    FerryAction action;
    MPI_Op op;
    data_t operand, result, target;
    int rank;
    const void *expected;
} access_t;

#define NOTHING { NULL, 0, MPI_BYTE }
#define TARGET .target = { (void *) displacement, count, type },.rank = rank

static size_t list_target(void *request, size_t most, FerryBlock * blocks, size_t room)
{
    struct iovec listed[room];
    int count = list_blocks(request, our_request(request)->cursor.offset + most, listed, room);
    for (int index = 0; index < count; index++)
        blocks[index] = (FerryBlock) { (uintptr_t) listed[index].iov_base, listed[index].iov_len };
    return count;
}

/* The owner of an operation is a request, with a list of further ones that are only cursors. */
static int end_operation(MPIR_Request * owner, int error)
{
    while (our_request(owner)->next) {
        MPIR_Request *cursor = take_held(&our_request(owner)->next);
        return_buffer(cursor);
        MPIR_Request_free(cursor);
    }
    return complete_request(owner, error);
}

static int operation_ended(MPIR_Request * owner, FerryOutcome outcome)
{
    return end_operation(owner, outcome == FERRY_OUTCOME_DONE ? MPI_SUCCESS : target_error(owner->ch.vc, outcome));
}

static MPIR_Request *new_owner(void)
{
    MPIR_Request *owner = MPIR_Request_create(MPIR_REQUEST_KIND__RMA);
    our_request(owner)->next = NULL;
    our_request(owner)->is_scattered = false;
    return owner;
}

static MPIR_Request *add_cursor(FerryOperation * operation, data_t data, bool is_listed)
{
    MPIR_Request *cursor = MPIR_Request_create(MPIR_REQUEST_KIND__RMA);
    cursor->dev.user_buf = (void *) data.start;
    cursor->dev.user_count = data.count;
    cursor->dev.datatype = data.type;
    hold_datatype(cursor);
    open_cursor(cursor, 0, operation->len, is_listed);
    operation->owner = operation->owner ? operation->owner : new_owner();
    hold_request(&our_request(operation->owner)->next, cursor);
    return cursor;
}

/* Where an access lies in its target's window. */
typedef struct {
    MPI_Aint displacement;      /* in bytes */
    MPI_Aint first;             /* if it is contiguous */
    size_t len;
    bool is_contiguous;
    MPI_Datatype element;
} place_t;

FERRY_INLINE int find_place(const window_t * window, const access_t * access, place_t * place)
{
    const MPIDI_Win_basic_info_t *info = &window->win->basic_info_table[access->rank];
    data_t target = access->target;
    __int128 displacement = (__int128) (MPI_Aint) target.start * info->disp_unit, first = displacement, low, high;
    if (HANDLE_IS_BUILTIN(target.type)) {
        *place = (place_t) {.len = target.count * MPIR_Datatype_get_basic_size(target.type),true, target.type };
        low = first, high = first + place->len;
    } else {
        MPIR_Datatype *type;
        MPIR_Datatype_get_ptr(target.type, type);
        __int128 last = (__int128) (target.count - 1) * type->extent;
        *place = (place_t) {.len = target.count * type->size, type->is_contig, type->basic_type };
        first += type->true_lb;
        low = first + MPL_MIN(last, 0), high = displacement + type->true_ub + MPL_MAX(last, 0);
    }
    place->displacement = displacement;
    place->first = first;
    if (likely(low >= 0 && high <= info->size) || window->is_dynamic || place->len == 0)
        return MPI_SUCCESS;
    return mpi_error(MPI_ERR_RMA_RANGE, "bytes %lld to %lld are not all in the window of rank %d, which has %lld",
                     (long long) low, (long long) high - 1, access->rank, (long long) info->size);
}

/* Null unless the target's memory is mapped here. */
FERRY_INLINE char *find_mapping(const window_t * window, int rank)
{
    const MPIR_Win *win = window->win;
    if (is_own_rank(window, rank))
        return win->base;
    int neighbour = win->shm_allocated ? MPIR_Get_intranode_rank(win->comm_ptr, rank) : -1;
    return neighbour < 0 ? NULL : win->shm_base_addrs[neighbour];
}

FERRY_INLINE bool has_operand(FerryAction action)
{
    return action != FERRY_ACTION_GET && action != FERRY_ACTION_FETCH;
}

FERRY_INLINE bool has_result(FerryAction action)
{
    return action != FERRY_ACTION_PUT && action != FERRY_ACTION_REPLACE && action != FERRY_ACTION_REDUCE;
}

FERRY_INLINE bool reduces(FerryAction action)
{
    return action == FERRY_ACTION_REDUCE || action == FERRY_ACTION_FETCH_AND_REDUCE;
}

/* Most accumulates are of one element, and a division is a large part of their time. */
FERRY_INLINE size_t count_elements(const place_t * place)
{
    size_t size = describe_element(place->element).size;
    return place->len == size ? 1 : place->len / size;
}

FERRY_INLINE void apply_plain(const window_t * window, const access_t * access, place_t place, char *target,
                              const void *operand, void *result)
{
    FerryAction action = access->action;
    bool is_atomic = action != FERRY_ACTION_PUT && action != FERRY_ACTION_GET;
    if (is_atomic)
        guard_window(window->id, true);
    bool replaces = access->expected ? !memcmp(target, access->expected, place.len) : has_operand(action);
    if (result && has_result(action))
        memmove(result, target, place.len);
    if (reduces(action))
        reduce_in_place(access->op, place.element, operand, target, count_elements(&place));
    else if (replaces)
        memmove(target, operand, place.len);
    if (is_atomic)
        guard_window(window->id, false);
}

static int copy_scattered(const access_t * access, char *target)
{
    data_t there = { target, access->target.count, access->target.type };
    data_t from = has_operand(access->action) ? access->operand : there, to = has_result(access->action) ? access->result : there;
    return MPIR_Localcopy(from.start, from.count, from.type, (void *) to.start, to.count, to.type);
}

static void choose_route(const window_t * window, int rank, FerryOperation * operation)
{
    const MPIDI_Win_basic_info_t *info = &window->win->basic_info_table[rank];
    char *mapping = find_mapping(window, rank);
    operation->route = mapping || is_own_rank(window, rank) ? FERRY_ROUTE_MAPPED :
        window->is_dynamic ? FERRY_ROUTE_FRAMES : FERRY_ROUTE_DIRECT;
    operation->memory = (FerryBuffer) { mapping ? mapping : info->base_addr, info->size };
    operation->keys = window->members ? window->members[rank].keys : (FerryKeys) { 0 };
}

/* More than fits one frame must not be half done when its end turns out not to be attached. */
#define LONGEST_UNREHEARSED 4096

static __attribute__((noinline))
int hand_to_ferry(const window_t * window, const access_t * access, const place_t * place, FerryBuffer operand,
                  FerryBuffer result, MPIR_Request ** request)
{
    FerryAction action = access->action;
    int error = contact_member(window, access->rank);
    if (error)
        return error;
    bool is_atomic = action != FERRY_ACTION_PUT && action != FERRY_ACTION_GET;
    FerryOperation operation = {
        .action = action,
        .recipe = make_recipe(access->op, place->element),
        .element = is_atomic ? describe_element(place->element).size : 1,
        .len = place->len,
        .offset = place->first,
        .is_rehearsed = window->is_dynamic && (!place->is_contiguous || place->len > LONGEST_UNREHEARSED),
        .operand = operand,
        .expected = {(void *) access->expected, access->expected ? place->len : 0},
        .result = result,
        .owner = request ? (*request = new_owner()) : NULL,
    };
    if (request)
        MPIR_Request_add_ref(*request);
    choose_route(window, access->rank, &operation);
    data_t target = { (void *) place->displacement, access->target.count, access->target.type };
    if (!place->is_contiguous)
        operation.layout = add_cursor(&operation, target, true);
    if (!place->is_contiguous && operation.is_rehearsed)
        operation.second_layout = add_cursor(&operation, target, true);
    if (operand.len && !operand.start)
        operation.operand_cursor = add_cursor(&operation, access->operand, false);
    if (result.len && !result.start)
        operation.result_cursor = add_cursor(&operation, access->result, false);

    if (operation.owner)
        ((MPIR_Request *) operation.owner)->ch.vc = member(window, access->rank);
    size_t waiting = 0;
    uint32_t peer = peer_of(window, access->rank);
    FerryOutcome outcome = ferry_window_operate(window->id, peer, &operation, &waiting);
    if (outcome != FERRY_OUTCOME_PENDING) {
        if (operation.owner)
            end_operation(operation.owner, MPI_SUCCESS);
        if (outcome != FERRY_OUTCOME_DONE && request)
            MPIR_Request_free(*request);
        return outcome == FERRY_OUTCOME_DONE ? MPI_SUCCESS : outcome_error(window, access->rank, outcome);
    }
    if (waiting >= MOST_WAITING)
        error = await_goal(window, access->rank, FERRY_GOAL_LOCAL, ferry_window_ticket(window->id) - MOST_WAITING / 2);
    else if (waiting % POLL_INTERVAL == POLL_INTERVAL - 1)
        error = MPID_Progress_poke();
    if (error && request)
        MPIR_Request_free(*request);
    return error;
}

FERRY_INLINE bool put_at_once(const window_t * window, int rank, MPI_Aint offset, FerryBuffer data)
{
    uint32_t peer = peer_of(window, rank);
    bool has_key = window->members && window->members[rank].keys.are_valid;
    return data.len <= LONGEST_UNREHEARSED && peer != FERRY_NO_PEER && ferry_window_put(window->id, peer, offset, data, has_key);
}

FERRY_INLINE bool is_passive(const MPIR_Win * win)
{
    return win->states.access_state == MPIDI_RMA_PER_TARGET || win->states.access_state == MPIDI_RMA_LOCK_ALL_GRANTED;
}

FERRY_INLINE int check_elements(const access_t * access, const place_t * place)
{
    if (access->action == FERRY_ACTION_PUT || access->action == FERRY_ACTION_GET)
        return MPI_SUCCESS;
    if (place->element == MPI_DATATYPE_NULL)
        return mpi_error(MPI_ERR_TYPE, "the datatype of an accumulate must be made of one predefined type");
    if (reduces(access->action) && !can_reduce(access->op, place->element))
        return mpi_error(MPI_ERR_OP, "an accumulate needs a predefined operation that is defined for its datatype");
    if (count_elements(place) * describe_element(place->element).size != place->len)
        return mpi_error(MPI_ERR_TYPE, "the datatypes of an accumulate must be made of the same predefined type");
    return MPI_SUCCESS;
}

/* Other threads only read it. */
FERRY_INLINE void add_to_counter(uint64_t * counter, uint64_t count)
{
    __atomic_store_n(counter, __atomic_load_n(counter, __ATOMIC_RELAXED) + count, __ATOMIC_RELAXED);
}

/* With a request to fill in, it is one of the forms that return one. */
FERRY_INLINE int operate(const window_t * window, const access_t * access, MPIR_Request ** request)
{
    FerryAction action = access->action;
    if (request ? !is_passive(window->win) : window->win->states.access_state == MPIDI_RMA_NONE)
        return sync_error(request ? "an operation with a request needs a lock" : "an operation needs an access epoch");
    if (unlikely((access->operand.count | access->result.count | access->target.count) < 0))
        return mpi_error(MPI_ERR_COUNT, "this MPICH has no room for the count of a one-sided operation; use a larger datatype");
    place_t place;
    int error = find_place(window, access, &place);
    if (error)
        return error;
    FerryBuffer operand = locate_buffer(access->operand.start, access->operand.count, access->operand.type);
    FerryBuffer result = locate_buffer(access->result.start, access->result.count, access->result.type);
    place.len = MPL_MIN(has_operand(action) ? operand.len : SIZE_MAX, MPL_MIN(has_result(action) ? result.len : SIZE_MAX, place.len));
    operand.len = has_operand(action) ? place.len : 0;
    result.len = has_result(action) ? place.len : 0;

    if (place.len > 0) {
        if ((error = check_elements(access, &place)))
            return error;
        /* Another thread may have yet to post. */
        bool awaits_own_post = is_own_rank(window, access->rank) && window->win->states.access_state == MPIDI_RMA_PSCW_GRANTED;
        char *mapping = window->is_dynamic || awaits_own_post ? NULL : find_mapping(window, access->rank);
        bool is_plain = place.is_contiguous && (operand.start || !operand.len) && (result.start || !result.len);
        if (mapping && is_plain && (!reduces(action) || HANDLE_IS_BUILTIN(place.element)))
            apply_plain(window, access, place, mapping + place.first, operand.start, result.start);
        else if (mapping && (action == FERRY_ACTION_PUT || action == FERRY_ACTION_GET))
            error = copy_scattered(access, mapping + place.displacement);
        else if (action == FERRY_ACTION_PUT && is_plain && !request && put_at_once(window, access->rank, place.first, operand))
            return MPI_SUCCESS;
        else
            return hand_to_ferry(window, access, &place, operand, result, request);
        add_to_counter(mapped_operations, 1);
        add_to_counter(mapped_bytes, place.len);
    }
    if (request && !error) {
        *request = MPIR_Request_create(MPIR_REQUEST_KIND__RMA);
        MPIR_cc_set(&(*request)->cc, 0);
    }
    return error;
}

#define DATA(name) const void *name, count_t name##_count, MPI_Datatype name##_type
#define RESULT void *result, count_t result_count, MPI_Datatype result_type
#define PLACE int rank, MPI_Aint displacement, count_t count, MPI_Datatype type
#define PASS(name) name, name##_count, name##_type
#define PASS_PLACE rank, displacement, count, type

FERRY_INLINE int put(DATA(operand), PLACE, MPIR_Win * win, MPIR_Request ** request)
{
    access_t access = { FERRY_ACTION_PUT,.operand = {PASS(operand)},.result = NOTHING, TARGET };
    return operate(our_window(win), &access, request);
}

FERRY_INLINE int get(RESULT, PLACE, MPIR_Win * win, MPIR_Request ** request)
{
    access_t access = { FERRY_ACTION_GET,.operand = NOTHING,.result = {PASS(result)}, TARGET };
    return operate(our_window(win), &access, request);
}

/* With MPI_NO_OP the operand's arguments may be anything. */
FERRY_INLINE int accumulate(DATA(operand), data_t * result, PLACE, MPI_Op op, MPIR_Win * win, MPIR_Request ** request)
{
    data_t nothing = NOTHING, given = { PASS(operand) };
    FerryAction action = result ? FERRY_ACTION_FETCH_AND_REDUCE : FERRY_ACTION_REDUCE;
    if (op == MPI_NO_OP)
        action = FERRY_ACTION_FETCH, given = nothing;
    else if (op == MPI_REPLACE)
        action = result ? FERRY_ACTION_FETCH_AND_REPLACE : FERRY_ACTION_REPLACE;
    /* With any field left out, the compiler clears the whole struct first, which is slow. */
    access_t access = { action, op, given, result ? *result : nothing, TARGET,.expected = NULL };
    return operate(our_window(win), &access, request);
}

GENERAL(Put);
int MPID_Put(DATA(operand), PLACE, MPIR_Win * win)
{
    return our_window(win) ? put(PASS(operand), PASS_PLACE, win, NULL) : MPIDI_general_Put(PASS(operand), PASS_PLACE, win);
}

GENERAL(Rput);
int MPID_Rput(DATA(operand), PLACE, MPIR_Win * win, MPIR_Request ** request)
{
    return (our_window(win) ? put : MPIDI_general_Rput) (PASS(operand), PASS_PLACE, win, request);
}

GENERAL(Get);
int MPID_Get(RESULT, PLACE, MPIR_Win * win)
{
    return our_window(win) ? get(PASS(result), PASS_PLACE, win, NULL) : MPIDI_general_Get(PASS(result), PASS_PLACE, win);
}

GENERAL(Rget);
int MPID_Rget(RESULT, PLACE, MPIR_Win * win, MPIR_Request ** request)
{
    return (our_window(win) ? get : MPIDI_general_Rget) (PASS(result), PASS_PLACE, win, request);
}

GENERAL(Accumulate);
int MPID_Accumulate(DATA(operand), PLACE, MPI_Op op, MPIR_Win * win)
{
    return our_window(win) ? accumulate(PASS(operand), NULL, PASS_PLACE, op, win, NULL) :
        MPIDI_general_Accumulate(PASS(operand), PASS_PLACE, op, win);
}

GENERAL(Raccumulate);
int MPID_Raccumulate(DATA(operand), PLACE, MPI_Op op, MPIR_Win * win, MPIR_Request ** request)
{
    return our_window(win) ? accumulate(PASS(operand), NULL, PASS_PLACE, op, win, request) :
        MPIDI_general_Raccumulate(PASS(operand), PASS_PLACE, op, win, request);
}

GENERAL(Get_accumulate);
int MPID_Get_accumulate(DATA(operand), RESULT, PLACE, MPI_Op op, MPIR_Win * win)
{
    return our_window(win) ? accumulate(PASS(operand), &(data_t) { PASS(result) }, PASS_PLACE, op, win, NULL) :
        MPIDI_general_Get_accumulate(PASS(operand), PASS(result), PASS_PLACE, op, win);
}

GENERAL(Rget_accumulate);
int MPID_Rget_accumulate(DATA(operand), RESULT, PLACE, MPI_Op op, MPIR_Win * win, MPIR_Request ** request)
{
    return our_window(win) ? accumulate(PASS(operand), &(data_t) { PASS(result) }, PASS_PLACE, op, win, request) :
        MPIDI_general_Rget_accumulate(PASS(operand), PASS(result), PASS_PLACE, op, win, request);
}

GENERAL(Fetch_and_op);
int MPID_Fetch_and_op(const void *operand, void *result, MPI_Datatype type, int rank, MPI_Aint displacement, MPI_Op op,
                      MPIR_Win * win)
{
    return our_window(win) ? accumulate(operand, 1, type, &(data_t) { result, 1, type }, rank, displacement, 1, type, op, win, NULL) :
        MPIDI_general_Fetch_and_op(operand, result, type, rank, displacement, op, win);
}

GENERAL(Compare_and_swap);
int MPID_Compare_and_swap(const void *operand, const void *expected, void *result, MPI_Datatype type, int rank,
                          MPI_Aint displacement, MPIR_Win * win)
{
    access_t access = { FERRY_ACTION_SWAP,.operand = {operand, 1, type},.result = {result, 1, type},
        .target = {(void *) displacement, 1, type},.rank = rank,.expected = expected
    };
    return our_window(win) ? operate(our_window(win), &access, NULL) :
        MPIDI_general_Compare_and_swap(operand, expected, result, type, rank, displacement, win);
}
