// Preloaded, it makes the folder $QUOTA_DIR behave like NFS over its quota while the file $QUOTA_SWITCH exists:
// a write that needs space seems to succeed, and the next sync or close of that file reports the loss.
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SLOTS 65536
// By inode, since a descriptor's duplicate reports the error too.
static _Atomic ino_t refused[SLOTS];

ssize_t write(int fd, const void *bytes, size_t count) {
    const char *dir = getenv("QUOTA_DIR"), *on = getenv("QUOTA_SWITCH");
    char link[32], path[4096] = {0};
    struct stat file;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (dir && on && fstat(fd, &file) == 0 && S_ISREG(file.st_mode) && readlink(link, path, sizeof path - 1) > 0 &&
        strstr(path, dir) && (access(on, F_OK) == 0 || refused[file.st_ino % SLOTS] == file.st_ino)) {
        int overwrites = lseek(fd, 0, SEEK_CUR) == 0 && count <= (size_t)file.st_size && strstr(path, "/state/");
        if (!overwrites) {
            refused[file.st_ino % SLOTS] = file.st_ino;
            return count;
        }
    }
    return syscall(SYS_write, fd, bytes, count);
}

static int after(long call, int fd) {
    struct stat file;
    int is_refused = fstat(fd, &file) == 0 && S_ISREG(file.st_mode) && refused[file.st_ino % SLOTS] == file.st_ino;
    int result = syscall(call, fd);
    if (!is_refused) return result;
    refused[file.st_ino % SLOTS] = 0;
    errno = EDQUOT;
    return -1;
}

int fsync(int fd) { return after(SYS_fsync, fd); }
int fdatasync(int fd) { return after(SYS_fdatasync, fd); }
int close(int fd) { return after(SYS_close, fd); }
