/* The first pass: check a batch of events, and note where their values are. */
#ifndef TRACEGRAPH_EVENTS_H
#define TRACEGRAPH_EVENTS_H

#include "numbers.h"
#include "tables.h"

enum { NO_LAYOUT = -1 };

/* Numbers are converted in this pass, while their text is in the processor's cache. */
typedef struct {
    Span text;
    int64_t number; /* an integer, a time in nanoseconds, or NO_NUMBER */
} Value;

typedef struct {
    int32_t signature;
    int32_t layout;       /* or NO_LAYOUT, if `args` is no object or an empty one */
    uint32_t first_value; /* in `Scan.values`, which has one for each key of the layout */
    Value ts, dur, id;
    Span args;
} Event;

typedef struct {
    Position text, end; /* `end` points at a zero byte */
    Array events;       /* of Event */
    Array values;       /* of Value: those of every event's args, end to end */
    Array keys;         /* of Span: the keys of the current event's args */
    Symbols signatures; /* each is an event's ph, cat, name, pid and tid */
    Symbols layouts;    /* each is the keys of an args object, in order */
    size_t used_bytes;
    bool closed; /* the array's closing bracket is the last byte used */
} Scan;

/* Whether the text is whole, valid events up to its end or the array's. With `lines` the events
 * stand in no array. Also false if memory runs out, which Python will then find for itself. */
bool scan_events(Scan *scan, bool lines);
void scan_free(Scan *scan);

#endif
