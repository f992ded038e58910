/* MPI_Comm_f2c and its kin, for the releases that have them only as macros. A program that was built for a
 * newer MPICH imports them. A handle is the same integer in C and in Fortran. */

#ifndef FERRY_HANDLES_H_INCLUDED
#define FERRY_HANDLES_H_INCLUDED

#include "mpidimpl.h"

#if MPICH_NUMVERSION < 40200000

/* The parentheses keep mpi.h's macro away. Weak, so that a profiler's own can be linked with libmpi.a. */
#define CONVERSION(name, From, To) \
    __attribute__((weak, visibility("default"))) To (name)(From handle); \
    To (name)(From handle) { return (To) handle; }

#define CONVERSIONS(kind, Handle) \
    CONVERSION(MPI_##kind##_c2f, Handle, MPI_Fint) \
    CONVERSION(PMPI_##kind##_c2f, Handle, MPI_Fint) \
    CONVERSION(MPI_##kind##_f2c, MPI_Fint, Handle) \
    CONVERSION(PMPI_##kind##_f2c, MPI_Fint, Handle)

CONVERSIONS(Comm, MPI_Comm)
CONVERSIONS(Errhandler, MPI_Errhandler)
CONVERSIONS(Group, MPI_Group)
CONVERSIONS(Info, MPI_Info)
CONVERSIONS(Message, MPI_Message)
CONVERSIONS(Op, MPI_Op)
CONVERSIONS(Request, MPI_Request)
CONVERSIONS(Session, MPI_Session)
CONVERSIONS(Type, MPI_Datatype)
CONVERSIONS(Win, MPI_Win)

#undef CONVERSIONS
#undef CONVERSION

#endif

#endif
