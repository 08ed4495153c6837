/* A fake of Rockchip's librknnrt.so. It keeps the binary interface, the memory and the NPU's layout, and
 * rejects what the real one would mishandle. The graph is computed by fake_npu.py, over $FAKE_NPU_SOCKET.
 *
 * Memory is cached, as the rknpu driver's is: the CPU and the NPU have separate views. A sync to the device writes
 * dirty bytes back, and a sync from it only invalidates, which discards them (rknpu_gem_sync_ioctl).
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { FAILED = -1, NO_DEVICE = -3, BAD_PARAMETER = -5, BAD_INPUT = -8, BAD_OUTPUT = -9, CRASH = -99 };
enum { NCHW, NHWC, NC1HWC2 };
enum { FLOAT32, FLOAT16 };
enum { LANES = 8, MAX_TENSORS = 32 };
enum { PRIORITY_MASK = 3, DISABLE_INPUT_SYNC = 0x4000, DISABLE_OUTPUT_SYNC = 0x8000 };
enum { TO_DEVICE = 1, FROM_DEVICE = 2 };

const char BANNER[] = "librknnrt version: 2.5.0 (fake)";

typedef struct {
    uint32_t index, rank, dims[16];
    char name[256];
    uint32_t elements, size;
    int32_t format, type, quantisation;
    int8_t fraction_length;
    int32_t zero_point;
    float scale;
    uint32_t width_stride, size_with_stride;
    uint8_t pass_through;
    uint32_t height_stride;
} Attribute;

typedef struct {
    void *address;
    uint64_t physical;
    int32_t fd, offset;
    uint32_t size, flags;
    void *owner;
} Memory;

typedef struct { uint32_t index; void *buffer; uint32_t size; uint8_t pass_through; int32_t type, format; } Input;
typedef struct { uint8_t want_float, preallocated; uint32_t index; void *buffer; uint32_t size; } Output;

_Static_assert(sizeof(Attribute) == 376 && sizeof(Memory) == 40, "the vendor's sizes");

typedef struct { char name[64]; uint32_t channels, rows, columns, format; } Tensor;

typedef struct {
    int socket;
    uint32_t inputs, outputs, core_mask, allocations, synced_bytes, flags;
    Tensor tensors[MAX_TENSORS];
    Memory *bound[MAX_TENSORS];
    Memory *internal[MAX_TENSORS]; /* for callers that bind nothing */
} Context;

static int send_all(Context *c, const void *data, size_t size) {
    for (ssize_t n; size; data = (const char *)data + n, size -= n)
        if ((n = send(c->socket, data, size, MSG_NOSIGNAL)) <= 0) return FAILED;
    return 0;
}

static int receive_all(Context *c, void *data, size_t size) {
    for (ssize_t n; size; data = (char *)data + n, size -= n)
        if ((n = read(c->socket, data, size)) <= 0) return FAILED;
    return 0;
}

static int log_error(int code, const char *cause) {
    printf("E RKNN: %s\n", cause);
    fflush(stdout);
    return code;
}

static uint32_t get_pixel_count(const Tensor *t) { return t->rows * t->columns; }
static uint32_t get_plane_size(const Tensor *t) { return get_pixel_count(t) == 1 ? 1 : (get_pixel_count(t) + 3) / 4 * 4; }
static uint32_t get_native_bytes(const Tensor *t) { return 2 * t->channels * get_plane_size(t); }

static size_t get_native_index(const Tensor *t, uint32_t channel, uint32_t pixel) {
    return ((size_t)(channel / LANES) * get_plane_size(t) + pixel) * LANES + channel % LANES;
}

/* `address` is the CPU's view. It is followed by that view as of the last sync, and by the NPU's view. */
static uint8_t *get_clean_view(const Memory *memory) { return (uint8_t *)memory->address + memory->size; }
static uint8_t *get_device_view(const Memory *memory) { return get_clean_view(memory) + memory->size; }

static void write_back_dirty_bytes(Memory *memory) {
    uint8_t *cached = memory->address, *clean = get_clean_view(memory), *device = get_device_view(memory);
    if (!memcmp(cached, clean, memory->size)) return;
    for (uint32_t start = 0; start < memory->size; start += 64) {
        uint32_t length = memory->size - start < 64 ? memory->size - start : 64; /* one cache line */
        if (memcmp(cached + start, clean + start, length)) memcpy(device + start, cached + start, length);
    }
    memcpy(clean, cached, memory->size);
}

int rknn_mem_sync(Context *c, Memory *memory, int32_t mode) {
    if (memory->owner != c || mode < 1 || mode > 3) return log_error(BAD_PARAMETER, "cannot sync this memory");
    if (mode & TO_DEVICE) write_back_dirty_bytes(memory);
    if (mode & FROM_DEVICE) {
        memcpy(memory->address, get_device_view(memory), memory->size);
        memcpy(get_clean_view(memory), memory->address, memory->size);
    }
    c->synced_bytes += memory->size;
    return 0;
}

Memory *rknn_create_mem(Context *c, uint32_t size) {
    Memory *memory = malloc(sizeof *memory);
    *memory = (Memory){.address = malloc(3ul * size), .physical = ++c->allocations, .size = size, .owner = c};
    memset(memory->address, 0xff, 3ul * size); /* NaN */
    return memory;
}

int rknn_destroy_mem(Context *c, Memory *memory) {
    if (memory->owner != c) return log_error(BAD_PARAMETER, "the memory is another context's");
    free(memory->address);
    free(memory);
    return 0;
}

int rknn_init(Context **result, const void *model, uint32_t size, uint32_t flags, void *extension) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int32_t status = NO_DEVICE;
    if (flags & ~(PRIORITY_MASK | DISABLE_INPUT_SYNC | DISABLE_OUTPUT_SYNC) || !size)
        return log_error(BAD_PARAMETER, "only a model in memory, a priority and the sync flags are supported");
    strncpy(address.sun_path, getenv("FAKE_NPU_SOCKET") ?: "", sizeof address.sun_path - 1);
    Context *c = calloc(1, sizeof *c);
    c->flags = flags;
    c->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(c->socket, (struct sockaddr *)&address, sizeof address) || send_all(c, &size, 4) ||
        send_all(c, model, size) || receive_all(c, &status, 4) || status) {
        close(c->socket);
        free(c);
        return log_error(status, "cannot start");
    }
    receive_all(c, &c->inputs, 4);
    receive_all(c, &c->outputs, 4);
    receive_all(c, c->tensors, (c->inputs + c->outputs) * sizeof(Tensor));
    *result = c;
    dprintf(1, "I RKNN: started\n");
    return 0;
}

int rknn_destroy(Context *c) {
    for (int i = 0; i < MAX_TENSORS; i++)
        if (c->internal[i]) rknn_destroy_mem(c, c->internal[i]);
    close(c->socket);
    free(c);
    return 0;
}

int rknn_set_core_mask(Context *c, int32_t mask) {
    if (mask < 0 || (mask > 4 && mask != 7)) return log_error(BAD_PARAMETER, "no such cores");
    c->core_mask = mask;
    return 0;
}

static int query_attribute(Context *c, int is_output, int native, Attribute *a) {
    uint32_t index = a->index;
    if (index >= (is_output ? c->outputs : c->inputs)) return log_error(BAD_PARAMETER, "no such tensor");
    const Tensor *t = &c->tensors[index + is_output * c->inputs];
    if (native)
        *a = (Attribute){index, 5, {1, t->channels / LANES, t->rows, t->columns, LANES}, .format = t->format};
    else if (is_output)
        *a = (Attribute){index, 4, {1, t->channels, t->rows, t->columns}, .format = NCHW};
    else
        *a = (Attribute){index, 4, {1, t->rows, t->columns, t->channels}, .format = NHWC};
    strcpy(a->name, t->name);
    a->type = FLOAT16;
    a->scale = 1;
    a->elements = t->channels * get_pixel_count(t);
    a->size = 2 * a->elements;
    a->size_with_stride = native ? get_native_bytes(t) : a->size;
    return 0;
}

int rknn_query(Context *c, int32_t query, void *reply, uint32_t size) {
    if (query == 0 && size == 8) {
        memcpy(reply, &c->inputs, 8);
    } else if (query == 5 && size == 512) {
        strcpy(reply, BANNER + strlen("librknnrt version: "));
        strcpy((char *)reply + 256, "0.9.8");
    } else if ((query == 1 || query == 2 || query == 8 || query == 9) && size == sizeof(Attribute)) {
        return query_attribute(c, query == 2 || query == 9, query >= 8, reply);
    } else {
        return BAD_PARAMETER;
    }
    return 0;
}

int rknn_set_io_mem(Context *c, Memory *memory, const Attribute *a) {
    for (uint32_t i = 0; i < c->inputs + c->outputs; i++) {
        const Tensor *t = &c->tensors[i];
        if (strcmp(t->name, a->name)) continue;
        if (memory->owner != c) return log_error(BAD_PARAMETER, "the memory is another context's");
        if (memory->size != get_native_bytes(t)) return log_error(BAD_PARAMETER, "the memory has the wrong size");
        if (a->format != NC1HWC2 || a->type != FLOAT16 || (i < c->inputs && !a->pass_through))
            return log_error(BAD_PARAMETER, "the memory would have to be converted");
        c->bound[i] = memory;
        return 0;
    }
    return log_error(BAD_PARAMETER, "no such tensor");
}

/* rknn-toolkit-lite2 looks this up. */
int rknn_set_input_shapes(void) { return log_error(BAD_PARAMETER, "the shapes are fixed"); }

static _Float16 *get_internal_memory(Context *c, uint32_t i) {
    if (!c->internal[i]) c->internal[i] = rknn_create_mem(c, get_native_bytes(&c->tensors[i]));
    return (c->bound[i] = c->internal[i])->address;
}

int rknn_inputs_set(Context *c, uint32_t count, const Input *inputs) {
    if (count != c->inputs) return log_error(BAD_INPUT, "the number of inputs is wrong");
    for (const Input *in = inputs; in < inputs + count; in++) {
        const Tensor *t = &c->tensors[in->index];
        if (in->pass_through || in->format != NHWC || in->type > FLOAT16 ||
            in->size != t->channels * get_pixel_count(t) * (in->type == FLOAT32 ? 4 : 2))
            return log_error(BAD_INPUT, "an input has the wrong size or layout");
        _Float16 *native = get_internal_memory(c, in->index);
        for (size_t pixel = 0, offset = 0; pixel < get_pixel_count(t); pixel++)
            for (uint32_t channel = 0; channel < t->channels; channel++, offset++)
                native[get_native_index(t, channel, pixel)] =
                    in->type == FLOAT32 ? (_Float16)((float *)in->buffer)[offset] : ((_Float16 *)in->buffer)[offset];
    }
    for (uint32_t i = 0; i < c->outputs; i++) get_internal_memory(c, c->inputs + i);
    return 0;
}

/* A job is the core mask, the allocations and synced bytes so far, each tensor's memory by number, and the inputs.
 * The reply is a status, and for each output a length, which is 0 if the job never wrote it, and its bytes. */
int rknn_run(Context *c, void *extension) {
    uint32_t count = c->inputs + c->outputs, length;
    int32_t status = FAILED;
    for (uint32_t i = 0; i < count; i++) {
        if (!c->bound[i]) return log_error(i < c->inputs ? BAD_INPUT : BAD_OUTPUT, "a tensor has no memory");
        for (uint32_t j = 0; j < i; j++)
            if (i >= c->inputs && c->bound[i]->address == c->bound[j]->address)
                return log_error(BAD_OUTPUT, "an output shares its memory with another tensor");
    }
    for (uint32_t i = 0; i < c->inputs && !(c->flags & DISABLE_INPUT_SYNC); i++) rknn_mem_sync(c, c->bound[i], TO_DEVICE);
    send_all(c, &c->core_mask, 12);
    for (uint32_t i = 0; i < count; i++) send_all(c, &c->bound[i]->physical, 8);
    for (uint32_t i = 0; i < c->inputs; i++) send_all(c, get_device_view(c->bound[i]), c->bound[i]->size);
    receive_all(c, &status, 4);
    if (status == CRASH) abort();
    for (uint32_t i = c->inputs; i < count; i++) {
        if (receive_all(c, &length, 4) || receive_all(c, get_device_view(c->bound[i]), length)) return FAILED;
        write_back_dirty_bytes(c->bound[i]); /* the cache may evict them at any time, over the job's result */
        if (!(c->flags & DISABLE_OUTPUT_SYNC)) rknn_mem_sync(c, c->bound[i], FROM_DEVICE);
    }
    return status ? log_error(status, "failed to submit") : 0;
}

int rknn_outputs_get(Context *c, uint32_t count, Output *outputs, void *extension) {
    if (count != c->outputs) return log_error(BAD_OUTPUT, "the number of outputs is wrong");
    for (uint32_t i = 0; i < count; i++) {
        const Tensor *t = &c->tensors[c->inputs + i];
        const _Float16 *native = get_internal_memory(c, c->inputs + i);
        if (!outputs[i].want_float) return log_error(BAD_OUTPUT, "only float32 is supported");
        outputs[i].size = 4 * t->channels * get_pixel_count(t);
        if (!outputs[i].preallocated) outputs[i].buffer = malloc(outputs[i].size);
        float *next = outputs[i].buffer;
        for (uint32_t channel = 0; channel < t->channels; channel++)
            for (uint32_t pixel = 0; pixel < get_pixel_count(t); pixel++) *next++ = native[get_native_index(t, channel, pixel)];
    }
    return 0;
}

int rknn_outputs_release(Context *c, uint32_t count, Output *outputs) {
    for (uint32_t i = 0; i < count && i < c->outputs; i++)
        if (!outputs[i].preallocated) free(outputs[i].buffer);
    return 0;
}
