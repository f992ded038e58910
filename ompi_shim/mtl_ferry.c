/* The component and its module table: ferry as a matching transport (MTL) under Open MPI's cm.
 *
 * Like MPICH's shim, this translates and holds no protocol, and is one translation unit. */

#include "mtl_lifecycle.h"
#include "mtl_providers.h"

#include "opal/util/argv.h"

/* Above every other layer's, since ferry offers itself only where it has been named. */
#define PRIORITY 100

#define TEXT(number) #number
#define VERSION(major, minor, release) TEXT(major) "." TEXT(minor) "." TEXT(release)
/* How MPI_Get_library_version begins. Two builds of one release may lay their structs out differently. */
#define BUILT_FOR "Open MPI v" VERSION(OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION) \
    OMPI_GREEK_VERSION ", package: " OPAL_PACKAGE_STRING ","

OMPI_DECLSPEC extern mca_mtl_base_component_t mca_mtl_ferry_component;

/* A receive that needed no poll may tell the program that its buffered sends have arrived. Only a poll frees their room. */
FERRY_INLINE int reclaim_buffers(void)
{
    if (OPAL_UNLIKELY(uses_buffered_sends))
        progress();
    return OMPI_SUCCESS;
}

static int irecv(mca_mtl_base_module_t * module, ompi_communicator_t * comm, int source, int tag,
                 opal_convertor_t * convertor, mca_mtl_request_t * base)
{
    start_receive(comm, source, tag, convertor, base);
    return reclaim_buffers();
}

static int imrecv(mca_mtl_base_module_t * module, opal_convertor_t * convertor, ompi_message_t ** message,
                  mca_mtl_request_t * base)
{
    start_probed_receive(convertor, message, base);
    return reclaim_buffers();
}

/* Also called for requests that have ended or never begun. A buffered send has ended, for the program. */
static int cancel(mca_mtl_base_module_t * module, mca_mtl_request_t * base, int flag)
{
    request_t *request = (request_t *) base;
    lock();
    bool is_open = base->ompi_req->req_state == OMPI_REQUEST_ACTIVE && !REQUEST_COMPLETE(base->ompi_req);
    if (is_open && request->stage == STAGE_RECEIVING)
        cancel_receive(request);
    else if (is_open && request->stage == STAGE_SENDING)
        cancel_send(request);
    unlock();
    return OMPI_SUCCESS;
}

static mca_mtl_base_module_t ferry_module = {
    .mtl_max_contextid = MAX_COMMUNICATOR_ID,
    .mtl_max_tag = INT_MAX,
    .mtl_request_size = sizeof(request_t) - sizeof(mca_mtl_request_t),
    .mtl_add_procs = add_procs,
    .mtl_del_procs = del_procs,
    .mtl_finalize = finalize,
    .mtl_send = blocking_send,
    .mtl_isend = isend,
    .mtl_irecv = irecv,
    .mtl_iprobe = iprobe,
    .mtl_imrecv = imrecv,
    .mtl_improbe = improbe,
    .mtl_cancel = cancel,
    .mtl_add_comm = add_comm,
    .mtl_del_comm = del_comm,
};

/* Whether the `mtl` parameter lists ferry. This uses only what every release of Open MPI has. */
static bool is_named(void)
{
    const char **list = NULL;
    mca_base_var_get_value(mca_base_var_find("ompi", "mtl", NULL, NULL), &list, NULL, NULL);
    char **names = list && *list && **list != '^' ? opal_argv_split(*list, ',') : NULL;
    bool has_ferry = false;
    for (char **name = names; name && *name; name++)
        has_ferry |= strcmp(*name, "ferry") == 0;
    opal_argv_free(names);
    return has_ferry;
}

/* The first that Open MPI calls. Its loader checks only the version of the MCA, which all recent releases share. */
static int register_component(void)
{
    keep_providers_loaded();
    char running[MPI_MAX_LIBRARY_VERSION_STRING];
    PMPI_Get_library_version(running, &(int) { 0 });
    if (strncmp(running, BUILT_FOR, strlen(BUILT_FOR)) == 0) {
        register_variables(&mca_mtl_ferry_component.mtl_version);
        return OMPI_SUCCESS;
    }
    char refusal[3 * MPI_MAX_LIBRARY_VERSION_STRING];
    snprintf(refusal, sizeof refusal, "mtl_ferry was built for %s but this is %s. Build it again with this one's mpicc",
             BUILT_FOR, running);
    if (is_named())
        ferry_report_error(refusal);
    return OMPI_ERR_NOT_AVAILABLE;
}

static int query(mca_base_module_t ** module, int *priority)
{
    *module = is_named()? (mca_base_module_t *) & ferry_module : NULL;
    *priority = PRIORITY;
    return *module ? OMPI_SUCCESS : OMPI_ERR_NOT_AVAILABLE;
}

static mca_mtl_base_module_t *init(bool has_progress_threads, bool has_mpi_threads MORE_INIT_PARAMETERS)
{
    start();
    return &ferry_module;
}

mca_mtl_base_component_t mca_mtl_ferry_component = {
    .mtl_version = {
        MCA_MTL_BASE_VERSION_2_0_0,
        .mca_component_name = "ferry",
        MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION),
        .mca_query_component = query,
        .mca_register_component_params = register_component,
    },
    .mtl_init = init,
};
