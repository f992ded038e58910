/* The handle conversions as functions, as a program built for MPICH 4.2 or newer may import them. */
#include "check.h"

#define CHECK_CONVERSION(prefix, kind, Handle, handle)      \
    do {                                                    \
        extern MPI_Fint (prefix##_##kind##_c2f)(Handle);    \
        extern Handle (prefix##_##kind##_f2c)(MPI_Fint);    \
        CHECK_EQ((prefix##_##kind##_c2f)(handle), handle);  \
        CHECK_EQ((prefix##_##kind##_f2c)(handle), handle);  \
    } while (0)

#define CHECK_CONVERSIONS(kind, Handle, handle)       \
    do {                                              \
        CHECK_CONVERSION(MPI, kind, Handle, handle);  \
        CHECK_CONVERSION(PMPI, kind, Handle, handle); \
    } while (0)

static void handles(void)
{
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    CHECK_CONVERSIONS(Comm, MPI_Comm, copy);
    MPI_Comm_free(&copy);
    CHECK_CONVERSIONS(Errhandler, MPI_Errhandler, MPI_ERRORS_RETURN);
    CHECK_CONVERSIONS(Group, MPI_Group, MPI_GROUP_EMPTY);
    CHECK_CONVERSIONS(Info, MPI_Info, MPI_INFO_ENV);
    CHECK_CONVERSIONS(Message, MPI_Message, MPI_MESSAGE_NO_PROC);
    CHECK_CONVERSIONS(Op, MPI_Op, MPI_SUM);
    CHECK_CONVERSIONS(Request, MPI_Request, MPI_REQUEST_NULL);
    CHECK_CONVERSIONS(Session, MPI_Session, MPI_SESSION_NULL);
    CHECK_CONVERSIONS(Type, MPI_Datatype, MPI_DOUBLE);
    CHECK_CONVERSIONS(Win, MPI_Win, MPI_WIN_NULL);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(handles));
}
