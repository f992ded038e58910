/* Reduces packed elements with MPICH's own loops, on any thread. */

#pragma once

#include "ferry_types.h"

/* The widest element is a complex long double, or a long double with an index. */
#define BOUNCE_ELEMENTS 64
typedef long double wide_t[2];

/* Predefined handles are the same in every process. */
FERRY_INLINE uint64_t make_recipe(MPI_Op op, MPI_Datatype type)
{
    return (uint64_t) (uint32_t) op << 32 | (uint32_t) type;
}

/* MPICH's loops assert on anything else. */
FERRY_INLINE bool can_reduce(MPI_Op op, MPI_Datatype type)
{
#ifdef MPIR_OP_HDL_TO_DTYPE_FN
    return HANDLE_IS_BUILTIN(op) && MPIR_OP_HDL_TO_DTYPE_FN(op) (type) == MPI_SUCCESS;
#else
    return MPIR_Internal_op_dt_check(op, type);
#endif
}

FERRY_INLINE void reduce_in_place(MPI_Op op, MPI_Datatype type, const void *from, void *into, MPI_Aint count)
{
    MPIR_OP_HDL_TO_FN(op) ((void *) from, into, &count, &type);
}

/* A pair of a value and an index has gaps in memory, and none when it is packed. */
typedef struct {
    MPI_Aint size, extent, value_size, index_offset;
} element_t;

FERRY_INLINE element_t describe_element(MPI_Datatype type)
{
    if (HANDLE_IS_BUILTIN(type)) {
        MPI_Aint size = MPIR_Datatype_get_basic_size(type);
        return (element_t) { size, size, size, size };
    }
    MPIR_Datatype *pair;
    MPIR_Datatype_get_ptr(type, pair);
    return (element_t) { pair->size, pair->extent, pair->size - sizeof(int), pair->true_ub - sizeof(int) };
}

static void spread(const element_t * element, char *packed, char *spaced, MPI_Aint count, bool is_packing)
{
    MPI_Aint value = element->value_size, index = element->size - value;
    for (; count > 0; count--, packed += element->size, spaced += element->extent) {
        char *packed_index = packed + value, *spaced_index = spaced + element->index_offset;
        memcpy(is_packing ? packed : spaced, is_packing ? spaced : packed, value);
        memcpy(is_packing ? packed_index : spaced_index, is_packing ? spaced_index : packed_index, index);
    }
}

static void reduce_packed(uint64_t recipe, const void *from, void *into, size_t len)
{
    MPI_Op op = recipe >> 32;
    MPI_Datatype type = (uint32_t) recipe;
    element_t element = describe_element(type);
    MPI_Aint count = len / element.size;
    if (element.size == element.extent && ((uintptr_t) from | (uintptr_t) into) % _Alignof(wide_t) == 0) {
        reduce_in_place(op, type, from, into, count);
        return;
    }
    for (MPI_Aint done = 0; done < count; done += BOUNCE_ELEMENTS) {
        wide_t operand[BOUNCE_ELEMENTS], current[BOUNCE_ELEMENTS];
        MPI_Aint part = MPL_MIN(count - done, BOUNCE_ELEMENTS), start = done * element.size;
        spread(&element, (char *) from + start, (char *) operand, part, false);
        spread(&element, (char *) into + start, (char *) current, part, false);
        reduce_in_place(op, type, operand, current, part);
        spread(&element, (char *) into + start, (char *) current, part, true);
    }
}
