/* The library that `pumice run` preloads. It keeps no state.
 *
 * The emulated nodes are listening Unix sockets in a private copy of /dev, and an open device is a
 * connection to one. So dup, fork, exec and close need no help: the kernel counts the references,
 * and the server sees the last one go. emulator/shim/ is the other end.
 */
#pragma once

/* These would replace the very functions that this library defines. */
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS

#include <dlfcn.h>
#include <stdbool.h>
#include <sys/un.h>

#include "pumice.h"

/* The last component of the folder that stands for `/`. */
#define ROOT "/pumice-root"

/* The function that this library's own hides. */
#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static void *known;                                                                        \
        void *next_ = __atomic_load_n(&known, __ATOMIC_RELAXED);                                   \
        if (!next_) __atomic_store_n(&known, next_ = dlsym(RTLD_NEXT, #name), __ATOMIC_RELAXED);   \
        (__typeof__(&name))next_;                                                                  \
    })

/* Whether a descriptor is an open device. If so, `peer` holds the path of its node. */
bool is_device(int descriptor, struct sockaddr_un *peer);

/* Opens the node whose socket is at `path`, as open does. */
int open_device(const char *path, int flags);
