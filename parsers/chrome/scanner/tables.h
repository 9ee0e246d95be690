/* A growing array, and a table that numbers distinct texts. Both are valid when all zero. */
#ifndef TRACEGRAPH_TABLES_H
#define TRACEGRAPH_TABLES_H

#include "json.h"

/* A stretch of the batch. No JSON value is empty, so a length of 0 stands for an absent one. */
typedef struct {
    uint32_t start, length;
} Span;

typedef struct {
    void *items;
    size_t count, capacity;
} Array;

bool array_grow(Array *array, size_t item_bytes);
void array_free(Array *array);

/* Room for one more item, or NULL if memory has run out. */
static inline void *array_add(Array *array, size_t item_bytes) {
    if (array->count == array->capacity && !array_grow(array, item_bytes)) return NULL;
    return (char *)array->items + array->count++ * item_bytes;
}

#define ADD(array, Type) ((Type *)array_add(&(array), sizeof(Type)))
#define ITEMS(array, Type) ((Type *)(array).items)

/* A symbol is a sequence of spans, such as the fields of a signature. */
typedef struct {
    uint32_t hash, first_part, part_count;
} Symbol;

typedef struct {
    Array symbols;     /* of Symbol, in order of first use */
    Array parts;       /* of Span, for all symbols end to end */
    uint32_t *slots;   /* a hash table of symbol numbers plus 1 */
    size_t slot_count; /* a power of two */
} Symbols;

/* The number of the symbol that has these parts of `text`, or -1 if memory has run out. */
int32_t intern(Symbols *table, Position text, const Span *parts, size_t part_count);
void symbols_free(Symbols *table);

#endif
