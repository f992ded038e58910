// Sums the ranks, and throws an exception: C++ must unwind beside the Rust runtime in libmpi.
#include <mpi.h>

#include <stdexcept>

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    int rank, ranks, sum;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    try {
        throw std::runtime_error("caught below");
    } catch (const std::exception &) {
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    }
    MPI_Finalize();
    return sum == ranks * (ranks - 1) / 2 ? 0 : 1;
}
