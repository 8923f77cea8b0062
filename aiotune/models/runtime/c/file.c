/* Maps a library's file, and verifies it. runtime/file_format.py describes the format. */
#include "internal.h"

#define FORMAT_VERSION 2
#define TRAILER_MAGIC "aiotune model"
#define TRAILER_BYTES (2 * sizeof(uint64_t) + sizeof TRAILER_MAGIC - 1)
#define DIRECTORY_MAGIC "sections"
/* A smaller file is copied. Sharing it would save little, and cost a system call in each run. */
#define SHARED_BYTES ((size_t)1 << 20)
#define BYTES_PER_READ ((size_t)1 << 30)

typedef struct {
    char magic[8];
    uint64_t version, program;
    uint64_t code_checksum, weights_checksum, program_checksum, manifest_checksum;
} directory;

typedef uint64_t word_pair __attribute__((vector_size(16), aligned(8)));

/* The checksum of file_format.py. As in Fletcher's, a running sum of sums stands in for most
 * multiplications: in each lane, `lines * sums - sums_of_sums` weighs each word by its line. */
static uint64_t checksum(const aio_file *file, size_t begin, size_t end) {
    enum { WORDS = AIO_LINE / 8, PAIRS = WORDS / 2, PREFETCH_BYTES = 2048 };
    const uint64_t *words = (const uint64_t *)(file->start + begin);
    uint64_t count = (end - begin) / sizeof *words, lines = count / WORDS, total = 0;
    word_pair sums[PAIRS] = {0}, sums_of_sums[PAIRS] = {0};
    for (uint64_t line = 0; line < lines; line++) {
        const word_pair *pairs = (const word_pair *)(words + line * WORDS);
        __builtin_prefetch((const char *)pairs + PREFETCH_BYTES);
#pragma GCC unroll 4
        for (int i = 0; i < PAIRS; i++) sums_of_sums[i] += sums[i] += pairs[i] ^ pairs[i] >> 32;
    }
    for (uint64_t i = 0; i < WORDS; i++) {
        uint64_t sum = sums[i / 2][i % 2], by_line = lines * sum - sums_of_sums[i / 2][i % 2];
        total += (2 * i + 1) * sum + 2 * WORDS * by_line;
    }
    for (uint64_t i = lines * WORDS; i < count; i++)
        total += (2 * i + 1) * (words[i] ^ words[i] >> 32);
    return total;
}

static aiotune_status refuse_file(const aio_file *file, const char *reason) {
    return aio_fail(AIOTUNE_BAD_FILE,
                    "%s is not a library that `aiotune compile` made for this machine: %s",
                    file->name, reason);
}

static aiotune_status verify(aio_file *file) {
    const char *cut = "it is cut short, stripped, or of another kind";
    const char *trailer = file->start + file->size - TRAILER_BYTES;
    uint64_t offsets[2];
    memcpy(offsets, trailer, sizeof offsets);
    uint64_t weights = offsets[0], manifest = offsets[1];
    if (memcmp(trailer + sizeof offsets, TRAILER_MAGIC, sizeof TRAILER_MAGIC - 1) ||
        manifest < sizeof(directory) || manifest > file->size || (weights | manifest) % 8)
        return refuse_file(file, cut);
    file->directory = (size_t)manifest - sizeof(directory);
    const directory *found = (const directory *)(file->start + file->directory);
    if (memcmp(found->magic, DIRECTORY_MAGIC, sizeof found->magic)) return refuse_file(file, cut);
    if (found->version > FORMAT_VERSION)
        return aio_fail(AIOTUNE_BAD_FILE, "%s was compiled by a newer aiotune. Upgrade aiotune.",
                        file->name);
    if (found->version != FORMAT_VERSION || weights > found->program || found->program % 8 ||
        found->program + sizeof(aio_header) > file->directory || found->program > file->directory)
        return refuse_file(file, cut);
    file->weights = (size_t)weights;
    file->program = (size_t)found->program;
    file->weights_checksum = found->weights_checksum;
    if (checksum(file, (size_t)manifest, file->size) != found->manifest_checksum)
        return refuse_file(file, "its manifest is damaged");
    if (checksum(file, 0, file->weights) != found->code_checksum)
        return refuse_file(file, "its code is damaged");
    if (checksum(file, file->program, file->directory) != found->program_checksum)
        return refuse_file(file, "its program is damaged");
    if (checksum(file, file->weights, file->program) != file->weights_checksum)
        return refuse_file(file, "its weights are damaged");
    return AIOTUNE_OK;
}

static bool copy_file(aio_file *file, int descriptor) {
    file->start = aio_map(file->size);
    for (size_t done = 0; file->start && done < file->size;) {
        size_t bytes = AIO_MIN_OF(file->size - done, BYTES_PER_READ);
        int64_t count = aio_read_at(descriptor, file->start + done, bytes, done);
        if (count == 0) break; /* It has been cut short, which `verify` will find. */
        if (count < 0 && errno != EINTR) return false;
        done += (size_t)AIO_MAX_OF(count, 0);
    }
    return file->start;
}

/* `aio_file_close` must follow, even after a failure. */
aiotune_status aio_file_open(aio_file *file, int descriptor, const char *name) {
    aio_file_status status;
    file->descriptor = -1;
    if (!(file->name = strdup(name)) || !aio_stat(descriptor, &status))
        return aio_cannot_read(name);
    if (!status.is_regular || status.size < (int64_t)TRAILER_BYTES)
        return refuse_file(file, "it is cut short, stripped, or of another kind");
    file->size = (size_t)status.size;
    file->modified = status.modified;
    if (file->size >= SHARED_BYTES)
        file->start = aio_map_file(descriptor, file->size, &file->descriptor);
    return file->start || copy_file(file, descriptor) ? verify(file) : aio_cannot_read(name);
}

/* A rename leaves the mapping alone. Writing into the file, as `cp` does, changes the weights. */
aiotune_status aio_file_require_unchanged(aio_file *file) {
    aio_file_status status;
    if (file->descriptor < 0 || !aio_stat(file->descriptor, &status)) return AIOTUNE_OK;
    if ((size_t)status.size == file->size) {
        if (status.modified == file->modified) return AIOTUNE_OK;
        if (checksum(file, file->weights, file->program) == file->weights_checksum) {
            file->modified = status.modified;
            return AIOTUNE_OK;
        }
    }
    return aio_fail(AIOTUNE_BAD_FILE,
                    "%s was overwritten while it was loaded. Load it again. To replace a library "
                    "that is in use, rename the new file over it.",
                    file->name);
}

void aio_file_close(aio_file *file) {
    if (file->start) aio_unmap(file->start, file->size);
    if (file->descriptor >= 0) aio_close(file->descriptor);
    free(file->name);
}
