#include "columns.h"

#include <stdlib.h>

static inline bool add_value(Column *column, size_t row, const Event *event, Value value) {
    if (!value.text.length) return true;
    if (!column->rows.count) column->first_layout = event->layout;
    int64_t *new_row = ADD(column->rows, int64_t), *number = ADD(column->data, int64_t);
    Span *text = ADD(column->values, Span);
    if (!new_row || !number || !text) return false;
    *new_row = (int64_t)row;
    *number = value.number;
    *text = value.text;
    column->has_text |= value.number == NO_NUMBER;
    return true;
}

static inline bool add_time(Array *times, Column *odd, const Event *event, Value time) {
    int64_t *ns = ADD(*times, int64_t);
    if (!ns) return false;
    *ns = time.number;
    return time.number != NO_NUMBER || add_value(odd, times->count - 1, event, time);
}

static bool add_event(const Scan *scan, const Plan *plan, const size_t *first_pick,
                      const Event *event, Columns *into) {
    int32_t *signature = ADD(into->signature, int32_t);
    if (!signature) return false;
    *signature = event->signature;
    int keep = plan->keeps[event->signature];
    if (keep == KEEP_NOTHING) return true;

    Column *columns = into->columns;
    size_t row = into->start_ns.count;
    bool ok = add_time(&into->start_ns, &columns[ODD_TS_COLUMN], event, event->ts) &&
              add_time(&into->duration_ns, &columns[ODD_DUR_COLUMN], event, event->dur);
    if (keep == KEEP_ID) ok &= add_value(&columns[ID_COLUMN], row, event, event->id);
    if (keep == KEEP_WHOLE_ARGS) {
        ok &= add_value(&columns[WHOLE_ARGS_COLUMN], row, event, (Value){event->args, NO_NUMBER});
    }
    if (event->layout == NO_LAYOUT) return ok;
    const Value *values = &ITEMS(scan->values, Value)[event->first_value];
    for (size_t i = first_pick[event->layout]; i < first_pick[event->layout + 1]; i++) {
        const Pick *pick = &plan->picks[i];
        ok &= add_value(&columns[pick->column], row, event, values[pick->position]);
    }
    return ok;
}

/* Unless all of a column's values are integers, its data become the numbers of their texts. */
static bool encode(Position text, Column *column) {
    const Span *values = ITEMS(column->values, Span);
    for (size_t i = 0; column->has_text && i < column->values.count; i++) {
#ifdef __GNUC__
        /* These lie too far apart for the processor to foresee. */
        if (i + 8 < column->values.count) __builtin_prefetch(text + values[i + 8].start);
#endif
        int32_t number = intern(&column->texts, text, &values[i], 1);
        if (number < 0) return false;
        ITEMS(column->data, int64_t)[i] = number;
    }
    return true;
}

bool plan_fits(const Plan *plan, const Scan *scan) {
    int32_t previous_layout = 0;
    for (size_t i = 0; i < plan->pick_count; i++) {
        Pick pick = plan->picks[i];
        if (pick.layout < previous_layout || (size_t)pick.layout >= scan->layouts.symbols.count) {
            return false;
        }
        uint32_t key_count = ITEMS(scan->layouts.symbols, Symbol)[pick.layout].part_count;
        if ((uint32_t)pick.position >= key_count) return false;
        if (pick.column < FIRST_ARG_COLUMN) return false;
        if ((size_t)pick.column >= plan->column_count) return false;
        previous_layout = pick.layout;
    }
    return plan->column_count >= FIRST_ARG_COLUMN;
}

bool gather_columns(const Scan *scan, const Plan *plan, Columns *into) {
    size_t layout_count = scan->layouts.symbols.count;
    size_t *first_pick = calloc(layout_count + 1, sizeof *first_pick);
    into->columns = calloc(plan->column_count, sizeof *into->columns);
    into->column_count = into->columns ? plan->column_count : 0;
    bool ok = first_pick && into->columns;
    for (size_t layout = 0, i = 0; ok && layout <= layout_count; layout++) {
        while (i < plan->pick_count && (size_t)plan->picks[i].layout < layout) i++;
        first_pick[layout] = i;
    }
    for (size_t i = 0; ok && i < scan->events.count; i++) {
        ok = add_event(scan, plan, first_pick, &ITEMS(scan->events, Event)[i], into);
    }
    for (size_t i = 0; ok && i < into->column_count; i++) {
        ok = encode(scan->text, &into->columns[i]);
    }
    free(first_pick);
    return ok;
}

void columns_free(Columns *columns) {
    array_free(&columns->signature);
    array_free(&columns->start_ns);
    array_free(&columns->duration_ns);
    for (size_t i = 0; i < columns->column_count; i++) {
        Column *column = &columns->columns[i];
        array_free(&column->rows);
        array_free(&column->values);
        array_free(&column->data);
        symbols_free(&column->texts);
    }
    free(columns->columns);
}
