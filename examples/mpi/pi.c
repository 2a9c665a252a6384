/* Integrates 4 / (1 + x^2) from 0 to 1 in the given number of strips, shared among the MPI processes. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    long strips = argc > 1 ? atol(argv[1]) : 1000;
    double part = 0, pi = 0;
    for (long strip = rank; strip < strips; strip += ranks) {
        double x = (strip + 0.5) / strips;
        part += 4 / (1 + x * x) / strips;
    }
    MPI_Reduce(&part, &pi, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0)
        printf("%ld strips on %d processes: %.6f\n", strips, ranks, pi);

    MPI_Finalize();
    return 0;
}
