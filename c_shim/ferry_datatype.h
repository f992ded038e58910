/* Packs and unpacks a derived datatype piece by piece, at any byte boundary and in bounded memory. */

#pragma once

#include "ferry_types.h"

#if MPICH_DATATYPE_ENGINE == MPICH_DATATYPE_ENGINE_DATALOOP

/* MPIR_Typerep_pack walks a dataloop from its start for every piece. A segment remembers its place, which
 * keeps the time linear in the data. Moving it changes nothing of MPICH's, so ferry's own thread may do that. */
#include "dataloop.h"
#include "ferry_vector.h"

/* Segments that finished messages have left for later ones. Each takes about 1 KiB. */
#define MAX_SPARES 1024
static MPIR_Segment *spares[MAX_SPARES];
static int spare_count;

static MPIR_Segment *take_segment(const void *buffer, MPI_Aint count, MPI_Datatype datatype)
{
    if (spare_count == 0)
        return MPIR_Segment_alloc(buffer, count, datatype);
    MPIR_Segment *segment = spares[--spare_count];
    MPIR_Segment_reuse(segment, buffer, count, datatype);
    return segment;
}

static void describe(const MPIR_Request * request, ferry_cursor_t * cursor, bool is_listed)
{
    cursor->vector = is_listed ? NULL : plain_vector(request->dev.datatype);
    if (cursor->vector)
        return;
    cursor->segment = take_segment(request->dev.user_buf, request->dev.user_count, request->dev.datatype);
    if (!cursor->segment)
        MPID_Abort(NULL, MPI_ERR_NO_MEM, 1, "ferry: no memory to describe a datatype");
}

/* Lists the blocks from the cursor up to the end, as many as there is room for, and moves the cursor past them. */
static int list_blocks(MPIR_Request * request, MPI_Aint end, struct iovec *blocks, int room)
{
    ferry_cursor_t *cursor = &our_request(request)->cursor;
    MPIR_Segment_to_iov(cursor->segment, cursor->offset, &end, blocks, &room);
    cursor->offset = end;
    return room;
}

static void free_cursor(ferry_cursor_t * cursor)
{
    if (cursor->segment && spare_count < MAX_SPARES)
        spares[spare_count++] = cursor->segment;
    else if (cursor->segment)
        MPIR_Segment_free(cursor->segment);
}

static void free_spare_segments(void)
{
    while (spare_count > 0)
        MPIR_Segment_free(spares[--spare_count]);
}

/* Both move whole elements only, and return the new offset. */
static MPI_Aint pack_up_to(MPIR_Request * request, MPI_Aint end, void *into)
{
    ferry_cursor_t *cursor = &our_request(request)->cursor;
    if (cursor->vector)
        return copy_vector(request, end, into, true);
    MPIR_Segment_pack(cursor->segment, cursor->offset, &end, into);
    return end;
}

static MPI_Aint unpack_up_to(MPIR_Request * request, MPI_Aint end, const void *from)
{
    ferry_cursor_t *cursor = &our_request(request)->cursor;
    if (cursor->vector)
        return copy_vector(request, end, (char *) from, false);
    MPIR_Segment_unpack(cursor->segment, cursor->offset, &end, from);
    return end;
}

#else

#if MPICH_NUMVERSION >= 40100000
#define TYPEREP_FLAGS , MPIR_TYPEREP_FLAG_NONE
#else
#define TYPEREP_FLAGS
#endif

/* Other engines allocate as they go, so only MPICH's threads may use them. */
static void describe(const MPIR_Request * request ATTRIBUTE((unused)), ferry_cursor_t * cursor ATTRIBUTE((unused)),
                     bool is_listed ATTRIBUTE((unused)))
{
    ferry_pause_background(true);
}

static int list_blocks(MPIR_Request * request, MPI_Aint end, struct iovec *blocks, int room)
{
    MPI_Aint *offset = &our_request(request)->cursor.offset, count = 0, listed = 0;
    MPIR_Typerep_to_iov(request->dev.user_buf, request->dev.user_count, request->dev.datatype, *offset, blocks, room,
                        end - *offset, &count, &listed);
    *offset += listed;
    return count;
}

static void free_cursor(ferry_cursor_t * cursor ATTRIBUTE((unused)))
{
    ferry_pause_background(false);
}

static void free_spare_segments(void)
{
}

static MPI_Aint pack_up_to(MPIR_Request * request, MPI_Aint end, void *into)
{
    MPI_Aint offset = our_request(request)->cursor.offset, moved = 0;
    MPIR_Typerep_pack(request->dev.user_buf, request->dev.user_count, request->dev.datatype, offset, into,
                      end - offset, &moved TYPEREP_FLAGS);
    return offset + moved;
}

static MPI_Aint unpack_up_to(MPIR_Request * request, MPI_Aint end, const void *from)
{
    MPI_Aint offset = our_request(request)->cursor.offset, moved = 0;
    MPIR_Typerep_unpack(from, end - offset, request->dev.user_buf, request->dev.user_count, request->dev.datatype,
                        offset, &moved TYPEREP_FLAGS);
    return offset + moved;
}

#endif

/* The cursor is for listing blocks, or else for copying them. */
static void open_cursor(MPIR_Request * request, MPI_Aint offset, MPI_Aint end, bool is_listed)
{
    our_request(request)->is_scattered = true;
    our_request(request)->cursor = (ferry_cursor_t) {.offset = offset,.end = end };
    describe(request, &our_request(request)->cursor, is_listed);
}

static FerryBuffer scatter(MPIR_Request * request, MPI_Aint offset, MPI_Aint end)
{
    open_cursor(request, offset, end, false);
    return (FerryBuffer) { NULL, end - offset };
}

/* Moves the whole elements among the next len bytes, and returns how many bytes that was. */
static size_t advance(MPIR_Request * request, void *stream, size_t len, bool is_packing)
{
    ferry_cursor_t *cursor = &our_request(request)->cursor;
    MPI_Aint start = cursor->offset, end = MPL_MIN(start + (MPI_Aint) len, cursor->end);
    if (start < end)
        cursor->offset = is_packing ? pack_up_to(request, end, stream) : unpack_up_to(request, end, stream);
    return cursor->offset - start;
}

static size_t take_carry(ferry_cursor_t * cursor, char *into, size_t len)
{
    size_t taken = MPL_MIN(len, (size_t) (cursor->carry_end - cursor->carry_start));
    memcpy(into, cursor->carry + cursor->carry_start, taken);
    cursor->carry_start += taken;
    return taken;
}

static void pack(void *request, void *stream, size_t len)
{
    ferry_cursor_t *cursor = &our_request(request)->cursor;
    char *into = stream;
    size_t done = take_carry(cursor, into, len);
    done += advance(request, into + done, len - done, true);
    if (done < len) {
        cursor->carry_start = 0;
        cursor->carry_end = advance(request, cursor->carry, FERRY_CARRY_LEN, true);
        done += take_carry(cursor, into + done, len - done);
    }
    if (done < len)
        MPID_Abort(NULL, MPI_ERR_INTERN, 1, "ferry: a datatype holds fewer bytes than its size says");
}

/* Bytes that make no whole element stay in the carry, and the receive then ends in a type error. */
static void unpack(void *request, const void *stream, size_t len)
{
    ferry_cursor_t *cursor = &our_request(request)->cursor;
    char *from = (char *) stream;
    size_t done = 0, carried = cursor->carry_end;
    if (carried) {
        size_t added = MPL_MIN(len, FERRY_CARRY_LEN - carried);
        memcpy(cursor->carry + carried, from, added);
        size_t moved = advance(request, cursor->carry, carried + added, false);
        if (moved < carried) {
            cursor->carry_end += added;
            return;
        }
        done = moved - carried;
    }
    done += advance(request, from + done, len - done, false);
    cursor->carry_end = MPL_MIN(len - done, (size_t) FERRY_CARRY_LEN);
    memcpy(cursor->carry, from + done, cursor->carry_end);
}
