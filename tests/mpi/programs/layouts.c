/* Records of 23 bytes in different layouts on either side. No buffer or chunk holds a whole number of
 * them, so their fields straddle its ends. What should arrive is worked out here, not by MPI_Pack. */
#include "payloads.h"
#include "signals.h"

enum { FIELDS = 4, RECORD = 23, BLOCK = 11, MARGIN = 64 };
static const int FIELD_BYTES[FIELDS] = { 1, 8, 12, 2 };
static const MPI_Aint PACKED_AT[FIELDS] = { 0, 1, 9, 21 }, PADDED_AT[FIELDS] = { 0, 8, 20, 34 };

/* Records lie in blocks; a block starts `stride` bytes after the one before, which may be backwards. */
static const struct layout {
    const char *name;
    const MPI_Aint *field_at;
    int record_extent, block, stride, shift;
} LAYOUTS[] = {
    { "contiguous", PACKED_AT, RECORD, 1, RECORD, 0 },
    { "contiguous from an offset", PACKED_AT, RECORD, 1, RECORD, 13 },
    { "padded struct", PADDED_AT, 40, 1, 40, 0 },
    { "strided", PACKED_AT, RECORD, BLOCK, 300, 0 },
    { "backwards", PACKED_AT, RECORD, BLOCK, -256, 0 },
};
static const struct layout *const CONTIGUOUS = &LAYOUTS[0], *const PADDED = &LAYOUTS[2];

/* Whole blocks: in one buffer, in two of verbs, in two of TCP, and above both eager limits. */
static const int RECORD_COUNTS[] = { BLOCK, 40 * BLOCK, 530 * BLOCK, 1100 * BLOCK };

struct region {
    const struct layout *layout;
    MPI_Datatype type;
    size_t bytes;
    char *memory, *origin;
};

static MPI_Datatype describe(const struct layout *layout, int records)
{
    MPI_Datatype fields, record, blocks, type;
    MPI_Type_create_struct(FIELDS, (int[]) { 1, 1, 3, 1 }, layout->field_at,
                           (MPI_Datatype[]) { MPI_CHAR, MPI_DOUBLE, MPI_INT, MPI_SHORT }, &fields);
    MPI_Type_create_resized(fields, 0, layout->record_extent, &record);
    MPI_Type_create_hvector(records / layout->block, layout->block, layout->stride, record, &blocks);
    MPI_Type_create_hindexed_block(1, 1, &(MPI_Aint) { layout->shift }, blocks, &type);
    MPI_Type_commit(&type);
    MPI_Type_free(&blocks);
    MPI_Type_free(&record);
    MPI_Type_free(&fields);
    return type;
}

static struct region blank_region(const struct layout *layout, int records)
{
    size_t span = (size_t) (records / layout->block) * abs(layout->stride);
    struct region it = { layout, describe(layout, records), span + 2 * MARGIN, NULL, NULL };
    it.memory = blank(it.bytes);
    it.origin = it.memory + MARGIN + (layout->stride < 0 ? span + layout->stride : 0);
    return it;
}

static void release(struct region *it)
{
    if (it->type != MPI_DATATYPE_NULL)
        MPI_Type_free(&it->type);
    free(it->memory);
}

static void fill_records(struct region *it, int records, int seed)
{
    const struct layout *layout = it->layout;
    char *stream = payload((size_t) records * RECORD, seed);
    for (int i = 0; i < records; i++) {
        char *record = it->origin + layout->shift + i / layout->block * layout->stride +
            i % layout->block * layout->record_extent;
        for (int field = 0; field < FIELDS; field++)
            memcpy(record + layout->field_at[field], stream + i * RECORD + PACKED_AT[field], FIELD_BYTES[field]);
    }
    free(stream);
}

enum receive { POSTED, UNEXPECTED, MATCHED_PROBE };

/* Both ranks free their datatype as soon as the operation has started, so ferry must hold it. */
static void transfer(const struct layout *from, int records, const struct layout *to, int room, enum receive how)
{
    static int tag;
    tag++;
    MPI_Request request;
    if (rank == 0) {
        struct region source = blank_region(from, records);
        fill_records(&source, records, tag);
        if (how == POSTED)
            hear(1);
        MPI_Isend(source.origin, 1, source.type, 1, tag, WORLD, &request);
        MPI_Type_free(&source.type);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        release(&source);
    } else if (rank == 1) {
        struct region target = blank_region(to, room);
        if (how == MATCHED_PROBE) {
            MPI_Message message;
            MPI_Mprobe(0, tag, WORLD, &message, MPI_STATUS_IGNORE);
            MPI_Imrecv(target.origin, 1, target.type, &message, &request);
        } else {
            if (how == UNEXPECTED)
                MPI_Probe(0, tag, WORLD, MPI_STATUS_IGNORE);
            MPI_Irecv(target.origin, 1, target.type, 0, tag, WORLD, &request);
        }
        MPI_Type_free(&target.type);
        /* A new datatype would take the place of one that was freed too early. */
        struct region wanted = blank_region(to, room), decoy = blank_region(from, BLOCK);
        if (how == POSTED)
            tell(0);
        MPI_Status status;
        CHECK_EQ(error_class(MPI_Wait(&request, &status)), records > room ? MPI_ERR_TRUNCATE : MPI_SUCCESS);

        int kept = records < room ? records : room;
        CHECK_STATUS(status, 0, tag, kept * RECORD);
        fill_records(&wanted, kept, tag);
        CHECK_THAT(!memcmp(target.memory, wanted.memory, wanted.bytes), "%d records, %s, into %d, %s, receive %d",
                   records, from->name, room, to->name, how);
        release(&decoy);
        release(&wanted);
        release(&target);
    }
}

static void every_pair(void)
{
    for (int from = 0; from < COUNT_OF(LAYOUTS); from++)
        for (int to = 0; to < COUNT_OF(LAYOUTS); to++)
            for (int size = 0; size < COUNT_OF(RECORD_COUNTS); size++) {
                int records = RECORD_COUNTS[size];
                transfer(&LAYOUTS[from], records, &LAYOUTS[to], records, (from + to + size) % 3);
            }
}

static void mismatched_lengths(enum receive how)
{
    MPI_Comm_set_errhandler(WORLD, rank == 1 ? MPI_ERRORS_RETURN : MPI_ERRORS_ARE_FATAL);
    for (int size = 0; size < COUNT_OF(RECORD_COUNTS); size++) {
        int records = RECORD_COUNTS[size];
        transfer(CONTIGUOUS, records, PADDED, records + 7, how);
        transfer(CONTIGUOUS, records, PADDED, records - 7, how);
        transfer(PADDED, records, CONTIGUOUS, records / 2, how);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* Not portable: MPICH's own netmod hangs when it cuts a message short for a padded struct. */
static void short_and_truncated(void)
{
    for (enum receive how = POSTED; how <= MATCHED_PROBE; how++)
        mismatched_lengths(how);
}

/* With MPI_BOTTOM the buffer is null, and the datatype holds the address. */
static void absolute_addresses(void)
{
    for (int bytes = SMALL; bytes <= LARGE; bytes += LARGE - SMALL) {
        void *buffer = rank == 0 ? payload(bytes, 1) : blank(bytes);
        MPI_Aint address;
        MPI_Datatype type;
        MPI_Get_address(buffer, &address);
        MPI_Type_create_hindexed_block(1, bytes, &address, MPI_BYTE, &type);
        MPI_Type_commit(&type);
        MPI_Bcast(MPI_BOTTOM, 1, type, 0, WORLD);
        VERIFY(buffer, bytes, 1);
        MPI_Type_free(&type);
        free(buffer);
    }
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(every_pair), SCENARIO(short_and_truncated),
                         SCENARIO(absolute_addresses));
}
