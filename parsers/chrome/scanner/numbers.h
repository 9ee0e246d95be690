/* Step over a number and convert it in one go, if it is spelled in the usual way.
 *
 * Each function returns the position after the value, or NULL for any other value, valid or not.
 */
#ifndef TRACEGRAPH_NUMBERS_H
#define TRACEGRAPH_NUMBERS_H

#include "json.h"

/* In place of a value that was not converted. It is also NO_TIME of times.py. */
#define NO_NUMBER INT64_MIN
/* Below these, times.py too keeps every digit of a time that has three decimals at most. */
#define MAX_TS_US UINT64_C(3000000000000000)
#define MAX_DUR_US (UINT64_C(1) << 43)

enum { MAX_DIGITS = 18 }; /* so many always fit an int64 */

/* Append digits to `*number`. It wraps around if they are too many, which the caller checks. */
static inline Position read_digits(Position at, uint64_t *number) {
    uint64_t value = *number;
    for (; is_digit(*at); at++) value = value * 10 + (uint64_t)(*at - '0');
    *number = value;
    return at;
}

static inline Position read_whole_part(Position start, uint64_t *number) {
    *number = 0;
    Position at = read_digits(start, number);
    bool has_leading_zero = *start == '0' && at - start > 1;
    return at == start || at - start > MAX_DIGITS || has_leading_zero ? NULL : at;
}

static inline bool number_goes_on(Position at) { return *at == '.' || *at == 'e' || *at == 'E'; }

static inline Position read_integer(Position at, int64_t *integer) {
    bool is_negative = *at == '-';
    uint64_t size;
    if (!(at = read_whole_part(at + is_negative, &size)) || number_goes_on(at)) return NULL;
    if (is_negative && size == 0) return NULL; /* whether -0 is an integer is orjson's to say */
    *integer = is_negative ? -(int64_t)size : (int64_t)size;
    return at;
}

/* Microseconds with up to three decimals, quoted or not, as nanoseconds. */
static inline Position read_time(Position at, uint64_t max_us, int64_t *ns) {
    static const uint64_t scales[] = {1000, 100, 10, 1}; /* by the number of decimals */
    bool is_quoted = *at == '"';
    uint64_t number, scale = scales[0];
    if (!(at = read_whole_part(at + is_quoted, &number)) || number >= max_us) return NULL;
    if (*at == '.') {
        Position decimals = at + 1;
        at = read_digits(decimals, &number);
        if (at == decimals || at - decimals > 3) return NULL;
        scale = scales[at - decimals];
    }
    if (is_quoted ? *at != '"' : number_goes_on(at)) return NULL;
    *ns = (int64_t)(number * scale);
    return at + is_quoted;
}

#endif
