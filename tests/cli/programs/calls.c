/* Reaches the emulated rknpu through each call that the shim covers. Prints the line that fails. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <unistd.h>

#define NODE "/dev/dri/renderD129"
#define CHECK(x) ((x) ? (void)0 : (printf("line %d: %s (%m)\n", __LINE__, #x), exit(1)))

typedef struct {
    int numbers[3];
    struct {
        size_t size;
        char *text;
    } name, date, description;
} version;

typedef struct {
    uint32_t handle, flags;
    uint64_t size, object, address, sram;
} create;

typedef struct {
    uint32_t handle, reserved;
    uint64_t offset;
} map;

#define VERSION _IOWR('d', 0, version)
#define CREATE _IOWR('d', 0x42, create)
#define MAP _IOWR('d', 0x43, map)

static int is_npu(int device) {
    char name[16] = "";
    version v = {.name = {sizeof name, name}};
    return ioctl(device, VERSION, &v) == 0 && !strcmp(name, "rknpu") && v.name.text == name;
}

static int is_node(const struct stat *s) {
    return S_ISCHR(s->st_mode) && s->st_size == 0 && s->st_rdev == makedev(226, 129);
}

static void opening(void) {
    volatile int flags = O_RDWR; /* unknown flags make a fortified build call __open_2 */
    CHECK(is_npu(open(NODE, flags)) && is_npu(openat(AT_FDCWD, NODE, flags)));
    CHECK(is_npu(open(NODE, O_RDWR)) && is_npu(openat(AT_FDCWD, NODE, O_RDWR)));
    CHECK(is_npu(fileno(fopen(NODE, "r+"))));
    CHECK(!is_npu(open("/dev/dri/renderD128", O_RDWR)));
    CHECK(open("/dev/accel/accel0", O_RDWR) < 0 && errno == ENOENT);
    CHECK(fcntl(open(NODE, O_RDWR | O_CLOEXEC), F_GETFD) == FD_CLOEXEC);
    int device = open(NODE, O_RDWR), copy = dup(device), other = fcntl(device, F_DUPFD, 100);
    CHECK(fcntl(device, F_GETFD) == 0 && close(device) == 0);
    CHECK(!is_npu(device) && errno == EBADF && is_npu(copy) && is_npu(other));
}

static void looking(void) {
    struct stat s;
    struct statx x;
    CHECK(stat(NODE, &s) == 0 && is_node(&s) && lstat(NODE, &s) == 0 && is_node(&s));
    CHECK(fstatat(AT_FDCWD, NODE, &s, 0) == 0 && is_node(&s));
    CHECK(fstat(open(NODE, O_RDWR), &s) == 0 && is_node(&s));
    CHECK(statx(AT_FDCWD, NODE, 0, STATX_TYPE, &x) == 0 && S_ISCHR(x.stx_mode));
    CHECK(access(NODE, R_OK | W_OK) == 0 && faccessat(AT_FDCWD, NODE, F_OK, 0) == 0);
    glob_t found;
    struct dirent **names;
    CHECK(glob("/dev/dri/renderD*", 0, NULL, &found) == 0 && !strcmp(found.gl_pathv[1], NODE));
    CHECK(opendir("/dev/dri") && scandir("/dev/dri", &names, NULL, NULL) == 8);
    CHECK(fopen("/proc/device-tree/compatible", "r"));
    CHECK(stat("/sys/dev/char/226:129/device/drm", &s) == 0); /* as libdrm checks a node */
    int pair[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    CHECK(fstat(pair[0], &s) == 0 && S_ISSOCK(s.st_mode) && fstat(-100, &s) < 0);
}

static void *allocate(void *device) {
    for (int i = 0; i < 20; i++) {
        create made = {.size = 4096 * (size_t)(i + 1)};
        CHECK(ioctl(*(int *)device, CREATE, &made) == 0 && made.size == 4096 * (size_t)(i + 1));
    }
    return NULL;
}

static void sharing(void) {
    int device = open(NODE, O_RDWR), status;
    create made = {.size = 1};
    CHECK(ioctl(device, CREATE, &made) == 0);
    map place = {.handle = made.handle};
    CHECK(ioctl(open(NODE, O_RDWR), MAP, &place) < 0 && ioctl(device, MAP, &place) == 0);
    char *first = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, device, place.offset);
    char *second = mmap(NULL, 4096, PROT_READ, MAP_SHARED, device, place.offset);
    first[5] = 7;
    CHECK(second != first && second[5] == 7);
    CHECK(mmap(NULL, 8192, PROT_READ, MAP_SHARED, device, place.offset) == MAP_FAILED);
    CHECK(ioctl(device, CREATE, (void *)8) < 0 && errno == EFAULT);
    CHECK(ioctl(device, VERSION, &(version){.name = {8, (char *)8}}) < 0 && errno == EFAULT);
    pthread_t threads[3];
    pid_t child = fork();
    for (int i = 0; i < 3; i++) pthread_create(&threads[i], NULL, allocate, &device);
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    if (child == 0) _exit(msync(first, 4096, MS_ASYNC) == 0); /* the mapping must be absent */
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(close(device) == 0 && first[5] == 7);
}

int main(void) {
    opening();
    looking();
    sharing();
    puts("all calls work");
    return 0;
}
