/* The arithmetic of the kernel, in plain C that compilers turn into vector instructions.
 *
 * Values are summed in float32 a block at a time, and the blocks in float64, so the error does
 * not grow with the size. A block that float32 cannot sum is redone in float64.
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
#else
#define INLINE static inline
#define KEEP_LOOP
#endif

#define LANES 8
#define STRIDE (4 * LANES)
#define BLOCK (32 * STRIDE)
#define SMALLEST_SAFE 1e-15f /* a block of smaller values loses its squares to underflow */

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
    double count, nan, posinf, neginf, zeros, min, max, sum, abs_sum, square_sum;
} Row;

#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))
/* An infinity that stays as it was has not changed. */
#define CHANGE(now, before) ((now) == (before) ? 0 : (now) - (before))

INLINE float from_bfloat16(const char *values, size_t i) {
    uint32_t bits = (uint32_t)((const uint16_t *)values)[i] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE double value_at(Type type, const char *values, size_t i) {
    if (type == FLOAT32) return ((const float *)values)[i];
    if (type == BFLOAT16) return from_bfloat16(values, i);
    return ((const double *)values)[i];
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

/* `count` is a multiple of STRIDE. Returns 0, with `row` untouched, if float32 is not enough. */
INLINE int add_quickly(const float *values, size_t count, Row *row) {
    float low[LANES], high[LANES], sum[LANES] = {0}, abs_sum[LANES] = {0}, square_sum[LANES] = {0};
    int32_t zeros[LANES] = {0};
    for (int lane = 0; lane < LANES; lane++) low[lane] = high[lane] = values[lane];
    for (const float *at = values; at < values + count; at += STRIDE) {
        KEEP_LOOP
        for (int lane = 0; lane < LANES; lane++) {
            float a = at[lane], b = at[lane + LANES];
            float c = at[lane + 2 * LANES], d = at[lane + 3 * LANES];
            float low_ab = LESSER(a, b), low_cd = LESSER(c, d), least = LESSER(low_ab, low_cd);
            float high_ab = GREATER(a, b), high_cd = GREATER(c, d);
            float most = GREATER(high_ab, high_cd);
            low[lane] = LESSER(low[lane], least);
            high[lane] = GREATER(high[lane], most);
            sum[lane] += (a + b) + (c + d);
            abs_sum[lane] += (fabsf(a) + fabsf(b)) + (fabsf(c) + fabsf(d));
            square_sum[lane] += (a * a + b * b) + (c * c + d * d);
            zeros[lane] += (a == 0) + (b == 0) + (c == 0) + (d == 0);
        }
    }
    Row total = *row;
    float largest = 0;
    for (int lane = 0; lane < LANES; lane++) {
        total.zeros += zeros[lane];
        total.min = LESSER(total.min, low[lane]);
        total.max = GREATER(total.max, high[lane]);
        total.sum += sum[lane];
        total.abs_sum += abs_sum[lane];
        total.square_sum += square_sum[lane];
        largest = GREATER(largest, abs_sum[lane]);
    }
    /* A NaN, an infinity and an overflow all show in the sum of squares. */
    if (!(total.square_sum <= DBL_MAX) || (largest > 0 && largest < SMALLEST_SAFE)) return 0;
    *row = total;
    return 1;
}

/* The first `count` values of a block as float32, in `scratch` unless they already are. */
INLINE const float *as_floats(const Task *block, size_t count, float *scratch) {
    const char *values = block->values, *other = block->other;
    if (block->type == FLOAT32 && block->mode != SUBTRACT) return (const float *)values;
    if (block->type == FLOAT32) {
        const float *now = (const float *)values, *before = (const float *)other;
        for (size_t i = 0; i < count; i++) scratch[i] = now[i] - before[i];
    } else if (block->mode == SUBTRACT) {
        for (size_t i = 0; i < count; i++)
            scratch[i] = from_bfloat16(values, i) - from_bfloat16(other, i);
    } else {
        for (size_t i = 0; i < count; i++) scratch[i] = from_bfloat16(values, i);
    }
    return scratch;
}

INLINE void scan(const Task *task, Row *row) {
    float scratch[BLOCK];
    size_t size = SIZES[task->type];
    for (size_t start = 0; start < task->count; start += BLOCK) {
        size_t count = LESSER(task->count - start, BLOCK);
        size_t offset = start * size;
        Task block = {task->mode, task->type, count, task->values + offset, task->other + offset};
        size_t quick = task->type == FLOAT64 ? 0 : count - count % STRIDE;
        if (quick && !add_quickly(as_floats(&block, quick, scratch), quick, row)) quick = 0;
        add_exactly(&block, quick, row);
        if (task->mode == COPY) memmove(block.other, block.values, count * size);
    }
}
