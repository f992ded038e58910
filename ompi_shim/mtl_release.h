/* What differs between Open MPI 4.1 and 5.0. */

#pragma once

#include "ompi_config.h"

#if OMPI_MAJOR_VERSION >= 5
#include "opal/mca/pmix/pmix-internal.h"
#define CARD_SCOPE PMIX_GLOBAL
#define COMMUNICATOR_ID(comm) ((comm)->c_index)
#define MORE_INIT_PARAMETERS , bool *supports_accelerators
#else
#include "opal/mca/pmix/pmix.h"
#define CARD_SCOPE OPAL_PMIX_GLOBAL
#define COMMUNICATOR_ID(comm) ((comm)->c_contextid)
#define MORE_INIT_PARAMETERS
#endif
