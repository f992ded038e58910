/* Makes MPI errors. */

#pragma once

#include "ferry_types.h"

#include <stdarg.h>

/* MPICH's extracterrmsgs passes over a call whose class is a variable of any other name. */
__attribute__((cold, format(printf, 2, 3)))
static int mpi_error(int errclass, const char *format, ...)
{
    char text[MPI_MAX_ERROR_STRING];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return MPIR_Err_create_code(MPI_SUCCESS, MPIR_ERR_RECOVERABLE, __func__, __LINE__, errclass,
                                "**ferry", "**ferry %s", text);
}

static int either(int earlier, int later)
{
    return earlier ? earlier : later;
}

static int stop_error(void)
{
    return mpi_error(MPI_ERR_INTERN, "%s", ferry_error());
}

static int peer_error(MPIDI_VC_t * vc, const char *operation)
{
    const char *cause = our_vc(vc)->loss ? our_vc(vc)->loss : "the connection was closed first";
    if (our_vc(vc)->peer == FERRY_SELF)
        return mpi_error(MPI_ERR_NO_MEM, "there is no memory to keep a message to this rank itself: post receives sooner");
    if (is_temporary(vc))
        return mpi_error(MPI_ERR_PORT, "the connection to the other job failed: %s", cause);
    return mpi_error(MPIX_ERR_PROC_FAILED, "%s rank %d%s failed: %s", operation, vc->pg_rank,
                           vc->pg == MPIDI_Process.my_pg ? "" : " of another job", cause);
}
