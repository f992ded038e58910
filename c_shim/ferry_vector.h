/* Copies the commonest derived datatype, equal blocks of a basic type at equal distances, without the dataloop
 * engine: that would wait for every block to come from memory. */

#pragma once

#include "dataloop_internal.h"

/* The processor's own prefetching follows long blocks and dense ones, but not short blocks with gaps between. */
#define BLOCKS_AHEAD 16
#define LONGEST_PREFETCH 512
#define CACHE_LINE 64

/* Null unless the type is such a vector, which may have been resized. */
static const MPII_Dataloop *plain_vector(MPI_Datatype datatype)
{
    const MPII_Dataloop *loop;
    MPIR_DATALOOP_GET_LOOPPTR(datatype, loop);
    while (loop && loop->kind == MPII_DATALOOP_KIND_CONTIG && loop->loop_params.c_t.count == 1)
        loop = loop->loop_params.c_t.dataloop;
    return loop && loop->kind == (MPII_DATALOOP_KIND_VECTOR | MPII_DATALOOP_FINAL_MASK) ? loop : NULL;
}

/* The blocks' addresses are integers, since with MPI_BOTTOM they start from null. */
FERRY_INLINE void copy_each(uintptr_t block, MPI_Aint stride, size_t len, MPI_Aint count, char *stream, bool is_packing)
{
    size_t prefetched = len >= CACHE_LINE && len <= LONGEST_PREFETCH ? len : 0;
    for (; count > 0; count--, block += stride, stream += len) {
        for (size_t at = 0; at < prefetched; at += CACHE_LINE)
            __builtin_prefetch((void *) (block + BLOCKS_AHEAD * (uintptr_t) stride + at));
        if (is_packing)
            memcpy(stream, (void *) block, len);
        else
            memcpy((void *) block, stream, len);
    }
}

/* A length that the compiler knows is a move, and not a call. */
FERRY_INLINE void copy_blocks(uintptr_t block, MPI_Aint stride, size_t len, MPI_Aint count, char *stream, bool is_packing)
{
    if (len == 4)
        copy_each(block, stride, 4, count, stream, is_packing);
    else if (len == 8)
        copy_each(block, stride, 8, count, stream, is_packing);
    else if (len == 16)
        copy_each(block, stride, 16, count, stream, is_packing);
    else
        copy_each(block, stride, len, count, stream, is_packing);
}

/* Moves the whole elements from the cursor up to the end, and returns the new offset. */
FERRY_INLINE MPI_Aint copy_vector(MPIR_Request * request, MPI_Aint end, char *stream, bool is_packing)
{
    const ferry_cursor_t *cursor = &our_request(request)->cursor;
    const MPII_Dataloop *loop = cursor->vector;
    MPI_Aint blocks = loop->loop_params.v_t.count, stride = loop->loop_params.v_t.stride;
    MPI_Aint block_len = loop->loop_params.v_t.blocksize * loop->el_size, offset = cursor->offset, extent;
    MPIR_Datatype_get_extent_macro(request->dev.datatype, extent);

    for (end -= end % loop->el_size; offset < end;) {
        MPI_Aint item = offset / block_len / blocks, block = offset / block_len % blocks, done = offset % block_len;
        MPI_Aint len = MPL_MIN(block_len - done, end - offset);
        MPI_Aint count = len < block_len ? 1 : MPL_MIN(blocks - block, (end - offset) / block_len);
        uintptr_t first = (uintptr_t) request->dev.user_buf + item * extent + block * stride + done;
        copy_blocks(first, stride, len, count, stream, is_packing);
        offset += len * count;
        stream += len * count;
    }
    return offset;
}
