/* The tables of a program, as backend/program_tables.py writes them. Every field is an int64.
 *
 * A `text` is an offset into the strings. A `size` is the index of a node, and nodes are evaluated
 * in order once the inputs' shapes are known. A `list` is a run of the words.
 */
#ifndef AIO_PROGRAM_H
#define AIO_PROGRAM_H

#include <stdint.h>

typedef int64_t aio_text, aio_size;

typedef struct {
    int64_t start, count;
} aio_list;

enum { AIO_CONSTANT, AIO_AXIS, AIO_COUNT, AIO_ADD, AIO_MULTIPLY, AIO_DIVIDE, AIO_MIN, AIO_MAX };

/* A constant is `left`. An axis is `right` of the input `left`. A count is of the elements of the
 * input `left` that are not zero. The others have two earlier nodes as operands. */
typedef struct {
    int64_t op, left, right;
} aio_node;

typedef struct {
    aio_size left, right;
    int64_t is_equality; /* Otherwise `left` is at most `right`. */
    aio_text reason;
    aio_list inputs; /* Those that gave the sizes. */
} aio_check;

typedef struct {
    aio_text name, dtype;
    int64_t element_size, rank;
    aio_list shape;      /* Of sizes. */
    aio_list size_names; /* Of texts. */
} aio_port;

enum { AIO_INPUT, AIO_OUTPUT, AIO_WEIGHTS, AIO_PLANNED, AIO_ABSENT };

/* Planned buffers come after all those that they lie above. */
typedef struct {
    int64_t kind;
    int64_t place; /* The index of an input or an output, or an offset into the weights. */
    aio_size bytes;
    aio_list above; /* Of buffers. */
} aio_buffer;

typedef struct {
    int64_t kernel;
    aio_text task;
    aio_list extents; /* Of plain numbers. It runs at exactly these, whatever the trees say. */
} aio_variant;

#define AIO_MAX_VARIANTS 16

enum { AIO_PRODUCT, AIO_REMAINDER, AIO_PADDING, AIO_LEAF };

/* A split in a dispatcher's tree (records/dispatch_rule.py), stored among the words. A leaf is
 * AIO_LEAF, and then a penalty for each variant. */
typedef struct {
    int64_t feature;
    int64_t extents; /* A bit for each of the step's extents that the feature reads. */
    int64_t tile;
    int64_t threshold; /* The bits of a double. */
    int64_t low, high; /* Offsets into the words. */
} aio_split;

typedef struct {
    int64_t piece; /* -1 for a kernel. */
    aio_text name; /* Of the value that a kernel computes, or of a piece's nodes. */
    aio_list arrays; /* Of buffers. The outputs are last. */
    int64_t output_count;
    aio_list sizes; /* A kernel's symbols, or the shapes of a piece's arrays, one after another. */
    aio_list ranks; /* Of a piece's arrays. */
    aio_size elements;
    aio_list extents;  /* Of sizes. */
    aio_list variants; /* A run of the variants. */
    aio_list trees;    /* Of offsets into the words. */
    aio_list inputs;   /* Those of the model that a faulty index may come from. */
    aio_text shown_dtype;
    aio_size shown_offset; /* In bytes. -1 if the step has no value to show. */
    aio_list shown;        /* Of sizes: the value's shape, then its strides. */
} aio_step;

/* Each table's start is in bytes from the header. There are `step_count` steps for each choice. */
typedef struct {
    aio_text identity, target;
    aio_list features; /* Of texts. */
    int64_t threads, step_count, choice_count;
    aio_list nodes, checks, inputs, outputs, buffers, variants, steps, words, strings;
} aio_header;

#endif
