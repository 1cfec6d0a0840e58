// The kernel of native.py. Blocks of rows are added in order, so threads do not change the bytes.
#include <math.h>
#include <stdint.h>
#include <string.h>

static inline float widen(uint16_t bfloat) {
    union { uint32_t bits; float value; } wide = {(uint32_t)bfloat << 16};
    return wide.value;
}

// A NaN is lost from the top, and stays in the sum.
static inline void add(float size, float square, float *top, float *sum) {
    *top = size > *top ? size : *top;
    *sum += square;
}

void accumulate(int64_t tokens, int64_t width, int64_t stride, int64_t itemsize, int64_t rows,
                int64_t threads, const void *x, const uint8_t *first, float *blocks,
                float *later_top, float *later_sum, float *first_top, float *first_sum) {
    const uint16_t *narrow = x;
    const float *wide = x;
    int64_t count = (tokens + rows - 1) / rows;
#pragma omp parallel for if (count > 1) num_threads(threads)
    for (int64_t b = 0; b < count; b++) {
        float *block = memset(blocks + b * 4 * width, 0, 4 * width * sizeof(float));
        for (int64_t t = b * rows; t < (b + 1) * rows && t < tokens; t++) {
            float *top = block + (first[t] ? 2 * width : 0), *sum = top + width;
#pragma omp simd
            for (int64_t c = 0; c < width; c++) {
                float value = itemsize == 2 ? widen(narrow[t * stride + c]) : wide[t * stride + c];
                add(fabsf(value), value * value, top + c, sum + c);
            }
        }
    }
    for (float *block = blocks; block < blocks + count * 4 * width; block += 4 * width) {
#pragma omp simd
        for (int64_t c = 0; c < width; c++) {
            add(block[c], block[width + c], later_top + c, later_sum + c);
            add(block[2 * width + c], block[3 * width + c], first_top + c, first_sum + c);
        }
    }
}
