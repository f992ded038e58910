/* Finds a message's bytes, and copies those that are scattered. */

#pragma once

#include "mtl_types.h"

#define CURSOR_BLOCKS 128
#define BLOCKS_AHEAD 16
#define LONGEST_PREFETCH 512
#define CACHE_LINE 64

/* Ferry cuts a message anywhere, but a convertor packs only whole elements, and overruns its stack on unpacking half of
 * a long double complex. So it only lists the blocks of a message that is cut, and they are copied here. */
typedef struct cursor {
    opal_convertor_t convertor;
    struct iovec blocks[CURSOR_BLOCKS], *next, *end;
} cursor_t;

/* The start is null if the bytes are scattered. */
FERRY_INLINE FerryBuffer locate_buffer(const opal_convertor_t * convertor)
{
    bool is_contiguous = convertor->local_size &&
        opal_datatype_is_contiguous_memory_layout(convertor->pDesc, convertor->count);
    uintptr_t start = is_contiguous ? (uintptr_t) convertor->pBaseBuf + convertor->pDesc->true_lb : 0;
    return (FerryBuffer) { (void *) start, convertor->local_size };
}

/* Up to 4.1.5, a contiguous send that is not persistent gets a half-filled convertor, which points at its first byte. */
FERRY_INLINE FerryBuffer locate_send_buffer(const opal_convertor_t * convertor)
{
    if (convertor->flags & CONVERTOR_SEND)
        return locate_buffer(convertor);
    return (FerryBuffer) { convertor->pBaseBuf, convertor->local_size };
}

static cursor_t *new_cursor(const opal_convertor_t * model)
{
    cursor_t *cursor = allocate(sizeof *cursor);
    OBJ_CONSTRUCT(&cursor->convertor, opal_convertor_t);
    opal_convertor_copy_and_prepare_for_send(model, model->pDesc, model->count, model->pBaseBuf, 0, &cursor->convertor);
    cursor->next = cursor->end = cursor->blocks;
    return cursor;
}

static void free_cursor(cursor_t * cursor)
{
    OBJ_DESTRUCT(&cursor->convertor);
    free(cursor);
}

static struct iovec *list_blocks(cursor_t * cursor)
{
    uint32_t count = CURSOR_BLOCKS;
    opal_convertor_raw(&cursor->convertor, cursor->blocks, &count, &(size_t) { 0 });
    if (!count)
        end_job("a datatype has fewer bytes than its size");
    cursor->end = cursor->blocks + count;
    return cursor->blocks;
}

/* The processor does not foresee short blocks with gaps between them. */
FERRY_INLINE void prefetch(struct iovec block)
{
    for (size_t at = 0; at < block.iov_len && at < LONGEST_PREFETCH; at += CACHE_LINE)
        __builtin_prefetch((char *) block.iov_base + at);
}

FERRY_INLINE void copy_blocks(request_t * request, char *packed, size_t len, bool is_packing)
{
    cursor_t *cursor = request->cursor = request->cursor ? request->cursor : new_cursor(request->convertor);
    struct iovec *block = cursor->next;
    for (size_t part; len > 0; packed += part, len -= part) {
        if (block == cursor->end)
            block = list_blocks(cursor);
        if (cursor->end - block > BLOCKS_AHEAD)
            prefetch(block[BLOCKS_AHEAD]);
        char *place = block->iov_base;
        part = block->iov_len;
        if (OPAL_LIKELY(part <= len)) {
            block++;
        } else {
            *block = (struct iovec) { place + len, part - len };
            part = len;
        }
        memcpy(is_packing ? packed : place, is_packing ? place : packed, part);
    }
    cursor->next = block;
}

FERRY_INLINE void convert(request_t * request, void *packed, size_t len, bool is_packing)
{
    struct iovec whole = { packed, len };
    if (len < request->convertor->local_size)
        copy_blocks(request, packed, len, is_packing);
    else if (len > 0)
        (is_packing ? opal_convertor_pack : opal_convertor_unpack) (request->convertor, &whole, &(uint32_t) { 1 }, &len);
}

static void pack(void *request, void *into, size_t len)
{
    convert(request, into, len, true);
}

static void unpack(void *request, const void *from, size_t len)
{
    convert(request, (void *) from, len, false);
}
