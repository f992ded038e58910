/* The netmod's function tables, its start and end, and its errors. */

#include "ferry_shim.h"

#include <stdarg.h>

#define CARD_KEY "ferry"
#define MAX_BUSINESS_CARD 1024

FerryFlags ferry_flags;
static const char *own_card;

/* MPICH's extracterrmsgs passes over a call whose class is a variable of any other name. */
int ferry_mpi_error(int errclass, const char *format, ...)
{
    char text[MPI_MAX_ERROR_STRING];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return MPIR_Err_create_code(MPI_SUCCESS, MPIR_ERR_RECOVERABLE, __func__, __LINE__, errclass,
                                "**ferry", "**ferry %s", text);
}

int ferry_stopped(void)
{
    return ferry_mpi_error(MPI_ERR_INTERN, "%s", ferry_error());
}

/* Finds ferry's card among the fields of a business card or a port name. */
int ferry_card_of(const char *business_card, char card[MPI_MAX_PORT_NAME])
{
    int result = MPL_str_get_string_arg(business_card, CARD_KEY, card, MPI_MAX_PORT_NAME);
    if (result == MPL_SUCCESS)
        return MPI_SUCCESS;
    return ferry_mpi_error(MPI_ERR_PORT, "\"%.40s\" %s", business_card, result == MPL_ERR_STR_TRUNCATED ?
                           "is too long for a business card" :
                           "is not a port name or business card of ferry's: every process must use one netmod");
}

int ferry_look_up_card(MPIDI_PG_t * group, int rank, char card[MPI_MAX_PORT_NAME])
{
    char business_card[MAX_BUSINESS_CARD];
    int error = group->getConnInfo(rank, business_card, sizeof business_card, group);
    return error ? error : ferry_card_of(business_card, card);
}

static int get_business_card(int rank ATTRIBUTE((unused)), char **end, int *room)
{
    if (MPL_str_add_string_arg(end, room, CARD_KEY, own_card) != MPL_SUCCESS)
        return ferry_mpi_error(MPI_ERR_OTHER, "the process manager has no room for the business card");
    return MPI_SUCCESS;
}

static int connect_to_everyone(void)
{
    MPIDI_PG_t *world = MPIDI_Process.my_pg;
    int wanted = 0, error = MPI_SUCCESS;
    /* Each rank starts with its neighbour, so that they do not all call rank 0 at once. */
    for (int step = 1; step < world->size && !error; step++) {
        MPIDI_VC_t *vc = &world->vct[(MPIDI_Process.my_pg_rank + step) % world->size];
        if (vc->comm_ops) {
            wanted++;
            error = ferry_contact(vc, "connecting to");
        }
    }
    while (!error && ferry_connections_opened < wanted && !MPIDI_Failed_vc_count)
        error = MPID_Progress_poke();
    for (int rank = 0; rank < world->size && !error; rank++)
        if (world->vct[rank].comm_ops && ferry_vc(&world->vct[rank])->loss)
            error = ferry_peer_error(&world->vct[rank], "connecting to");
    return error;
}

/* Runs at the end of MPI_Init, when every card can be read. */
static int finish_init(void)
{
    char card[MPI_MAX_PORT_NAME];
    bool has_card = MPIDI_Process.my_pg_rank != 0 && ferry_has_notices() &&
        ferry_look_up_card(MPIDI_Process.my_pg, 0, card) == MPI_SUCCESS;
    ferry_announce(has_card ? card : NULL);
    return ferry_flags.bulk_connect ? connect_to_everyone() : MPI_SUCCESS;
}

static int any_iprobe(int tag, MPIR_Comm * comm, int context_offset, int *flag, MPI_Status * status)
{
    return ferry_iprobe(NULL, MPI_ANY_SOURCE, tag, comm, context_offset, flag, status);
}

static int any_improbe(int tag, MPIR_Comm * comm, int context_offset, int *flag, MPIR_Request ** message,
                       MPI_Status * status)
{
    return ferry_improbe(NULL, MPI_ANY_SOURCE, tag, comm, context_offset, flag, message, status);
}

static int register_hooks(void)
{
    MPIDI_Anysource_improbe_fn = any_improbe;
    int error = MPIDI_CH3U_Comm_register_create_hook(ferry_comm_created, NULL);
    if (!error)
        error = MPIDI_CH3U_Comm_register_destroy_hook(ferry_comm_destroyed, NULL);
    if (!error)
        error = MPIDI_CH3I_Register_anysource_notification(ferry_wildcard_posted, ferry_wildcard_dequeued);
    return error ? error : MPID_nem_register_initcomp_cb(finish_init);
}

static int finalize(void)
{
    MPIDI_Anysource_improbe_fn = NULL;
    own_card = NULL;
    ferry_set_has_peers(false);
    ferry_connections_opened = 0;
    ferry_free_spare_segments();
    return ferry_finalize()? MPI_SUCCESS : ferry_stopped();
}

static const char *host_name(int rank)
{
    char variable[64];
    snprintf(variable, sizeof variable, "MPICH_INTERFACE_HOSTNAME_R%d", rank);
    return MPIR_CVAR_CH3_INTERFACE_HOSTNAME ? MPIR_CVAR_CH3_INTERFACE_HOSTNAME : getenv(variable);
}

static int init(MPIDI_PG_t * group, int rank, char **card_end, int *card_room)
{
    FerryOptions options = {
        .host = {.pack = ferry_pack,.unpack = ferry_unpack,.claim = ferry_claim,
                 .depends_on = ferry_depends_on,.identify = ferry_identify,.bind = ferry_bind,
                 .has_mail = ferry_has_mail},
        .group = group->id,
        .rank = rank,
        /* With MPIR_CVAR_NOLOCAL every rank believes that it is alone. */
        .local_rank = MPIR_Process.local_size > 1 ? MPIR_Process.local_rank : rank,
        .ignored_tag_bits = ~MPIR_TAG_MASK_ERROR_BITS(~0),
        .interface = MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE,
        .host_name = host_name(rank),
        .lowest_port = MPIR_CVAR_CH3_PORT_RANGE.low,
        .highest_port = MPIR_CVAR_CH3_PORT_RANGE.high,
    };
    ferry_collect_settings();
    own_card = ferry_init(&options, &ferry_flags);
    if (!own_card)
        return ferry_mpi_error(MPI_ERR_OTHER, "%s", ferry_error());

    int error = get_business_card(rank, card_end, card_room);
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

/* A ready send gains nothing from its promise here, and is an ordinary one. */
MPIDI_Comm_ops_t ferry_comm_ops = {
    .recv_posted = ferry_recv_posted,
    .send = ferry_blocking_send,
    .rsend = ferry_blocking_send,
    .ssend = ferry_synchronous_send,
    .isend = ferry_nonblocking_send,
    .irsend = ferry_nonblocking_send,
    .issend = ferry_synchronous_send,
    .cancel_send = ferry_ask_cancel,
    .cancel_recv = ferry_cancel_recv,
    .iprobe = ferry_iprobe,
    .improbe = ferry_improbe,
    .imrecv = ferry_imrecv,
};

MPID_nem_netmod_funcs_t MPIDI_nem_ferry_funcs = {
    .init = init,
    .finalize = finalize,
    .poll = ferry_progress,
    .get_business_card = get_business_card,
    .connect_to_root = ferry_connect_to_root,
    .vc_init = ferry_vc_init,
    .vc_destroy = ferry_vc_destroy,
    .vc_terminate = ferry_vc_terminate,
    .anysource_iprobe = any_iprobe,
    .anysource_improbe = any_improbe,
    .get_ordering = get_ordering,
};
