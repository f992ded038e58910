/* Tells ferry's code from MPICH's. Both are in libmpi.so, and ferry's Rust symbols may be stripped, so
 * ferry is taken to be all of that library which the symbol table does not give to MPICH. */
#ifndef CALLERS_H
#define CALLERS_H

#include <fcntl.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static uintptr_t code_start, code_bytes;
/* One bit for each byte of code. */
static unsigned char *is_mpich;

static bool names_ferry(const char *name)
{
    return strstr(name, "ferry") || strstr(name, "rust") || !strncmp(name, "_ZN", 3) ||
        !strncmp(name, "_R", 2);
}

static void mark_mpich(uintptr_t start, size_t bytes)
{
    for (size_t at = start - code_start; bytes && at < code_bytes;) {
        bool whole = at % 8 == 0 && bytes >= 8;
        is_mpich[at / 8] |= whole ? 0xff : 1 << at % 8;
        at += whole ? 8 : 1;
        bytes -= whole ? 8 : 1;
    }
}

/* Returns how many functions of MPICH's the file names. */
static int read_symbols(const char *image, uintptr_t base)
{
    const ElfW(Ehdr) *header = (const void *) image;
    const ElfW(Shdr) *sections = (const void *) (image + header->e_shoff);
    int functions = 0;
    for (const ElfW(Shdr) *table = sections; table < sections + header->e_shnum; table++) {
        if (table->sh_type != SHT_SYMTAB)
            continue;
        const ElfW(Sym) *symbols = (const void *) (image + table->sh_offset);
        bool in_shim = false;
        for (size_t i = 0; i < table->sh_size / sizeof *symbols; i++) {
            const char *name = image + sections[table->sh_link].sh_offset + symbols[i].st_name;
            int type = ELF64_ST_TYPE(symbols[i].st_info);
            /* A file's static functions follow its name. The global ones of all files come last. */
            if (type == STT_FILE || i == table->sh_info)
                in_shim = type == STT_FILE && names_ferry(name);
            if (type == STT_FUNC && !in_shim && !names_ferry(name)) {
                mark_mpich(base + symbols[i].st_value, symbols[i].st_size);
                functions++;
            }
        }
    }
    return functions;
}

static int study_library(struct dl_phdr_info *library, size_t size, void *unused)
{
    (void) size, (void) unused;
    if (!strstr(library->dlpi_name, "/libmpi.so"))
        return 0;
    const ElfW(Phdr) *code = library->dlpi_phdr;
    while (code->p_type != PT_LOAD || !(code->p_flags & PF_X))
        code++;
    is_mpich = calloc(code->p_memsz / 8 + 1, 1);
    code_start = library->dlpi_addr + code->p_vaddr;
    code_bytes = code->p_memsz;

    int file = open(library->dlpi_name, O_RDONLY);
    size_t bytes = lseek(file, 0, SEEK_END);
    char *image = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, file, 0);
    if (!is_mpich || image == MAP_FAILED || !read_symbols(image, library->dlpi_addr)) {
        fprintf(stderr, "ledger: cannot read a symbol table from %s\n", library->dlpi_name);
        _exit(1);
    }
    munmap(image, bytes);
    close(file);
    return 1;
}

__attribute__((constructor)) static void find_ferry(void) { dl_iterate_phdr(study_library, NULL); }

static bool is_ferry(const void *return_address)
{
    size_t at = (uintptr_t) return_address - 1 - code_start;
    return at < code_bytes && !(is_mpich[at / 8] & 1 << at % 8);
}

#define CALLED_BY_FERRY is_ferry(__builtin_return_address(0))

#endif
