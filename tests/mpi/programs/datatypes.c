/* Datatypes that trip a host's packing: elements wider than 16 bytes, and data that starts beyond its buffer's address. */
#include "payloads.h"

/* Each record is a byte and a long double complex, so that a message is cut at every place within the latter. */
static void wide_elements(void)
{
    enum { RECORDS = 40000, WIDE = 2 * sizeof(long double), EXTENT = 2 * WIDE, PACKED = 1 + WIDE };
    MPI_Datatype record, type;
    MPI_Type_create_struct(2, (int[]) { 1, 1 }, (MPI_Aint[]) { 0, WIDE },
                           (MPI_Datatype[]) { MPI_BYTE, MPI_C_LONG_DOUBLE_COMPLEX }, &record);
    MPI_Type_create_resized(record, 0, EXTENT, &type);
    MPI_Type_commit(&type);
    char *stream = payload(RECORDS * PACKED, 1), *wanted = blank(RECORDS * EXTENT), *memory = blank(RECORDS * EXTENT);
    for (int i = 0; i < RECORDS; i++) {
        wanted[i * EXTENT] = stream[i * PACKED];
        memcpy(wanted + i * EXTENT + WIDE, stream + i * PACKED + 1, WIDE);
    }
    if (rank == 0) {
        MPI_Send(wanted, RECORDS, type, 1, 0, WORLD);
    } else if (rank == 1) {
        MPI_Recv(memory, RECORDS, type, 0, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(!memcmp(memory, wanted, RECORDS * EXTENT));
    }
    MPI_Type_free(&record);
    MPI_Type_free(&type);
    free(stream);
    free(wanted);
    free(memory);
}

enum { OFFSET = 40, GAP = 8, BLOCKS = 3 };

/* Blocks that begin at OFFSET, and lie `gap` bytes apart. Each message is sent in four ways, twice by one request. */
static void send_in_every_way(int block, int gap)
{
    size_t span = OFFSET + BLOCKS * (block + gap);
    MPI_Datatype shifted, type;
    MPI_Type_create_hindexed_block(1, block, &(MPI_Aint) { OFFSET }, MPI_BYTE, &shifted);
    MPI_Type_create_resized(shifted, OFFSET, block + gap, &type);
    MPI_Type_commit(&type);
    char *memory = blank(span), *wanted = blank(span);
    MPI_Request persistent, request;
    if (rank == 0)
        MPI_Send_init(wanted, BLOCKS, type, 1, 0, WORLD, &persistent);
    else
        MPI_Recv_init(memory, BLOCKS, type, 0, 0, WORLD, &persistent);

    for (int way = 0; way < 5; way++) {
        for (int i = 0; i < BLOCKS; i++)
            fill(wanted + OFFSET + i * (block + gap), block, BLOCKS * way + i);
        if (rank == 1 || way < 2) {
            MPI_Start(&persistent);
            MPI_Wait(&persistent, MPI_STATUS_IGNORE);
        } else if (way == 2) {
            MPI_Send(wanted, BLOCKS, type, 1, 0, WORLD);
        } else {
            (way == 3 ? MPI_Isend : MPI_Issend)(wanted, BLOCKS, type, 1, 0, WORLD, &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        CHECK_THAT(rank == 0 || !memcmp(memory, wanted, span), "way %d, blocks of %d, gaps of %d", way, block, gap);
    }
    MPI_Request_free(&persistent);
    MPI_Type_free(&shifted);
    MPI_Type_free(&type);
    free(memory);
    free(wanted);
}

static void lower_bounds(void)
{
    CHECK_EQ(ranks, 2);
    for (int gap = 0; gap <= GAP; gap += GAP) {
        send_in_every_way(SMALL, gap);
        send_in_every_way(LARGE, gap);
    }
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(wide_elements), SCENARIO(lower_bounds));
}
