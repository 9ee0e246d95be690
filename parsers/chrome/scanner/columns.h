/* The second pass: gather the values that Python asks for into columns. */
#ifndef TRACEGRAPH_COLUMNS_H
#define TRACEGRAPH_COLUMNS_H

#include "events.h"

/* What to keep of the events of one signature. The last two are a row and one more value. */
enum { KEEP_NOTHING, KEEP_ROW, KEEP_ID, KEEP_WHOLE_ARGS };
/* The columns that are no arg. A time is odd if Python has to convert it. */
enum { ODD_TS_COLUMN, ODD_DUR_COLUMN, ID_COLUMN, WHOLE_ARGS_COLUMN, FIRST_ARG_COLUMN };

/* An arg to keep: the value at `position` of each object that has `layout`. */
typedef struct {
    int32_t layout, position, column;
} Pick;

typedef struct {
    const unsigned char *keeps; /* for each signature */
    const Pick *picks;          /* in order of layout */
    size_t pick_count, column_count;
} Plan;

typedef struct {
    Array rows;           /* of int64_t */
    Array values;         /* of Span, one for each row */
    Array data;           /* of int64_t: the values if all are integers, else numbers in `texts` */
    Symbols texts;        /* empty if all are integers */
    bool has_text;
    int32_t first_layout; /* of the first row, which shows how the file spells the key */
} Column;

typedef struct {
    Array signature;             /* of int32_t, for every event */
    Array start_ns, duration_ns; /* of int64_t, for each row */
    Column *columns;
    size_t column_count;
} Columns;

bool plan_fits(const Plan *plan, const Scan *scan);
/* False if memory has run out. The plan must fit. */
bool gather_columns(const Scan *scan, const Plan *plan, Columns *into);
void columns_free(Columns *columns);

#endif
