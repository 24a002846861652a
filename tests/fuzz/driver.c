/* Calls the kernel in the shared object argv[1], once for each request on standard input.
 *
 * A request is a `struct request`, the symbolic sizes, and then each buffer as its length and its
 * bytes. Numbers are int64. The reply is the bytes of the arguments after the call.
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

struct request {
    int64_t at_end, poison, sizes, arguments, buffers, workspace, prepare_workspace;
};

/* One end of `data` is against an unreadable page, and `zone` is the poison at its other end. */
struct fenced {
    unsigned char *data, *zone;
    size_t length, zone_length;
};

typedef int32_t entry(void **buffers, int64_t *sizes, void *workspace);
void tilewright_reset_pool(void);

static void require(int holds, const char *otherwise) {
    if (!holds) {
        fprintf(stderr, "%s\n", otherwise);
        _exit(1);
    }
}

static void receive(void *into, size_t length) {
    require(fread(into, 1, length, stdin) == length, "the request is cut short");
}

static struct fenced fence(size_t length, const struct request *r) {
    size_t page = sysconf(_SC_PAGESIZE), inside = (length / page + 2) * page;
    unsigned char *p = mmap(0, inside + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(p != MAP_FAILED && !mprotect(p += page, inside, PROT_READ | PROT_WRITE), "no memory");
    memset(p, r->poison, inside);
    size_t spare = inside - length;
    return (struct fenced){r->at_end ? p + spare : p, r->at_end ? p : p + length, length, spare};
}

static void check_zone(struct fenced x, const struct request *r) {
    require(x.zone[0] == r->poison && !memcmp(x.zone, x.zone + 1, x.zone_length - 1),
            "memory next to a buffer was written");
}

static void call(entry *code, void **buffers, int64_t *sizes, size_t bytes,
                 const struct request *r) {
    struct fenced workspace = fence(bytes, r);
    require(!code(buffers, sizes, workspace.data), "the kernel reported a failure");
    check_zone(workspace, r);
}

int main(int argc, char **argv) {
    require(argc == 2, "usage: driver KERNEL.so");
    void *library = dlopen(argv[1], RTLD_NOW);
    require(library != 0, dlerror());
    entry *prepare = dlsym(library, "tilewright_prepare");
    entry *kernel = dlsym(library, "tilewright_kernel");
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    tilewright_reset_pool();
    for (struct request r; fread(&r, sizeof r, 1, stdin);) {
        int64_t sizes[r.sizes + 1], length;
        struct fenced buffers[r.buffers];
        void *addresses[r.buffers];
        receive(sizes, r.sizes * sizeof *sizes);
        for (int n = 0; n < r.buffers; n++) {
            receive(&length, sizeof length);
            buffers[n] = fence(length, &r);
            receive(addresses[n] = buffers[n].data, length);
        }
        if (prepare)
            call(prepare, addresses, sizes, r.prepare_workspace, &r);
        call(kernel, addresses, sizes, r.workspace, &r);
        for (int n = 0; n < r.buffers; n++)
            check_zone(buffers[n], &r);
        for (int n = 0; n < r.arguments; n++)
            fwrite(buffers[n].data, 1, buffers[n].length, stdout);
    }
    return 0;
}
