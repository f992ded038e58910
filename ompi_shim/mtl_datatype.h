/* Finds a message's bytes, and copies those that are scattered. */

#pragma once

#include "mtl_types.h"

#define CURSOR_BLOCKS 128

/* Ferry cuts a message anywhere, but a convertor packs only whole elements, and overruns its stack on unpacking half of
 * a long double complex. So it only lists the blocks of a message that is cut, and they are copied here. */
typedef struct cursor {
    opal_convertor_t convertor;
    struct iovec blocks[CURSOR_BLOCKS];
    uint32_t next, count;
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
    cursor->next = cursor->count = 0;
    return cursor;
}

static void free_cursor(cursor_t * cursor)
{
    OBJ_DESTRUCT(&cursor->convertor);
    free(cursor);
}

static void list_blocks(cursor_t * cursor)
{
    size_t bytes;
    cursor->next = 0;
    cursor->count = CURSOR_BLOCKS;
    opal_convertor_raw(&cursor->convertor, cursor->blocks, &cursor->count, &bytes);
    if (!cursor->count)
        end_job("a datatype has fewer bytes than its size");
}

FERRY_INLINE void copy_blocks(request_t * request, char *packed, size_t len, bool is_packing)
{
    cursor_t *cursor = request->cursor = request->cursor ? request->cursor : new_cursor(request->convertor);
    while (len > 0) {
        if (cursor->next == cursor->count)
            list_blocks(cursor);
        struct iovec *block = &cursor->blocks[cursor->next];
        size_t part = block->iov_len < len ? block->iov_len : len;
        memcpy(is_packing ? packed : block->iov_base, is_packing ? block->iov_base : packed, part);
        *block = (struct iovec) { (char *) block->iov_base + part, block->iov_len - part };
        cursor->next += block->iov_len == 0;
        packed += part;
        len -= part;
    }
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
