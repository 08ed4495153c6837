/* The baseline of `mlvcd bench`: textbook rANS over the tables of codec/rans.py, without bounds checks.
 * Recording and decoding never use it. */

#include <stdint.h>

#define RANS_L (1u << 23) /* lower bound of the normalized state */

typedef struct {
    const int64_t *heads;
    const int32_t *starts;
    const uint8_t *hints;
} Tables;

static inline uint32_t put_symbol(uint8_t **out, uint32_t x, uint32_t start, uint32_t frequency, int bits) {
    for (; x >= frequency << (31 - bits); x >>= 8) *--*out = (uint8_t)x;
    return (x / frequency << bits) + x % frequency + start;
}

/* Writes backwards from `end`, and returns the stream's length. */
int64_t encode(const Tables *tables, const int32_t *indices, const int32_t *values, int64_t count, uint8_t *end) {
    const Tables t = *tables;
    uint8_t *out = end;
    uint32_t x = RANS_L;
    while (count--) {
        int64_t header = t.heads[indices[count]], escape = header & 255;
        int64_t entry = values[count] + (header >> 32);
        if (entry < 0 || entry >= escape) {
            int64_t excess = entry < 0 ? -2 * entry - 1 : 2 * (entry - escape);
            int digits = 0;
            while (excess >> 2 * digits) digits++;
            for (int position = digits; position--;) x = put_symbol(&out, x, excess >> 2 * position & 3, 1, 2);
            x = put_symbol(&out, x, digits % 3, 1, 2);
            for (; digits >= 3; digits -= 3) x = put_symbol(&out, x, 3, 1, 2);
            entry = escape;
        }
        const int32_t *start = t.starts + (header >> 8 & 0xFFFFFF) + entry;
        x = put_symbol(&out, x, start[0], start[1] - start[0], 16);
    }
    for (int shift = 24; shift >= 0; shift -= 8) *--out = (uint8_t)(x >> shift);
    return end - out;
}

static inline uint32_t renormalize(const uint8_t **in, uint32_t x) {
    while (x < RANS_L) x = x << 8 | *(*in)++;
    return x;
}

void decode(const Tables *tables, const int32_t *indices, int32_t *values, int64_t count, const uint8_t *in) {
    const Tables t = *tables;
    uint32_t x = in[0] | in[1] << 8 | in[2] << 16 | (uint32_t)in[3] << 24;
    in += 4;
    for (int64_t i = 0; i < count; i++) {
        int32_t table = indices[i], slot = x & 0xFFFF;
        int64_t header = t.heads[table];
        const int32_t *starts = t.starts + (header >> 8 & 0xFFFFFF);
        int64_t entry = t.hints[table * 64 + (slot >> 10)];
        while (starts[entry + 1] <= slot) entry++;
        x = renormalize(&in, (starts[entry + 1] - starts[entry]) * (x >> 16) + slot - starts[entry]);
        if (entry == (header & 255)) {
            int digits = 0, digit;
            int64_t excess = 0;
            do {
                digits += digit = x & 3;
                x = renormalize(&in, x >> 2);
            } while (digit == 3);
            for (int position = 0; position < digits; position++) {
                excess |= (int64_t)(x & 3) << 2 * position;
                x = renormalize(&in, x >> 2);
            }
            entry = excess & 1 ? -(excess + 1) / 2 : entry + excess / 2;
        }
        values[i] = (int32_t)(entry - (header >> 32));
    }
}
