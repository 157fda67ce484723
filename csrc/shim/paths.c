/* The C library's calls that take a path, led into the private copy of /dev, /proc and /sys.
 *
 * $PUMICE_SHIM lists the copied trees, with spaces between. What follows ROOT in each is the path
 * that it stands for.
 */
#include "shim.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>
#include <unistd.h>

enum { DRM_MAJOR = 226, ACCEL_MAJOR = 261, NODE_MODE = S_IFCHR | 0666, LONGEST_PATH = 512 };

static const char *trees;

/* A program may clear its environment later, and another library's constructor may come first. */
__attribute__((constructor)) static void read_environment(void) {
    if (!trees) trees = getenv("PUMICE_SHIM");
}

/* Returns `room`, filled with the copy's path, or else `path`. */
static const char *redirect(const char *path, char room[LONGEST_PATH]) {
    if (!path || path[0] != '/') return path;
    read_environment();
    for (const char *tree = trees, *root; tree && (root = strstr(tree, ROOT "/"));) {
        const char *real = root + strlen(ROOT);
        size_t before = (size_t)(real - tree), length = strcspn(real, " ");
        bool inside = !strncmp(path, real, length) && (!path[length] || path[length] == '/');
        if (inside && before + strlen(path) < LONGEST_PATH) {
            strcpy(mempcpy(room, tree, before), path);
            return room;
        }
        tree = real[length] ? real + length + 1 : NULL;
    }
    return path;
}

#define REDIRECTED(path) redirect(path, (char[LONGEST_PATH]){0})

static int open_at(int folder, const char *path, int flags, mode_t mode) {
    const char *target = REDIRECTED(path);
    int result = NEXT(openat)(folder, target, flags, mode);
    /* A socket refuses to be opened as a file. */
    return result < 0 && errno == ENXIO && target != path ? open_device(target, flags) : result;
}

#define MODE_AFTER(flags)                                                                          \
    ({                                                                                             \
        va_list rest;                                                                              \
        va_start(rest, flags);                                                                     \
        bool given = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;                          \
        mode_t mode = given ? va_arg(rest, mode_t) : 0;                                            \
        va_end(rest);                                                                              \
        mode;                                                                                      \
    })

static FILE *open_stream(const char *path, const char *mode) {
    const char *target = REDIRECTED(path);
    FILE *stream = NEXT(fopen)(target, mode);
    if (stream || errno != ENXIO || target == path) return stream;
    int device = open_device(target, strchr(mode, 'e') ? O_CLOEXEC : 0);
    return device < 0 ? NULL : fdopen(device, mode);
}

/* The device number of what the kernel calls a socket, or 0 if it really is one. */
static dev_t node_number(int descriptor, const char *path, const char *target) {
    struct sockaddr_un peer;
    if (target == path) {
        if ((path && *path) || !is_device(descriptor, &peer)) return 0;
        path = peer.sun_path;
    }
    const char *name = strrchr(path, '/') + 1;
    unsigned minor = (unsigned)atoi(name + strcspn(name, "0123456789"));
    return makedev(strncmp(name, "accel", strlen("accel")) ? DRM_MAJOR : ACCEL_MAJOR, minor);
}

/* On 64-bit Linux, every flavour of struct stat is the kernel's. */
static int stat_at(int folder, const char *path, void *out, int flags) {
    const char *target = REDIRECTED(path);
    struct stat *status = out;
    if (syscall(SYS_newfstatat, folder, target, status, flags)) return -1;
    if (S_ISSOCK(status->st_mode) && (status->st_rdev = node_number(folder, path, target)))
        status->st_mode = NODE_MODE;
    return 0;
}

static int stat_open(int descriptor, void *out) {
    return descriptor < 0 ? (errno = EBADF, -1) : stat_at(descriptor, "", out, AT_EMPTY_PATH);
}

PM_EXPORT int statx(int folder, const char *path, int flags, unsigned mask, struct statx *status) {
    const char *target = REDIRECTED(path);
    if (NEXT(statx)(folder, target, flags, mask, status)) return -1;
    dev_t number = S_ISSOCK(status->stx_mode) ? node_number(folder, path, target) : 0;
    if (number) {
        status->stx_mode = NODE_MODE;
        status->stx_rdev_major = major(number);
        status->stx_rdev_minor = minor(number);
    }
    return 0;
}

static void *glob_open(const char *path) { return opendir(path); }
static void glob_close(void *folder) { closedir(folder); }

/* Each call exists with and without "64". Fortified programs call those ending in _2, and programs
 * built before glibc 2.33 those with an x. The library's glob must be handed this file's calls. */
#define FAMILY(_64)                                                                                \
    PM_EXPORT int open##_64(const char *path, int flags, ...) {                                    \
        return open_at(AT_FDCWD, path, flags, MODE_AFTER(flags));                                  \
    }                                                                                              \
    PM_EXPORT int openat##_64(int folder, const char *path, int flags, ...) {                      \
        return open_at(folder, path, flags, MODE_AFTER(flags));                                    \
    }                                                                                              \
    PM_EXPORT int __open##_64##_2(const char *path, int flags) {                                   \
        return open_at(AT_FDCWD, path, flags, 0);                                                  \
    }                                                                                              \
    PM_EXPORT int __openat##_64##_2(int folder, const char *path, int flags) {                     \
        return open_at(folder, path, flags, 0);                                                    \
    }                                                                                              \
    PM_EXPORT FILE *fopen##_64(const char *path, const char *mode) {                               \
        return open_stream(path, mode);                                                            \
    }                                                                                              \
    PM_EXPORT int stat##_64(const char *path, struct stat##_64 *out) {                             \
        return stat_at(AT_FDCWD, path, out, 0);                                                    \
    }                                                                                              \
    PM_EXPORT int lstat##_64(const char *path, struct stat##_64 *out) {                            \
        return stat_at(AT_FDCWD, path, out, AT_SYMLINK_NOFOLLOW);                                  \
    }                                                                                              \
    PM_EXPORT int fstat##_64(int descriptor, struct stat##_64 *out) {                              \
        return stat_open(descriptor, out);                                                         \
    }                                                                                              \
    PM_EXPORT int fstatat##_64(int folder, const char *path, struct stat##_64 *out, int flags) {   \
        return stat_at(folder, path, out, flags);                                                  \
    }                                                                                              \
    PM_EXPORT int __xstat##_64(VERSION, const char *path, struct stat##_64 *out) {                 \
        return stat_at(AT_FDCWD, path, out, 0);                                                    \
    }                                                                                              \
    PM_EXPORT int __lxstat##_64(VERSION, const char *path, struct stat##_64 *out) {                \
        return stat_at(AT_FDCWD, path, out, AT_SYMLINK_NOFOLLOW);                                  \
    }                                                                                              \
    PM_EXPORT int __fxstat##_64(VERSION, int descriptor, struct stat##_64 *out) {                  \
        return stat_open(descriptor, out);                                                         \
    }                                                                                              \
    PM_EXPORT int __fxstatat##_64(VERSION, int folder, const char *path, struct stat##_64 *out,    \
                                  int flags) {                                                     \
        return stat_at(folder, path, out, flags);                                                  \
    }                                                                                              \
    PM_EXPORT int scandir##_64(                                                                    \
        const char *path, struct dirent##_64 ***names, int (*keep)(const struct dirent##_64 *),    \
        int (*compare)(const struct dirent##_64 **, const struct dirent##_64 **)) {                \
        return NEXT(scandir##_64)(REDIRECTED(path), names, keep, compare);                         \
    }                                                                                              \
    static struct dirent##_64 *glob_read##_64(void *folder) { return readdir##_64(folder); }       \
    PM_EXPORT int glob##_64(const char *pattern, int flags, int (*failed)(const char *, int),      \
                            glob##_64##_t *found) {                                                \
        if (!(flags & GLOB_ALTDIRFUNC)) {                                                          \
            found->gl_opendir = glob_open;                                                         \
            found->gl_readdir = glob_read##_64;                                                    \
            found->gl_closedir = glob_close;                                                       \
            found->gl_stat = stat##_64;                                                            \
            found->gl_lstat = lstat##_64;                                                          \
        }                                                                                          \
        return NEXT(glob##_64)(pattern, flags | GLOB_ALTDIRFUNC, failed, found);                   \
    }

#define VERSION __attribute__((unused)) int version
FAMILY()
FAMILY(64)

PM_EXPORT DIR *opendir(const char *path) { return NEXT(opendir)(REDIRECTED(path)); }

PM_EXPORT int access(const char *path, int mode) { return NEXT(access)(REDIRECTED(path), mode); }

PM_EXPORT int faccessat(int folder, const char *path, int mode, int flags) {
    return NEXT(faccessat)(folder, REDIRECTED(path), mode, flags);
}

/* `ls -l` asks for these. */
PM_EXPORT ssize_t getxattr(const char *path, const char *name, void *value, size_t size) {
    return NEXT(getxattr)(REDIRECTED(path), name, value, size);
}

PM_EXPORT ssize_t lgetxattr(const char *path, const char *name, void *value, size_t size) {
    return NEXT(lgetxattr)(REDIRECTED(path), name, value, size);
}
