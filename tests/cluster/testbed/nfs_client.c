/* Shows a folder as Linux's NFS client shows a server's. Each host runs its own, on the same folder.
 *
 *     nfs_client SERVER_FOLDER MOUNT_POINT FILE_SECONDS FOLDER_SECONDS [--atomic-appends]
 *
 * It follows "Data and metadata coherence" in nfs(5):
 * - Writes stay on this host until the file is closed or synced, or for 30 s. They are lost if the host dies. The
 *   later pages reach the server first, so a reader elsewhere may meet zeros.
 * - A file's attributes and pages are believed for FILE_SECONDS, or until it is opened again.
 * - That a name is missing is believed for FOLDER_SECONDS, or until its folder is opened again.
 * - A file that another host has deleted or replaced gives ESTALE. One that is deleted here while it is open here
 *   lives on as .nfsXXXX.
 * - The client chooses where an append goes, so appends from two hosts can overwrite each other. The option
 *   spares tests that, which would otherwise lose a line of their own logs now and then.
 * - flock and fcntl locks work between hosts. Each question to the server takes 0.2 ms.
 *
 * The kernel's own caches hold attributes, pages and the names that exist, which keeps this cheap.
 */
#define _GNU_SOURCE
#define FUSE_USE_VERSION 35

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse3/fuse_lowlevel.h>
#include <poll.h>
#include <pthread.h>
#include <search.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { LATENCY_MICROSECONDS = 200, WRITE_BACK_SECONDS = 30, MOST_DIRTY_BYTES = 16 << 20, PAGE = 4096 };

/* A file or folder of the server. Nodes are never freed, and a node's address is its number for the kernel. */
struct node {
    struct {
        struct file_handle head;
        char bytes[MAX_HANDLE_SZ];
    } handle;
    int opens;
    struct node *hidden_in; /* the folder in which it has the name .nfsXXXX */

    char *dirty; /* the one range of bytes that the server does not have yet */
    off_t dirty_start, dirty_end;
    double dirty_until;
    bool is_atomic_append;
    struct node *next_dirty;
    int write_error; /* for the next close or sync */

    void *misses; /* a tree of the names that this folder was found to lack */
    double misses_until;
};

struct open_file {
    int lock_fd;
    bool writes;
};

struct lock_request {
    fuse_req_t req;
    int fd;
    struct flock range;
    bool waits;
};

static struct fuse_session *session;
static int server;
static double file_seconds, folder_seconds;
static bool has_atomic_appends;
static void *nodes;
static struct node *root, *first_dirty;

static void close_fd(int *fd) {
    if (*fd >= 0) close(*fd);
}

/* Declares a descriptor of a node that is closed with its block. If the server refuses, the request is answered. */
#define REACH(fd, ino, flags)                                               \
    __attribute__((cleanup(close_fd))) int fd = reach(node_of(ino), flags); \
    if (fd < 0) return (void)fuse_reply_err(req, errno)

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int error_of(int result) { return result < 0 ? errno : 0; }

static struct node *node_of(fuse_ino_t ino) { return ino == FUSE_ROOT_ID ? root : (struct node *)ino; }

static int compare_handles(const void *one, const void *other) { return memcmp(one, other, sizeof root->handle); }

static int compare_names(const void *one, const void *other) { return strcmp(one, other); }

/* Returns the node of a name in a folder, or NULL. */
static struct node *find(int folder, const char *name) {
    struct node key = {.handle.head.handle_bytes = MAX_HANDLE_SZ};
    int mount;
    if (name_to_handle_at(folder, name, &key.handle.head, &mount, 0) < 0) return NULL;
    struct node **place = tsearch(&key, &nodes, compare_handles);
    if (*place == &key) *place = memcpy(malloc(sizeof key), &key, sizeof key);
    return *place;
}

/* Opens a node on the server, which keeps no file alive for its clients' sake. */
static int reach(struct node *node, int flags) {
    usleep(LATENCY_MICROSECONDS);
    struct stat status;
    int fd = open_by_handle_at(server, &node->handle.head, flags);
    if (fd < 0 || (fstat(fd, &status) == 0 && status.st_nlink)) return fd;
    close(fd);
    errno = ESTALE;
    return -1;
}

/* Delayed writes. */

static void write_back(struct node *node) {
    if (!node->dirty) return;
    off_t start = node->dirty_start, end = node->dirty_end, last_page = (end - 1) / PAGE * PAGE;
    off_t split = last_page > start && !node->is_atomic_append ? last_page : start;
    off_t parts[2][2] = {{split, end}, {start, split}};
    for (int n = 0; n < 2 && parts[n][0] < parts[n][1]; n++) {
        off_t offset = parts[n][0], length = parts[n][1] - offset;
        int fd = reach(node, O_WRONLY | (node->is_atomic_append ? O_APPEND : 0));
        ssize_t written = fd < 0 ? -1 : pwrite(fd, node->dirty + (offset - start), length, offset);
        if (written < length) node->write_error = written < 0 ? errno : ENOSPC;
        close_fd(&fd);
    }
    free(node->dirty);
    node->dirty = NULL;
    struct node **link = &first_dirty;
    while (*link != node) link = &(*link)->next_dirty;
    *link = node->next_dirty;
}

static void write_back_old(void) {
    for (struct node *node = first_dirty, *next; node; node = next) {
        next = node->next_dirty;
        if (node->dirty_until < now()) write_back(node);
    }
}

static void on_write(fuse_req_t req, fuse_ino_t ino, const char *data, size_t size, off_t offset,
                     struct fuse_file_info *info) {
    struct node *node = node_of(ino);
    bool appends = has_atomic_appends && info->flags & O_APPEND;
    if (offset < (appends ? node->dirty_end : node->dirty_start) || offset > node->dirty_end ||
        appends != node->is_atomic_append)
        write_back(node);
    if (!node->dirty) {
        node->is_atomic_append = appends;
        node->dirty_start = node->dirty_end = offset;
        node->dirty_until = now() + WRITE_BACK_SECONDS;
        node->next_dirty = first_dirty;
        first_dirty = node;
    }
    if (offset + (off_t)size > node->dirty_end) {
        node->dirty_end = offset + size;
        node->dirty = realloc(node->dirty, node->dirty_end - node->dirty_start);
    }
    memcpy(node->dirty + (offset - node->dirty_start), data, size);
    if (node->dirty_end - node->dirty_start > MOST_DIRTY_BYTES) write_back(node);
    fuse_reply_write(req, size);
}

static void on_fsync(fuse_req_t req, fuse_ino_t ino, int only_data, struct fuse_file_info *info) {
    struct node *node = node_of(ino);
    write_back(node);
    fuse_reply_err(req, node->write_error);
    node->write_error = 0;
}

static void on_flush(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info) {
    if (((struct open_file *)info->fh)->writes) return on_fsync(req, ino, 0, info);
    fuse_reply_err(req, 0);
}

static void on_read(fuse_req_t req, fuse_ino_t ino, size_t size, off_t offset, struct fuse_file_info *info) {
    struct node *node = node_of(ino);
    REACH(fd, ino, O_RDONLY);
    char *data = calloc(size, 1);
    off_t end = offset + pread(fd, data, size, offset);
    if (node->dirty && node->dirty_end > offset) {
        off_t from = node->dirty_start > offset ? node->dirty_start : offset;
        off_t to = node->dirty_end < offset + (off_t)size ? node->dirty_end : offset + (off_t)size;
        if (from < to) memcpy(data + (from - offset), node->dirty + (from - node->dirty_start), to - from);
        if (to > end) end = to;
    }
    fuse_reply_buf(req, data, end - offset);
    free(data);
}

/* Attributes and names. */

/* Reads attributes as this host sees them, and returns for how long they may be believed. */
static double look_at(struct node *node, int fd, const char *name, struct stat *status) {
    fstatat(fd, name, status, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW);
    if (node->dirty && node->dirty_end > status->st_size) status->st_size = node->dirty_end;
    return S_ISDIR(status->st_mode) ? folder_seconds : file_seconds;
}

static void on_getattr(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info) {
    REACH(fd, ino, O_PATH);
    struct stat status;
    double seconds = look_at(node_of(ino), fd, "", &status);
    fuse_reply_attr(req, &status, seconds);
}

static void on_setattr(fuse_req_t req, fuse_ino_t ino, struct stat *to, int which, struct fuse_file_info *info) {
    write_back(node_of(ino));
    REACH(fd, ino, O_PATH);
    char path[32];
    sprintf(path, "/proc/self/fd/%d", fd);
    struct timespec times[2] = {to->st_atim, to->st_mtim};
    if (!(which & FUSE_SET_ATTR_ATIME)) times[0].tv_nsec = UTIME_OMIT;
    if (!(which & FUSE_SET_ATTR_MTIME)) times[1].tv_nsec = UTIME_OMIT;
    if ((which & FUSE_SET_ATTR_MODE && chmod(path, to->st_mode) < 0) ||
        (which & FUSE_SET_ATTR_UID && chown(path, to->st_uid, -1) < 0) ||
        (which & FUSE_SET_ATTR_GID && chown(path, -1, to->st_gid) < 0) ||
        (which & FUSE_SET_ATTR_SIZE && truncate(path, to->st_size) < 0) || utimensat(AT_FDCWD, path, times, 0) < 0)
        return (void)fuse_reply_err(req, errno);
    on_getattr(req, ino, info);
}

static void forget_misses(struct node *folder) {
    tdestroy(folder->misses, free);
    folder->misses = NULL;
    folder->misses_until = now() + folder_seconds;
}

static void forget_miss(fuse_ino_t folder, const char *name) {
    char **place = tfind(name, &node_of(folder)->misses, compare_names);
    if (!place) return;
    char *copy = *place;
    tdelete(name, &node_of(folder)->misses, compare_names);
    free(copy);
}

static bool fill_entry(int folder, const char *name, struct fuse_entry_param *entry) {
    struct node *node = find(folder, name);
    if (!node) return false;
    *entry = (struct fuse_entry_param){.ino = (fuse_ino_t)node};
    entry->attr_timeout = entry->entry_timeout = look_at(node, folder, name, &entry->attr);
    if (entry->attr.st_nlink) return true;
    errno = ENOENT; /* Another host has just removed it. */
    return false;
}

static void on_lookup(fuse_req_t req, fuse_ino_t parent, const char *name) {
    struct node *folder = node_of(parent);
    if (folder->misses_until < now()) forget_misses(folder);
    if (tfind(name, &folder->misses, compare_names)) return (void)fuse_reply_err(req, ENOENT);
    REACH(fd, parent, O_PATH);
    struct fuse_entry_param entry;
    if (fill_entry(fd, name, &entry)) return (void)fuse_reply_entry(req, &entry);
    int error = errno;
    if (error == ENOENT) tsearch(strdup(name), &folder->misses, compare_names);
    fuse_reply_err(req, error);
}

static void give_to_caller(fuse_req_t req, int folder, const char *name) {
    fchownat(folder, name, fuse_req_ctx(req)->uid, fuse_req_ctx(req)->gid, AT_SYMLINK_NOFOLLOW);
}

/* Answers a request to make a name, given what the call that makes it has returned. */
static void reply_made(fuse_req_t req, fuse_ino_t parent, int folder, const char *name, int result) {
    int error = error_of(result);
    forget_miss(parent, name);
    if (error) return (void)fuse_reply_err(req, error);
    give_to_caller(req, folder, name);
    struct fuse_entry_param entry;
    fill_entry(folder, name, &entry) ? fuse_reply_entry(req, &entry) : fuse_reply_err(req, errno);
}

static void on_mkdir(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode) {
    REACH(fd, parent, O_PATH);
    reply_made(req, parent, fd, name, mkdirat(fd, name, mode));
}

static void on_mknod(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode, dev_t device) {
    REACH(fd, parent, O_PATH);
    reply_made(req, parent, fd, name, mknodat(fd, name, mode, device));
}

static void on_symlink(fuse_req_t req, const char *target, fuse_ino_t parent, const char *name) {
    REACH(fd, parent, O_PATH);
    reply_made(req, parent, fd, name, symlinkat(target, fd, name));
}

static void on_link(fuse_req_t req, fuse_ino_t ino, fuse_ino_t parent, const char *name) {
    write_back(node_of(ino));
    REACH(file, ino, O_PATH);
    REACH(fd, parent, O_PATH);
    reply_made(req, parent, fd, name, linkat(file, "", fd, name, AT_EMPTY_PATH));
}

static void on_readlink(fuse_req_t req, fuse_ino_t ino) {
    REACH(fd, ino, O_PATH);
    char target[PATH_MAX + 1] = "";
    readlinkat(fd, "", target, PATH_MAX) < 0 ? fuse_reply_err(req, errno) : fuse_reply_readlink(req, target);
}

static const char *hidden_name(struct node *node) {
    static char name[32];
    sprintf(name, ".nfs%016lx", (unsigned long)node);
    return name;
}

/* Gives a file that is open on this host a second name, so that it outlives the first. Returns an errno. */
static int hide_if_open(fuse_ino_t parent, int folder, const char *name) {
    struct node *node = find(folder, name);
    if (!node || !node->opens) return 0;
    if (node->hidden_in) return strcmp(name, hidden_name(node)) ? 0 : EBUSY;
    node->hidden_in = node_of(parent);
    return error_of(linkat(folder, name, folder, hidden_name(node), 0));
}

static void on_unlink(fuse_req_t req, fuse_ino_t parent, const char *name) {
    REACH(fd, parent, O_PATH);
    fuse_reply_err(req, hide_if_open(parent, fd, name) ?: error_of(unlinkat(fd, name, 0)));
}

static void on_rmdir(fuse_req_t req, fuse_ino_t parent, const char *name) {
    REACH(fd, parent, O_PATH);
    fuse_reply_err(req, error_of(unlinkat(fd, name, AT_REMOVEDIR)));
}

static void on_rename(fuse_req_t req, fuse_ino_t parent, const char *name, fuse_ino_t new_parent, const char *new_name,
                      unsigned flags) {
    if (flags) return (void)fuse_reply_err(req, EINVAL);
    REACH(from, parent, O_PATH);
    REACH(to, new_parent, O_PATH);
    forget_miss(new_parent, new_name);
    fuse_reply_err(req, hide_if_open(new_parent, to, new_name) ?: error_of(renameat(from, name, to, new_name)));
}

static void on_statfs(fuse_req_t req, fuse_ino_t ino) {
    struct statvfs status;
    fstatvfs(server, &status);
    fuse_reply_statfs(req, &status);
}

/* Open files. */

static void forget_attributes(fuse_ino_t ino) { fuse_lowlevel_notify_inval_inode(session, ino, -1, 0); }

static void note_open(struct node *node, struct fuse_file_info *info) {
    struct open_file *file = malloc(sizeof *file);
    *file = (struct open_file){.lock_fd = -1, .writes = (info->flags & O_ACCMODE) != O_RDONLY};
    info->fh = (uint64_t)file;
    node->opens++;
}

static void on_open(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info) {
    REACH(fd, ino, O_PATH);
    forget_attributes(ino); /* The kernel drops the pages by itself. */
    note_open(node_of(ino), info);
    fuse_reply_open(req, info);
}

static void on_create(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode, struct fuse_file_info *info) {
    REACH(fd, parent, O_PATH);
    forget_miss(parent, name);
    int made = openat(fd, name, O_CREAT | O_WRONLY | (info->flags & (O_EXCL | O_TRUNC)), mode);
    struct fuse_entry_param entry;
    if (made < 0) return (void)fuse_reply_err(req, errno);
    close(made);
    give_to_caller(req, fd, name);
    if (!fill_entry(fd, name, &entry)) return (void)fuse_reply_err(req, errno);
    note_open(node_of(entry.ino), info);
    fuse_reply_create(req, &entry, info);
}

static void on_release(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info) {
    struct node *node = node_of(ino);
    struct open_file *file = (struct open_file *)info->fh;
    if (file->writes) write_back(node); /* A mapping may have outlived its descriptor. */
    close_fd(&file->lock_fd);
    free(file);
    if (!--node->opens && node->hidden_in) {
        int folder = reach(node->hidden_in, O_PATH);
        unlinkat(folder, hidden_name(node), 0);
        close_fd(&folder);
        node->hidden_in = NULL;
    }
    fuse_reply_err(req, 0);
}

/* Locks. As on NFS, flock locks all bytes. Unlike there, a lock always belongs to an open file and not a process. */

static int lock_fd_of(fuse_ino_t ino, struct fuse_file_info *info) {
    struct open_file *file = (struct open_file *)info->fh;
    if (file->lock_fd < 0) file->lock_fd = reach(node_of(ino), O_RDWR);
    return file->lock_fd;
}

static void *await_lock(void *argument) {
    struct lock_request *lock = argument;
    int error;
    while ((error = error_of(fcntl(lock->fd, F_OFD_SETLK, &lock->range))) == EAGAIN && lock->waits) {
        usleep(20000);
        error = EINTR;
        if (fuse_req_interrupted(lock->req)) break;
    }
    fuse_reply_err(lock->req, error);
    free(lock);
    return NULL;
}

static void on_setlk(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info, struct flock *range, int waits) {
    write_back(node_of(ino));
    forget_attributes(ino);
    int fd = lock_fd_of(ino, info);
    if (fd < 0) return (void)fuse_reply_err(req, errno);
    struct lock_request *lock = malloc(sizeof *lock);
    *lock = (struct lock_request){req, fd, *range, waits};
    lock->range.l_pid = 0;
    pthread_t thread;
    pthread_create(&thread, NULL, await_lock, lock);
    pthread_detach(thread);
}

static void on_getlk(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info, struct flock *range) {
    int fd = lock_fd_of(ino, info);
    range->l_pid = 0;
    if (fd < 0 || fcntl(fd, F_OFD_GETLK, range) < 0) return (void)fuse_reply_err(req, errno);
    range->l_pid = 0;
    fuse_reply_lock(req, range);
}

static void on_flock(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info, int mode) {
    struct flock all = {.l_type = mode & LOCK_EX ? F_WRLCK : mode & LOCK_SH ? F_RDLCK : F_UNLCK};
    on_setlk(req, ino, info, &all, !(mode & LOCK_NB));
}

/* Folders. */

static void on_opendir(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info) {
    REACH(fd, ino, O_RDONLY | O_DIRECTORY);
    forget_misses(node_of(ino));
    forget_attributes(ino);
    info->fh = (uint64_t)fdopendir(dup(fd));
    fuse_reply_open(req, info);
}

static void on_readdir(fuse_req_t req, fuse_ino_t ino, size_t size, off_t offset, struct fuse_file_info *info) {
    DIR *folder = (DIR *)info->fh;
    char entries[size];
    size_t used = 0;
    seekdir(folder, offset);
    for (struct dirent *entry; (entry = readdir(folder));) {
        struct stat status = {.st_ino = entry->d_ino, .st_mode = DTTOIF(entry->d_type)};
        size_t length = fuse_add_direntry(req, entries + used, size - used, entry->d_name, &status, entry->d_off);
        if (length > size - used) break;
        used += length;
        forget_miss(ino, entry->d_name);
    }
    fuse_reply_buf(req, entries, used);
}

static void on_releasedir(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info) {
    closedir((DIR *)info->fh);
    fuse_reply_err(req, 0);
}

static void on_init(void *data, struct fuse_conn_info *connection) {
    connection->want &= ~FUSE_CAP_ATOMIC_O_TRUNC;
    connection->max_background = 10000; /* A close must not be overtaken by the unlink that follows it. */
}

static const struct fuse_lowlevel_ops operations = {
    .init = on_init, .lookup = on_lookup, .getattr = on_getattr, .setattr = on_setattr, .statfs = on_statfs,
    .mkdir = on_mkdir, .mknod = on_mknod, .symlink = on_symlink, .link = on_link, .readlink = on_readlink,
    .unlink = on_unlink, .rmdir = on_rmdir, .rename = on_rename,
    .create = on_create, .open = on_open, .read = on_read, .write = on_write, .flush = on_flush, .fsync = on_fsync,
    .flock = on_flock, .setlk = on_setlk, .getlk = on_getlk, .release = on_release,
    .opendir = on_opendir, .readdir = on_readdir, .releasedir = on_releasedir,
};

int main(int count, char **words) {
    if (count < 5) return fputs("usage: see the head of nfs_client.c\n", stderr), 2;
    has_atomic_appends = count > 5;
    server = open(words[1], O_RDONLY | O_DIRECTORY);
    if (server < 0 || !(root = find(server, "."))) return perror(words[1]), 1;
    file_seconds = atof(words[3]);
    folder_seconds = atof(words[4]);
    umask(0);

    char *options[] = {words[0], "-oallow_other,default_permissions,subtype=nfs_client"};
    struct fuse_args arguments = FUSE_ARGS_INIT(2, options);
    session = fuse_session_new(&arguments, &operations, sizeof operations, NULL);
    if (!session || fuse_session_mount(session, words[2]) < 0 || fuse_daemonize(false) < 0) return 1;

    struct pollfd requests = {.fd = fuse_session_fd(session), .events = POLLIN};
    struct fuse_buf request = {0};
    while (!fuse_session_exited(session)) {
        if ((!first_dirty || poll(&requests, 1, 1000) > 0) && fuse_session_receive_buf(session, &request) > 0)
            fuse_session_process_buf(session, &request);
        write_back_old();
    }
}
