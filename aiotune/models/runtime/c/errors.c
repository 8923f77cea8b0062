/* The text of each thread's last error. */
#include "internal.h"

static void append_formatted(const char *format, va_list arguments) {
    char *message = aio_message();
    size_t used = strlen(message);
    vsnprintf(message + used, AIO_MESSAGE_BYTES - used, format, arguments);
}

const char *aiotune_error(void) { return aio_message(); }

aiotune_status aio_fail(aiotune_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    aio_message()[0] = '\0';
    append_formatted(format, arguments);
    va_end(arguments);
    return status;
}

void aio_append(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append_formatted(format, arguments);
    va_end(arguments);
}

void aio_append_shape(const int64_t *shape, size_t rank) {
    aio_append("[");
    for (size_t axis = 0; axis < rank; axis++)
        aio_append("%s%" PRId64, axis ? ", " : "", shape[axis]);
    aio_append("]");
}

/* Appends, for example, "input 'a' of shape [2] and input 'b' of shape [3]". */
void aio_append_inputs(const aiotune_model *model, const aiotune_tensor *inputs, aio_list which) {
    for (int64_t i = 0; i < which.count; i++) {
        int64_t input = model->words[which.start + i];
        const char *separator = i == 0 ? "" : i + 1 < which.count ? ", " : " and ";
        aio_append("%sinput '%s'", separator, model->ports[input].name);
        if (model->ports[input].rank >= 0) {
            aio_append(" of shape ");
            aio_append_shape(inputs[input].shape, inputs[input].rank);
        }
    }
}

aiotune_status aio_cannot_read(const char *name) {
    return aio_fail(errno == ENOMEM ? AIOTUNE_NO_MEMORY : AIOTUNE_BAD_FILE, "Cannot read %s: %s.",
                    name, strerror(errno));
}

/* The caller ends the sentence. */
aiotune_status aio_fail_with_fault(const aio_fault *fault) {
    if (fault->code == AIO_INDEX_FAULT)
        return aio_fail(AIOTUNE_BAD_INPUT,
                        "The index %" PRId64 " is out of range for an axis of size %" PRId64,
                        fault->value, fault->bound);
    if (fault->code == AIO_DIVISION_FAULT)
        return aio_fail(AIOTUNE_BAD_INPUT, "An integer is divided by zero");
    return aio_fail(AIOTUNE_BAD_INPUT, "A kernel failed with the code %" PRId64, fault->code);
}
