/* The advisory lock of a real device node. driver/lock.py says how it is used.
 *
 * The lock is flock's, so that flock(1) can take it for other programs. flock lets those who share
 * it overtake one who waits, so the file that is next also holds a record lock, which is separate.
 */
#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>

#include "pumice.h"

enum { SHARE, OWN, RELEASE, BE_NEXT, STAND_BACK };

/* Only another file's lock is a failure. A sandbox that has no locks doesn't stop the NPU. */
static int succeeded(int result) { return result == 0 || errno != EWOULDBLOCK; }

PM_EXPORT int pm_system_lock(int descriptor, int step) {
    struct flock next = {.l_type = step == STAND_BACK ? F_UNLCK : F_WRLCK, .l_len = 1};
    if (step == RELEASE) return succeeded(flock(descriptor, LOCK_UN));
    if (step > RELEASE) return succeeded(fcntl(descriptor, F_OFD_SETLK, &next));
    if (!fcntl(descriptor, F_OFD_GETLK, &next) && next.l_type != F_UNLCK) return 0;
    return succeeded(flock(descriptor, (step == OWN ? LOCK_EX : LOCK_SH) | LOCK_NB));
}
