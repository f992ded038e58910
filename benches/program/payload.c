/* Buffers, and payloads that differ with every message, sender and offset. */

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "bench.h"

/* Unlike each other, so that a gap that was sent along is noticed. */
enum { UNSENT = 0x55, UNWRITTEN = 0xaa };

bool verifying;

static unsigned char *touched_pages(size_t length, int byte)
{
    void *pages = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        fail("cannot map %zu bytes: %s", length, strerror(errno));
    return memset(pages, byte, length);
}

void load_map(struct load *load)
{
    load->out = touched_pages(load->count * load->extent, UNSENT);
    load->in = touched_pages(load->count * load->extent, UNWRITTEN);
}

void load_unmap(struct load *load)
{
    munmap(load->out, load->count * load->extent);
    munmap(load->in, load->count * load->extent);
}

static bool is_gap(const struct load *load, size_t offset)
{
    return load->extent != load->size && offset % STRIDE >= BLOCK;
}

static unsigned char payload_byte(uint64_t serial, int sender, size_t offset)
{
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    uint64_t bits = ((serial * 2 + sender + 1) * golden_ratio) ^ offset;
    return ((bits ^ bits >> 29) * golden_ratio) >> 56;
}

void load_fill(const struct load *load, int sender)
{
    for (int i = 0; i < load->count; i++)
        for (size_t offset = 0; offset < load->extent; offset++)
            if (!is_gap(load, offset))
                outgoing(load, i)[offset] = payload_byte(load->serial + i, sender, offset);
}

void load_check(const struct load *load, int sender)
{
    for (int i = 0; i < load->count; i++)
        for (size_t offset = 0; offset < load->extent; offset++) {
            int wanted = is_gap(load, offset) ? UNWRITTEN : payload_byte(load->serial + i, sender, offset);
            if (incoming(load, i)[offset] != wanted)
                fail("wrong payload: byte %zu of message %d from rank %d is 0x%02x, not 0x%02x", offset, i, sender,
                     incoming(load, i)[offset], wanted);
        }
}
