/* The netmod's function tables, and its start and end.
 *
 * The shim translates between MPICH and ferry.h, and holds no protocol. It is one translation unit, so that the
 * compiler inlines across its files, and so that each of them can call only those that it includes. */

#include "ferry_alone.h"
#include "ferry_direct.h"
#include "ferry_handles.h"
#include "ferry_mpit.h"
#include "ferry_progress.h"
#include "ferry_rma_epoch.h"
#include "ferry_steps.h"

static const char *own_card;

/* A ready send gains nothing from its promise here, and is an ordinary one. */
static MPIDI_Comm_ops_t comm_ops = {
    .send = blocking_send,
    .rsend = blocking_send,
    .ssend = blocking_synchronous_send,
    .isend = nonblocking_send,
    .irsend = nonblocking_send,
    .issend = synchronous_send,
    .cancel_send = ask_cancel,
    .imrecv = imrecv,
};

static int vc_init(MPIDI_VC_t * vc)
{
    *our_vc(vc) = (ferry_vc_t) {.peer = FERRY_NO_PEER };
    install_packet_hooks(vc);
    /* A temporary communicator's context id is not unique, so its messages stay CH3's. */
    vc->comm_ops = is_temporary(vc) ? NULL : &comm_ops;
    return MPI_SUCCESS;
}

static int get_business_card(int rank ATTRIBUTE((unused)), char **end, int *room)
{
    if (MPL_str_add_string_arg(end, room, CARD_KEY, own_card) != MPL_SUCCESS)
        return mpi_error(MPI_ERR_OTHER, "the process manager has no room for the business card");
    return MPI_SUCCESS;
}

/* For messages about this process. Port names have no room for it. */
static void add_host_name(char **end, int *room)
{
    char host[MPI_MAX_PROCESSOR_NAME] = "";
    if (gethostname(host, sizeof host - 1) == 0 && *room > 2 * (int) sizeof host)
        MPL_str_add_string_arg(end, room, HOST_KEY, host);
}

static int connect_to_everyone(void)
{
    MPIDI_PG_t *world = MPIDI_Process.my_pg;
    int error = MPI_SUCCESS;
    /* Each rank starts with its neighbour, so that they do not all call rank 0 at once. */
    for (int step = 1; step < world->size && !error; step++)
        error = contact(&world->vct[(MPIDI_Process.my_pg_rank + step) % world->size], "connecting to");
    while (!error && connections_opened < world->size - 1 && !MPIDI_Failed_vc_count)
        error = MPID_Progress_poke();
    for (int rank = 0; rank < world->size && !error; rank++)
        if (our_vc(&world->vct[rank])->loss)
            error = peer_error(&world->vct[rank], "connecting to");
    return error;
}

/* The processes that freed receives wait for. A callback of ferry's may not contact them itself. */
static MPIDI_VC_t *expected;

static void expect_sources(void *subject)
{
    MPIR_Request *request = subject;
    int source = request->dev.match.parts.rank;
    int end = source == MPI_ANY_SOURCE ? request->comm->remote_size : source + 1;
    bool is_freed = MPIR_Object_get_ref(request) == 1;
    for (int rank = MPL_MAX(source, 0); is_freed && rank < end; rank++) {
        MPIDI_VC_t *vc = vc_of(request->comm, rank);
        if (!is_lost(vc) && !our_vc(vc)->is_expected) {
            our_vc(vc)->is_expected = true;
            our_vc(vc)->next = expected;
            expected = vc;
        }
    }
}

/* A receive that the program has freed must still meet its message. A connection to each possible sender keeps
 * MPI_Finalize open until that sender finalizes too. */
static int await_freed_receives(void *unused ATTRIBUTE((unused)))
{
    /* CH3 closes only the connections that it knows of. */
    ferry_pause_background(true);
    int error = MPID_Progress_poke();
    ferry_visit_receives(expect_sources);
    for (; expected; expected = our_vc(expected)->next)
        error = error ? error : try_contact(expected, "receiving from");
    return error;
}

/* Runs at the end of MPI_Init, when every card can be read. */
static int finish_init(void)
{
    char card[MPI_MAX_PORT_NAME];
    bool has_card = ferry_needs_first_card() && look_up_card(MPIDI_Process.my_pg, 0, card) == MPI_SUCCESS;
    ferry_announce(has_card ? card : NULL);
    MPIR_Add_finalize(await_freed_receives, NULL, MPIR_FINALIZE_CALLBACK_PRIO + 1);
    return flags.bulk_connect ? connect_to_everyone() : MPI_SUCCESS;
}

static int register_hooks(void)
{
    int error = MPIDI_CH3U_Comm_register_create_hook(comm_created, NULL);
    if (!error)
        error = MPIDI_CH3U_Comm_register_destroy_hook(comm_destroyed, NULL);
    return error ? error : MPID_nem_register_initcomp_cb(finish_init);
}

static int finalize(void)
{
    own_card = NULL;
    forget_absences();
    connections_opened = 0;
    free_spare_segments();
    return ferry_finalize()? MPI_SUCCESS : stop_error();
}

static const char *host_name(int rank)
{
    char variable[64];
    snprintf(variable, sizeof variable, "MPICH_INTERFACE_HOSTNAME_R%d", rank);
    return MPIR_CVAR_CH3_INTERFACE_HOSTNAME ? MPIR_CVAR_CH3_INTERFACE_HOSTNAME : getenv(variable);
}

/* Hydra's count, which MPIR_CVAR_NOLOCAL and cliques do not change. 0 under another launcher. */
static int ranks_on_host(void)
{
    int count = 0;
    MPL_env2int("MPI_LOCALNRANKS", &count);
    return count;
}

static int init(MPIDI_PG_t * group, int rank, char **card_end, int *card_room)
{
    FerryOptions options = {
        .host = {.pack = pack,.unpack = unpack,.locate = list_target,.reduce = reduce_packed,.guard = guard_window,
                 .depends_on = receive_depends_on,.source_of = receive_source,.identify = identify_caller,.bind = bind_peer,
                 .name_context = name_context,.world_rank = world_rank,.collective_step = collective_step},
        .group = group->id,
        .rank = rank,
        .world_size = group->size,
        .is_spawned = MPIR_Process.has_parent,
        /* With MPIR_CVAR_NOLOCAL every rank believes that it is alone. */
        .local_rank = node.size > 1 ? node.rank : rank,
        .node_ranks = node.size,
        .ignored_tag_bits = ~MPIR_TAG_MASK_ERROR_BITS(~0),
        .interface = MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE,
        .host_name = host_name(rank),
        .lowest_port = MPIR_CVAR_CH3_PORT_RANGE.low,
        .highest_port = MPIR_CVAR_CH3_PORT_RANGE.high,
        .interface_setting = "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE",
        .ports_setting = "MPIR_CVAR_CH3_PORT_RANGE",
        .launched_here = ranks_on_host(),
    };
    collect_settings();
    own_card = ferry_init(&options, &flags);
    if (!own_card)
        return mpi_error(MPI_ERR_OTHER, "%s", ferry_error());

    /* Nemesis initialises every VC but this one. */
    *our_vc(&group->vct[rank]) = (ferry_vc_t) {.peer = FERRY_SELF,.is_open = true };
    group->vct[rank].comm_ops = &comm_ops;
    int error = get_business_card(rank, card_end, card_room);
    add_host_name(card_end, card_room);
    if (!error)
        error = register_hooks();
    if (error)
        finalize();
    return error;
}

static int get_ordering(int *is_ordered)
{
    *is_ordered = 1;
    return MPI_SUCCESS;
}

MPID_nem_netmod_funcs_t MPIDI_nem_ferry_funcs = {
    .init = init,
    .finalize = finalize,
    .poll = poll_ferry,
    .get_business_card = get_business_card,
    .connect_to_root = connect_to_root,
    .vc_init = vc_init,
    .vc_destroy = vc_destroy,
    .vc_terminate = vc_terminate,
    .get_ordering = get_ordering,
};
