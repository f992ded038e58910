/* Vectors of basic types, which ferry copies by itself. What should arrive is worked out here, not by MPI_Pack. */
#include "payloads.h"

enum { MARGIN = 64, SHAPES = 120 };

/* `items` vectors lie `extent` bytes apart, and each has `blocks` blocks, `stride` bytes apart. */
struct shape {
    MPI_Datatype element;
    int element_len, block_len, blocks, stride, items, extent;
    bool is_resized;
};

static int draw(int limit)
{
    static size_t draws;
    return (payload_word(1, draws++) >> 16) % limit;
}

static struct shape draw_shape(int bytes)
{
    const MPI_Datatype elements[] = { MPI_BYTE, MPI_SHORT, MPI_INT, MPI_DOUBLE, MPI_C_DOUBLE_COMPLEX };
    const int block_elements[] = { 1, 1, 2, 3, 16, 67, 1500 };
    struct shape it = { .element = elements[draw(COUNT_OF(elements))], .items = 1 + draw(3), .is_resized = draw(2) };
    MPI_Type_size(it.element, &it.element_len);
    it.block_len = it.element_len * block_elements[draw(COUNT_OF(block_elements))];
    it.blocks = 2 + bytes / it.items / it.block_len;
    it.stride = it.block_len * (it.is_resized ? it.items : 1) + 1 + draw(9);
    /* Resized vectors interleave, as the columns of a matrix do. */
    it.extent = it.is_resized ? it.block_len : (it.blocks - 1) * it.stride + it.block_len;
    it.stride *= draw(3) ? 1 : -1;
    return it;
}

static int size_of(struct shape it) { return it.items * it.blocks * it.block_len; }

/* How far the blocks may lie from the buffer's address, in either direction. */
static size_t reach(struct shape it) { return (size_t) it.items * it.extent + it.blocks * abs(it.stride) + MARGIN; }

static MPI_Datatype describe(struct shape it)
{
    MPI_Datatype vector, type;
    MPI_Type_create_hvector(it.blocks, it.block_len / it.element_len, it.stride, it.element, &vector);
    /* Open MPI pads an extent to its element's alignment. */
    MPI_Aint extent;
    MPI_Type_get_extent(vector, &(MPI_Aint) { 0 }, &extent);
    if (it.is_resized || extent != it.extent)
        MPI_Type_create_resized(vector, 0, it.extent, &type);
    else
        MPI_Type_dup(vector, &type);
    MPI_Type_free(&vector);
    MPI_Type_commit(&type);
    return type;
}

/* Memory with the first bytes of a payload in their places, around its middle. */
static char *laid_out(struct shape it, int bytes, int seed)
{
    char *memory = blank(2 * reach(it)), *stream = payload(size_of(it), seed);
    for (int item = 0, at = 0; item < it.items; item++)
        for (int block = 0; block < it.blocks && at < bytes; block++, at += it.block_len)
            memcpy(memory + reach(it) + item * it.extent + block * it.stride, stream + at,
                   bytes - at < it.block_len ? bytes - at : it.block_len);
    free(stream);
    return memory;
}

static void send_vector(struct shape it, int peer, int tag)
{
    MPI_Datatype type = describe(it);
    char *memory = laid_out(it, size_of(it), tag);
    MPI_Send(memory + reach(it), it.items, type, peer, tag, WORLD);
    MPI_Type_free(&type);
    free(memory);
}

static void receive_vector(struct shape it, int peer, int tag, int kept, int wanted_class)
{
    MPI_Datatype type = describe(it);
    MPI_Status status;
    char *memory = blank(2 * reach(it)), *wanted = laid_out(it, kept, tag);
    CHECK_EQ(error_class(MPI_Recv(memory + reach(it), it.items, type, peer, tag, WORLD, &status)), wanted_class);
    CHECK_STATUS(status, peer, tag, kept);
    CHECK_THAT(!memcmp(memory, wanted, 2 * reach(it)), "shape %d: %d x %d blocks of %d bytes, stride %d", tag,
               it.items, it.blocks, it.block_len, it.stride);
    MPI_Type_free(&type);
    free(memory);
    free(wanted);
}

/* In one buffer, in a few of verbs, and now and then above both eager limits. */
static int bytes_for(int number) { return number % 20 == 0 ? LARGE : number % 2 ? SMALL : 12 * KiB; }

static void there_and_back(void)
{
    for (int tag = 0; tag < SHAPES; tag++) {
        struct shape it = draw_shape(bytes_for(tag));
        if (rank == 0) {
            send_vector(it, 1, tag);
            receive_vector(it, 1, tag, size_of(it), MPI_SUCCESS);
        } else if (rank == 1) {
            receive_payload(size_of(it), 0, tag, WORLD);
            send_payload(size_of(it), 0, tag, WORLD);
        }
    }
}

/* Messages that end anywhere: inside a block, inside an element, or beyond the buffer. */
static void other_lengths(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int tag = 0; tag < SHAPES; tag++) {
        struct shape it = draw_shape(bytes_for(tag));
        int sent = draw(size_of(it) * 5 / 4), whole = sent - sent % it.element_len;
        if (rank == 0)
            send_payload(sent, 1, tag, WORLD);
        else if (rank == 1 && sent > size_of(it))
            receive_vector(it, 0, tag, size_of(it), MPI_ERR_TRUNCATE);
        else if (rank == 1)
            receive_vector(it, 0, tag, whole, whole == sent ? MPI_SUCCESS : MPI_ERR_TYPE);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(there_and_back), SCENARIO(other_lengths));
}
