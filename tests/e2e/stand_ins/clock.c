/* Preloaded, it moves the wall clock by the seconds in the file that CLOCK_SHIFT_FILE names. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int status = syscall(SYS_clock_gettime, clock, now);
    int file = clock == CLOCK_REALTIME ? open(getenv("CLOCK_SHIFT_FILE"), O_RDONLY | O_CLOEXEC) : -1;
    if (file >= 0) {
        char seconds[32] = "";
        if (read(file, seconds, sizeof seconds - 1) > 0) now->tv_sec += atol(seconds);
        close(file);
    }
    return status;
}
