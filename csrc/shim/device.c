/* The system calls on an open device, as conversations with the server.
 *
 * Each call has a socket pair of its own, so threads and processes can share a file. The server
 * asks for the caller's memory as a kernel copies it, and this side knows no ioctl's layout.
 */
#include "shim.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { OPEN, IOCTL, MMAP, COPY_FROM_USER, COPY_TO_USER, DONE, FLOCK };

typedef struct {
    uint64_t kind, first, second;
} message;

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} attachment;

bool is_device(int descriptor, struct sockaddr_un *peer) {
    int saved = errno;
    socklen_t size = sizeof *peer - 1;
    memset(peer, 0, sizeof *peer);
    bool connected = getpeername(descriptor, (struct sockaddr *)peer, &size) == 0;
    errno = saved;
    return connected && peer->sun_family == AF_UNIX && strstr(peer->sun_path, ROOT "/dev/");
}

static bool send_call(int device, message *call, int channel) {
    attachment attached = {.header = {.cmsg_len = CMSG_LEN(sizeof channel),
                                      .cmsg_level = SOL_SOCKET,
                                      .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&attached.header), &channel, sizeof channel);
    struct msghdr packet = {.msg_iov = &(struct iovec){call, sizeof *call},
                            .msg_iovlen = 1,
                            .msg_control = &attached,
                            .msg_controllen = sizeof attached};
    return TEMP_FAILURE_RETRY(sendmsg(device, &packet, MSG_NOSIGNAL)) > 0;
}

static bool receive(int channel, message *order, int *descriptor) {
    attachment attached;
    struct msghdr packet = {.msg_iov = &(struct iovec){order, sizeof *order},
                            .msg_iovlen = 1,
                            .msg_control = &attached,
                            .msg_controllen = sizeof attached};
    if (TEMP_FAILURE_RETRY(recvmsg(channel, &packet, MSG_CMSG_CLOEXEC)) != sizeof *order)
        return false;
    if (CMSG_FIRSTHDR(&packet)) memcpy(descriptor, CMSG_DATA(&attached.header), sizeof *descriptor);
    return true;
}

/* Answers with one byte that says whether the pointer was good, and then any bytes asked for. */
static void copy(int channel, const message *order) {
    char good = 1;
    struct iovec parts[] = {{&good, 1}, {(void *)order->first, order->second}};
    if (order->kind == COPY_FROM_USER) {
        struct msghdr packet = {.msg_iov = parts, .msg_iovlen = 2};
        if (TEMP_FAILURE_RETRY(sendmsg(channel, &packet, MSG_NOSIGNAL)) > 0) return;
        good = 0;
    } else {
        good = TEMP_FAILURE_RETRY(recv(channel, parts[1].iov_base, parts[1].iov_len, 0)) > 0;
    }
    TEMP_FAILURE_RETRY(send(channel, &good, 1, MSG_NOSIGNAL));
}

/* Returns the call's result, or -1 with errno set. `*m` becomes the server's last word. */
static int64_t call(int device, message *m, int *descriptor) {
    int saved = errno, pair[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair)) return -1;
    bool sent = send_call(device, m, pair[1]);
    close(pair[1]);
    while (sent && receive(pair[0], m, descriptor) && m->kind != DONE) copy(pair[0], m);
    close(pair[0]);
    int64_t result = m->kind == DONE ? (int64_t)m->first : -ENODEV;
    errno = result < 0 ? (int)-result : saved;
    return result < 0 ? -1 : result;
}

static void close_quietly(int descriptor) {
    int saved = errno;
    close(descriptor);
    errno = saved;
}

int open_device(const char *path, int flags) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path) return errno = ENAMETOOLONG, -1;
    strcpy(address.sun_path, path);
    int device = socket(AF_UNIX, SOCK_SEQPACKET | (flags & O_CLOEXEC ? SOCK_CLOEXEC : 0), 0);
    if (device < 0) return -1;
    int unused;
    if (TEMP_FAILURE_RETRY(connect(device, (struct sockaddr *)&address, sizeof address)) ||
        call(device, &(message){.kind = OPEN}, &unused) < 0) {
        close_quietly(device);
        return -1;
    }
    return device;
}

PM_EXPORT int ioctl(int descriptor, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    struct sockaddr_un peer;
    /* Requests of other types, such as FIOCLEX, are for the file and not for its driver. */
    if (_IOC_TYPE(request) != 'd' || !is_device(descriptor, &peer))
        return NEXT(ioctl)(descriptor, request, argument);
    int unused;
    return (int)call(descriptor, &(message){IOCTL, (uint32_t)request, (uintptr_t)argument}, &unused);
}

/* The server names a file and an offset to map instead, and says if a fork leaves it behind. */
PM_EXPORT void *mmap(void *address, size_t size, int protection, int flags, int descriptor,
                     off_t offset) {
    struct sockaddr_un peer;
    /* An allocator may call this from inside dlsym, so it goes straight to the kernel. */
    if (flags & MAP_ANONYMOUS || !is_device(descriptor, &peer))
        return (void *)syscall(SYS_mmap, address, size, protection, flags, descriptor, offset);
    if (!(flags & MAP_SHARED)) return errno = EINVAL, MAP_FAILED;
    message m = {MMAP, (uint64_t)offset, size};
    int file = -1;
    int64_t not_inherited = call(descriptor, &m, &file);
    if (not_inherited < 0) return MAP_FAILED;
    void *mapping = mmap(address, size, protection, flags, file, (off_t)m.second);
    if (mapping != MAP_FAILED && not_inherited) madvise(mapping, size, MADV_DONTFORK);
    close_quietly(file);
    return mapping;
}

PM_EXPORT void *mmap64(void *address, size_t size, int protection, int flags, int descriptor,
                       off64_t offset) {
    return mmap(address, size, protection, flags, descriptor, offset);
}

/* A symbol that is looked up in a handle on the C library would bypass this library. So such a
 * handle is one on this library, in which the search goes on to the C library for all other names.
 * The call must stay a tail call: dlopen searches the run path of whoever it returns to. */
PM_EXPORT void *dlopen(const char *path, int flags) {
    bool is_libc = path && !strcmp(basename(path), "libc.so.6");
    return NEXT(dlopen)(is_libc ? "libpumice_shim.so" : path, flags);
}

/* Each open device is a socket of its own, so only the server can tell who shares a node. */
PM_EXPORT int flock(int descriptor, int operation) {
    struct sockaddr_un peer;
    if (!is_device(descriptor, &peer)) return NEXT(flock)(descriptor, operation);
    int unused;
    while (call(descriptor, &(message){FLOCK, (uint32_t)operation & ~LOCK_NB, 0}, &unused) < 0)
        if (errno != EWOULDBLOCK || operation & LOCK_NB || usleep(1000)) return -1;
    return 0;
}

/* A DRM node accepts a seek and ignores it. Python's buffered files insist on that. */
PM_EXPORT off_t lseek(int descriptor, off_t offset, int whence) {
    struct sockaddr_un peer;
    off_t result = NEXT(lseek)(descriptor, offset, whence);
    return result < 0 && errno == ESPIPE && is_device(descriptor, &peer) ? 0 : result;
}

PM_EXPORT off64_t lseek64(int descriptor, off64_t offset, int whence) {
    return lseek(descriptor, offset, whence);
}
