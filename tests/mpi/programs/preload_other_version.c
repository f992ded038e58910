/* Makes an MPI library claim to be another release of Open MPI. */
#include <stdio.h>

int PMPI_Get_library_version(char *version, int *length)
{
    *length = sprintf(version, "Open MPI v5.0.7, package: Debian OpenMPI, ident: 5.0.7");
    return 0;
}
