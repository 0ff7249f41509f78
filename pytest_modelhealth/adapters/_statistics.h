/* The arithmetic of the kernel, in plain C that compilers turn into vector instructions.
 *
 * Values are summed in float32 a block at a time, and the blocks in float64, so the error does
 * not grow with the size. A block that float32 cannot sum is redone in float64. Only a
 * tensor with a large mean is read twice, for its variance.
 */
#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Inlining lets each caller compile the same loops for its own instruction set. */
#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define KEEP_LOOP _Pragma("GCC unroll 1") /* unrolled first, it would not be vectorised */
#define PREFETCH(address) __builtin_prefetch((const void *)((uintptr_t)(address) + AHEAD))
#else
#define INLINE static inline
#define PREFETCH(address)
#define KEEP_LOOP
#endif

#define LANES 8
#define STRIDE (4 * LANES)
#define BLOCK (32 * STRIDE)
#define AHEAD 2048 /* bytes to prefetch: the processor's own guess stops at each page */
#define SMALLEST_SAFE 1e-15f /* a block of smaller values loses its squares to underflow */
#define LEAST_SPREAD 0.01    /* as in dump/statistics.py */

typedef enum { MEASURE, COPY, SUBTRACT } Mode;
typedef enum { FLOAT32, BFLOAT16, FLOAT64, TYPE_COUNT } Type;
static const size_t SIZES[TYPE_COUNT] = {4, 2, 8};

typedef struct {
    Mode mode;
    Type type;
    size_t count;
    const char *values;
    char *other; /* where to copy to, or what to subtract */
} Task;

/* The columns of dump/statistics.py, in order. */
typedef struct {
    double count, nan, posinf, neginf, zeros, min, max, sum, abs_sum, square_sum, spread;
} Row;

#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))
/* An infinity that stays as it was has not changed. */
#define CHANGE(now, before) ((now) == (before) ? 0 : (now) - (before))

INLINE float float_at(Type type, const char *values, size_t i) {
    if (type == FLOAT32) return ((const float *)values)[i];
    uint32_t bits = (uint32_t)((const uint16_t *)values)[i] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE double value_at(Type type, const char *values, size_t i) {
    return type == FLOAT64 ? ((const double *)values)[i] : float_at(type, values, i);
}

/* One value at a time, in float64. */
INLINE void add_exactly(const Task *block, size_t start, Row *row) {
    Row total = *row;
    for (size_t i = start; i < block->count; i++) {
        double value = value_at(block->type, block->values, i);
        if (block->mode == SUBTRACT) value = CHANGE(value, value_at(block->type, block->other, i));
        if (fabs(value) <= DBL_MAX) {
            total.zeros += value == 0;
            total.min = LESSER(total.min, value);
            total.max = GREATER(total.max, value);
            total.sum += value;
            total.abs_sum += fabs(value);
            total.square_sum += value * value;
        } else {
            total.nan += value != value;
            total.posinf += value > 0;
            total.neginf += value < 0;
        }
    }
    *row = total;
}

/* Running totals, a lane apart, so that adding a block to them takes vector instructions too. */
typedef struct {
    float low[LANES], high[LANES];
    double zeros[LANES], sum[LANES], abs_sum[LANES], square_sum[LANES];
} Lanes;

#define AT(i) (float_at(type, values, i) - (mode == SUBTRACT ? float_at(type, other, i) : 0))

/* `count` is a multiple of STRIDE. Returns 0, with `total` untouched, if float32 is not enough. */
INLINE int add_quickly(const Task *block, Type type, Mode mode, size_t count, Lanes *total) {
    const char *values = block->values, *other = block->other;
    float low[LANES], high[LANES], sum[LANES] = {0}, abs_sum[LANES] = {0}, square_sum[LANES] = {0};
    int32_t zeros[LANES] = {0};
    memcpy(low, total->low, sizeof low);
    memcpy(high, total->high, sizeof high);
    for (size_t at = 0; at < count; at += STRIDE) {
        for (size_t line = 0; line < STRIDE * SIZES[type]; line += 64) {
            PREFETCH(values + at * SIZES[type] + line);
            if (mode != MEASURE) PREFETCH(other + at * SIZES[type] + line);
        }
        KEEP_LOOP
        for (size_t lane = 0; lane < LANES; lane++) {
            float a = AT(at + lane), b = AT(at + lane + LANES);
            float c = AT(at + lane + 2 * LANES), d = AT(at + lane + 3 * LANES);
            float low_ab = LESSER(a, b), low_cd = LESSER(c, d), least = LESSER(low_ab, low_cd);
            float high_ab = GREATER(a, b), high_cd = GREATER(c, d);
            float most = GREATER(high_ab, high_cd);
            low[lane] = LESSER(low[lane], least);
            high[lane] = GREATER(high[lane], most);
            sum[lane] += (a + b) + (c + d);
            abs_sum[lane] += (fabsf(a) + fabsf(b)) + (fabsf(c) + fabsf(d));
            square_sum[lane] += a * a + b * b + c * c + d * d;
            zeros[lane] += (a == 0) + (b == 0) + (c == 0) + (d == 0);
        }
    }
    /* A NaN, an infinity and an overflow all show in the sum of squares. */
    int32_t is_broken = 0, is_nonzero = 0, is_safe = 0;
    KEEP_LOOP
    for (int lane = 0; lane < LANES; lane++) {
        is_broken |= !(square_sum[lane] <= FLT_MAX);
        is_nonzero |= abs_sum[lane] > 0;
        is_safe |= abs_sum[lane] >= SMALLEST_SAFE;
    }
    if (is_broken || (is_nonzero && !is_safe)) return 0;
    memcpy(total->low, low, sizeof low);
    memcpy(total->high, high, sizeof high);
    KEEP_LOOP
    for (int lane = 0; lane < LANES; lane++) {
        total->zeros[lane] += zeros[lane];
        total->sum[lane] += sum[lane];
        total->abs_sum[lane] += abs_sum[lane];
        total->square_sum[lane] += square_sum[lane];
    }
    return 1;
}

INLINE double deviation_at(const Task *task, Type type, Mode mode, size_t i, double mean) {
    double value = value_at(type, task->values, i);
    return (mode == SUBTRACT ? CHANGE(value, value_at(type, task->other, i)) : value) - mean;
}

/* Where the mean hides the variance in the sums, take them again around that mean. */
INLINE void add_spread(const Task *task, Type type, Mode mode, Row *row) {
    double mean = row->sum / row->count, sums[LANES] = {0}, squares[LANES] = {0};
    if (row->nan || row->posinf || row->neginf || !(fabs(mean) <= DBL_MAX)) return;
    if (row->square_sum - row->sum * mean > LEAST_SPREAD * row->square_sum) return;
    if (row->min == row->max) {
        row->sum = row->count * row->min;
        return;
    }
    size_t at = 0;
    for (; at + LANES <= task->count; at += LANES) {
        KEEP_LOOP
        for (size_t lane = 0; lane < LANES; lane++) {
            double deviation = deviation_at(task, type, mode, at + lane, mean);
            sums[lane] += deviation;
            squares[lane] += deviation * deviation;
        }
    }
    double sum = 0, square_sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane], square_sum += squares[lane];
    for (; at < task->count; at++) {
        double deviation = deviation_at(task, type, mode, at, mean);
        sum += deviation, square_sum += deviation * deviation;
    }
    row->sum = row->count * mean + sum;
    row->spread = square_sum - sum * (sum / row->count);
}

/* `type` and `mode` are the task's. As constants, they give each case a loop of its own. */
INLINE void scan_as(const Task *task, Type type, Mode mode, Row *row) {
    Lanes lanes = {0};
    for (int lane = 0; lane < LANES; lane++) lanes.high[lane] = -(lanes.low[lane] = INFINITY);
    for (size_t start = 0; start < task->count; start += BLOCK) {
        size_t count = LESSER(task->count - start, BLOCK), offset = start * SIZES[type];
        Task block = {mode, type, count, task->values + offset, task->other + offset};
        size_t quick = type == FLOAT64 ? 0 : count - count % STRIDE;
        if (quick && !add_quickly(&block, type, mode, quick, &lanes)) quick = 0;
        if (quick < count) add_exactly(&block, quick, row);
        if (mode == COPY) memmove(block.other, block.values, count * SIZES[type]);
    }
    for (int lane = 0; lane < LANES; lane++) {
        row->zeros += lanes.zeros[lane];
        row->min = LESSER(row->min, lanes.low[lane]);
        row->max = GREATER(row->max, lanes.high[lane]);
        row->sum += lanes.sum[lane];
        row->abs_sum += lanes.abs_sum[lane];
        row->square_sum += lanes.square_sum[lane];
    }
    add_spread(task, type, mode, row);
}

INLINE void scan_type(const Task *task, Type type, Row *row) {
    if (task->mode == MEASURE) scan_as(task, type, MEASURE, row);
    else if (task->mode == COPY) scan_as(task, type, COPY, row);
    else scan_as(task, type, SUBTRACT, row);
}

INLINE void scan(const Task *task, Row *row) {
    if (task->type == FLOAT32) scan_type(task, FLOAT32, row);
    else if (task->type == BFLOAT16) scan_type(task, BFLOAT16, row);
    else scan_type(task, FLOAT64, row);
}
