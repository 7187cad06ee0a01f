/* Mounts a FUSE file system at argv[1] that answers nothing, and prints each name that is looked up.
 * A process that waits for it can't even be killed. With "killable" as argv[2] it can, as on NFS.
 * When this program ends, the waiting calls fail and the mount is gone. */
#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

static const char *path;

static void leave(int signal) {
    umount2(path, MNT_DETACH);
    _exit(0);
}

int main(int argc, char **argv) {
    static char request[1 << 17];
    char options[100];
    int device = open("/dev/fuse", O_RDWR);
    path = argv[1];
    snprintf(options, sizeof options, "fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other", device);
    if (device < 0 || mount("hung", path, "fuse", 0, options) != 0) return perror("mount"), 1;
    signal(SIGTERM, leave);
    setlinebuf(stdout);
    while (read(device, request, sizeof request) > 0) {
        struct fuse_in_header *header = (void *)request;
        if (header->opcode == FUSE_INIT) {
            struct { struct fuse_out_header header; struct fuse_init_out init; } answer = {
                {sizeof answer, 0, header->unique},
                {.major = 7, .minor = 27, .flags = FUSE_PARALLEL_DIROPS, .max_write = 4096}};
            if (write(device, &answer, sizeof answer) > 0) puts("mounted");
        } else if (header->opcode == FUSE_LOOKUP) {
            puts((char *)(header + 1));
        } else if (header->opcode == FUSE_INTERRUPT && strcmp(argv[2], "killable") == 0) {
            struct fuse_out_header answer = {sizeof answer, -EINTR, ((struct fuse_interrupt_in *)(header + 1))->unique};
            if (write(device, &answer, sizeof answer) < 0) perror("interrupt");
        }
    }
    return 1;
}
