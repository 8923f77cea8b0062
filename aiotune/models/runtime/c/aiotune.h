/* The C interface of a model that `aiotune compile` has built.
 *
 * Every such library exports these functions. Any number of threads may use one model at once.
 * A function that fails returns a status other than AIOTUNE_OK, and `aiotune_error` says why.
 */
#ifndef AIOTUNE_H
#define AIOTUNE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef AIOTUNE_API
#ifdef _WIN32
#define AIOTUNE_API
#else
#define AIOTUNE_API __attribute__((visibility("default")))
#endif
#endif

typedef enum {
    AIOTUNE_OK = 0,
    AIOTUNE_BAD_INPUT = 1,       /* A shape or an index is wrong. The model goes on working. */
    AIOTUNE_NO_MEMORY = 2,       /* The model goes on working. */
    AIOTUNE_BAD_FILE = 3,        /* The file is missing, damaged, overwritten or too new. */
    AIOTUNE_UNSUPPORTED_CPU = 4, /* This CPU lacks instructions that the kernels use. */
    AIOTUNE_FALLBACK_FAILED = 5, /* A part needs ONNX Runtime, and no callback ran it. */
} aiotune_status;

typedef struct aiotune_model aiotune_model;

/* An input or an output, as the model declares it. It lives as long as the model. */
typedef struct {
    const char *name;
    const char *dtype; /* NumPy's name, such as "float32". */
    size_t element_size;
    int64_t rank;                  /* -1 if only ONNX Runtime knows the shape. */
    const int64_t *shape;          /* -1 for a size that is open. */
    const char *const *size_names; /* Each size as text, such as "batch" or "384". */
} aiotune_port;

/* An array in C order, aligned to its elements. Alignment to 64 bytes is faster. */
typedef struct {
    void *data;
    const int64_t *shape;
    size_t rank;
} aiotune_tensor;

typedef struct {
    const char *task; /* NULL if the step was left out, as its output is empty. */
    double seconds;
} aiotune_timing;

/* A value that a step has just computed. Its strides are in elements. */
typedef struct {
    const char *name;
    const char *dtype;
    aiotune_tensor tensor;
    const int64_t *strides;
} aiotune_value;

/* Zero in any field asks for the default. */
typedef struct {
    size_t threads;          /* The most that this call uses, the caller included. */
    aiotune_timing *timings; /* Filled with `aiotune_step_count` entries. */
    /* Runs the numbered part that has no kernels, fills its outputs, and returns 0. */
    int (*fallback)(void *context, size_t piece, const aiotune_tensor *inputs,
                    const aiotune_tensor *outputs);
    /* Sees each named value, which is valid only until it returns. */
    void (*trace)(void *context, const aiotune_value *value);
    void *context;
    size_t choice; /* Which set of kernels to run, where the compiler is comparing several. */
} aiotune_options;

/* Verifies a library's checksums and maps its weights. NULL stands for the library that holds this
 * function. A program that links several libraries gives each one's path, which on Windows is
 * in UTF-8. */
AIOTUNE_API aiotune_status aiotune_open(const char *path, aiotune_model **model);

/* The same, for an open file of the library that holds this function. The caller still owns the
 * descriptor, which on Windows is `HandleToLong` of a HANDLE. `name` is for messages. */
AIOTUNE_API aiotune_status aiotune_open_descriptor(int descriptor, const char *name,
                                                   aiotune_model **model);

/* No call of the model may be under way. NULL is allowed. */
AIOTUNE_API void aiotune_close(aiotune_model *model);

/* Each gives an array, and stores its length in `count`. */
AIOTUNE_API const aiotune_port *aiotune_inputs(const aiotune_model *model, size_t *count);
AIOTUNE_API const aiotune_port *aiotune_outputs(const aiotune_model *model, size_t *count);

AIOTUNE_API size_t aiotune_step_count(const aiotune_model *model);

/* Checks the inputs' shapes, and stores the sizes of all outputs, one output after another. The
 * inputs' data is read only by a model that skips padding, which counts its mask. */
AIOTUNE_API aiotune_status aiotune_output_shapes(aiotune_model *model, const aiotune_tensor *inputs,
                                                 int64_t *sizes);

/* Reads the inputs where they are, and writes into the outputs, which must overlap nothing.
 * `options` may be NULL. After a failure, the outputs hold no meaningful values. */
AIOTUNE_API aiotune_status aiotune_run(aiotune_model *model, const aiotune_tensor *inputs,
                                       const aiotune_tensor *outputs,
                                       const aiotune_options *options);

/* Why this thread's last failed call failed, in UTF-8. */
AIOTUNE_API const char *aiotune_error(void);

#ifdef __cplusplus
}
#endif

#endif
