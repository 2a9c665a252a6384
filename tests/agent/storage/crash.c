/* Preloaded, it kills the process at a chosen change to a file. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

int changes_left; /* 0 never kills */

static int is_fatal(void) { return changes_left && !--changes_left; }

ssize_t pwrite64(int file, const void *data, size_t size, off64_t offset) {
    if (is_fatal())
        raise(SIGKILL);
    return syscall(SYS_pwrite64, file, data, size, offset);
}

int ftruncate64(int file, off64_t size) {
    if (is_fatal())
        raise(SIGKILL);
    return syscall(SYS_ftruncate, file, size);
}

int unlink(const char *path) {
    if (is_fatal())
        raise(SIGKILL);
    return unlinkat(AT_FDCWD, path, 0);
}

/* What a killed process wrote stays in the kernel's cache, so waiting for the disk would only slow the test. */
int fsync(int file) { return 0; }
int fdatasync(int file) { return 0; }
