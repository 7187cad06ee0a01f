/* A libnvidia-ml.so.1 that a test steers, and as much of a libcuda.so.1 as use_gpu.py needs.
 *
 * Each call reads files of the folder $STAND_IN_GPUS that hold one number, or only exist:
 *
 *   count           how many cards there are
 *   N.memory        card N's MiB
 *   N.bus           its PCI bus
 *   N.link          cards with the same number here are joined by NVLink
 *   N.mig           how many MIG instances it has; instance I is card 100 + 10 N + I
 *   N.lost, N.hang  it has fallen off the bus; or calls about it hang while the file exists
 *   N.ecc, N.xid    its uncorrected errors; and an Xid, which is deleted when it is reported
 *   N.process.PID   a process on it: MiB and percent. It is listed while it lives.
 *   N.display       the MiB of a graphics process
 *   pid_shift       is added to every pid, as for a worker in a container
 *
 * Without the folder there are three cards, of which the second is lost. With -DOLD_DRIVER it has
 * only the calls of a driver from before 510, and not all of those. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, GPU_IS_LOST = 15 };
enum { FIRST_INSTANCE = 100, MOST = 64, MIB = 1 << 20 };
typedef unsigned long long u64;

struct process {
    unsigned pid;
    u64 memory;
    unsigned gpu_instance, compute_instance;
};

static const char *folder(void) { return getenv("STAND_IN_GPUS"); }

static char *path_of(char *path, int card, const char *name) {
    if (card < 0) snprintf(path, 4096, "%s/%s", folder(), name);
    else snprintf(path, 4096, "%s/%d.%s", folder(), card, name);
    return path;
}

static long number(int card, const char *name, long otherwise) {
    char path[4096];
    FILE *file = folder() ? fopen(path_of(path, card, name), "r") : NULL;
    if (file) {
        if (fscanf(file, "%ld", &otherwise) != 1) otherwise = 1;
        fclose(file);
    }
    return otherwise;
}

/* A handle is its card's number plus one. */
static int card_of(long handle) { return handle - 1; }
static int count(void) { return number(-1, "count", 3); }
static u64 total(int card) { return (u64)number(card, "memory", card < FIRST_INSTANCE ? (card + 1) * 1024 : 5120) * MIB; }
static int is_lost(int card) { return number(card, "lost", !folder() && card == 1); }

static int status(long handle) {
    while (number(card_of(handle), "hang", 0)) usleep(20000);
    return is_lost(card_of(handle)) ? GPU_IS_LOST : SUCCESS;
}

static int is_alive(unsigned pid) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%u/exe", pid);
    return access(path, F_OK) == 0;
}

static unsigned processes(int card, struct process *found, unsigned *percents) {
    unsigned n = 0, pid;
    DIR *listing = folder() ? opendir(folder()) : NULL;
    for (struct dirent *entry; listing && n < MOST && (entry = readdir(listing));) {
        int own;
        char path[4096];
        if (sscanf(entry->d_name, "%d.process.%u", &own, &pid) != 2 || own != card || !is_alive(pid)) continue;
        FILE *file = fopen(path_of(path, -1, entry->d_name), "r");
        u64 mib;
        if (file && fscanf(file, "%llu %u", &mib, &percents[n]) == 2)
            found[n++] = (struct process){pid + number(-1, "pid_shift", 0), mib * MIB, -1, -1};
        if (file) fclose(file);
    }
    if (listing) closedir(listing);
    return n;
}

static u64 used(int card) {
    struct process found[MOST];
    unsigned percents[MOST];
    u64 sum = (u64)number(card, "display", 0) * MIB;
    for (unsigned n = processes(card, found, percents); n--;) sum += found[n].memory;
    return sum;
}

static int give(const struct process *found, unsigned n, unsigned *room, struct process *list) {
    int fits = n <= *room;
    *room = n;
    if (fits && n) memcpy(list, found, n * sizeof *found);
    return fits ? SUCCESS : INSUFFICIENT_SIZE;
}

static int computing(long handle, unsigned *room, struct process *list) {
    struct process found[MOST];
    unsigned percents[MOST];
    return status(handle) ?: give(found, processes(card_of(handle), found, percents), room, list);
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "stand-in"), SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *cards) { return *cards = count(), SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { return status(*handle = index + 1); }

int nvmlDeviceGetUUID(long handle, char *text, unsigned size) {
    int card = card_of(handle);
    snprintf(text, size, "%s-00000000-0000-0000-0000-%012x", card < FIRST_INSTANCE ? "GPU" : "MIG", card);
    return status(handle);
}

int nvmlDeviceGetName(long handle, char *text, unsigned size) {
    if (card_of(handle) < FIRST_INSTANCE) snprintf(text, size, "NVIDIA A%ld00", handle);
    else snprintf(text, size, "NVIDIA A100 MIG 1g.5gb");
    return status(handle);
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned *rates) {
    struct process found[MOST];
    unsigned percents[MOST];
    if (card_of(handle) >= FIRST_INSTANCE) return NOT_SUPPORTED;
    rates[0] = rates[1] = 0;
    for (unsigned n = processes(card_of(handle), found, percents); n--;) rates[0] += percents[n];
    return status(handle);
}

int nvmlDeviceGetTemperature(long handle, int sensor, unsigned *degrees) {
    *degrees = number(card_of(handle), "temperature", 40 + sensor);
    return status(handle);
}

#ifdef OLD_DRIVER

int nvmlDeviceGetMemoryInfo(long handle, u64 *memory) {
    memory[0] = total(card_of(handle)), memory[2] = used(card_of(handle)), memory[1] = memory[0] - memory[2];
    return status(handle);
}

int nvmlDeviceGetComputeRunningProcesses_v2(long handle, unsigned *room, struct process *list) {
    return computing(handle, room, list);
}

#else

struct memory {
    unsigned version;
    u64 total, reserved, free, used;
};

int nvmlDeviceGetMemoryInfo_v2(long handle, struct memory *memory) {
    memory->total = total(card_of(handle)), memory->used = used(card_of(handle));
    memory->free = memory->total - memory->used;
    return status(handle);
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *room, struct process *list) {
    return computing(handle, room, list);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(long handle, unsigned *room, struct process *list) {
    struct process display = {1, (u64)number(card_of(handle), "display", 0) * MIB, -1, -1};
    return status(handle) ?: give(&display, display.memory > 0, room, list);
}

struct utilization {
    unsigned pid;
    u64 time;
    unsigned cores, memory, encoder, decoder;
};

int nvmlDeviceGetProcessUtilization(long handle, struct utilization *list, unsigned *room, u64 since) {
    struct process found[MOST];
    unsigned percents[MOST], busy = 0;
    for (unsigned n = processes(card_of(handle), found, percents); n--;) {
        if (percents[n] && list && busy < *room) list[busy] = (struct utilization){found[n].pid, since + 1, percents[n], 0, 0, 0};
        busy += percents[n] > 0;
    }
    int fits = list && busy <= *room;
    *room = busy;
    return !busy ? NOT_FOUND : fits ? SUCCESS : INSUFFICIENT_SIZE;
}

int nvmlDeviceGetPowerUsage(long handle, unsigned *milliwatts) { return *milliwatts = 75500, status(handle); }

int nvmlDeviceGetTotalEccErrors(long handle, int is_uncorrected, int is_aggregate, u64 *errors) {
    *errors = is_uncorrected && !is_aggregate ? number(card_of(handle), "ecc", 0) : 9;
    return status(handle);
}

struct pci {
    char legacy_name[16];
    unsigned domain, bus, device, ids[2];
    char name[32];
};

int nvmlDeviceGetPciInfo_v3(long handle, struct pci *pci) {
    *pci = (struct pci){.bus = number(card_of(handle), "bus", handle)};
    return status(handle);
}

int nvmlDeviceGetP2PStatus(long one, long other, int capability, int *answer) {
    enum { NVLINK = 2, JOINED = 0, UNSUPPORTED = 5 };
    long link = number(card_of(one), "link", 0);
    *answer = capability != NVLINK || (link && link == number(card_of(other), "link", 0)) ? JOINED : UNSUPPORTED;
    return SUCCESS;
}

int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending) {
    *current = *pending = number(card_of(handle), "mig", -1) >= 0;
    return status(handle);
}

int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *most) { return *most = 7, status(handle); }

int nvmlDeviceGetMigDeviceHandleByIndex(long handle, unsigned index, long *instance) {
    *instance = FIRST_INSTANCE + 10 * card_of(handle) + index + 1;
    return status(handle) ?: index < number(card_of(handle), "mig", 0) ? SUCCESS : NOT_FOUND;
}

/* A set holds the handle of one card. */
int nvmlEventSetCreate(long **set) { return *set = calloc(1, sizeof **set), SUCCESS; }
int nvmlEventSetFree(long *set) { return free(set), SUCCESS; }

enum { CRITICAL_XID = 8 };

int nvmlDeviceRegisterEvents(long handle, u64 kinds, long *set) {
    *set = handle;
    return kinds & CRITICAL_XID ? SUCCESS : NOT_SUPPORTED;
}

struct event {
    long handle;
    u64 kind, data;
};

int nvmlEventSetWait_v2(long *set, struct event *event, unsigned patience_ms) {
    char path[4096];
    *event = (struct event){*set, CRITICAL_XID, number(card_of(*set), "xid", 0)};
    if (!event->data) return usleep(patience_ms * 1000), TIMEOUT;
    unlink(path_of(path, card_of(*set), "xid"));
    return SUCCESS;
}

#endif

/* CUDA. It numbers the cards that work by their bus, or else the largest first. */

static int visible[MOST], visible_count, current;
static u64 allocated[MOST];

static int in_order(const void *one, const void *other) {
    int a = *(const int *)one, b = *(const int *)other;
    const char *order = getenv("CUDA_DEVICE_ORDER");
    if (!(order && !strcmp(order, "PCI_BUS_ID")) && total(a) != total(b)) return total(a) < total(b) ? 1 : -1;
    return number(a, "bus", a + 1) - number(b, "bus", b + 1);
}

int cuInit(unsigned flags) {
    int cards[MOST], n = 0;
    for (int card = 0; card < count(); card++)
        if (!is_lost(card)) cards[n++] = card;
    qsort(cards, n, sizeof *cards, in_order);
    char *names = strdup(getenv("CUDA_VISIBLE_DEVICES") ?: "0");
    for (char *name = strtok(names, ","); name; name = strtok(NULL, ",")) {
        if (strchr(name, '-')) visible[visible_count++] = strtol(strrchr(name, '-') + 1, NULL, 16);
        else if (atoi(name) < n) visible[visible_count++] = cards[atoi(name)];
    }
    return visible_count && !flags ? SUCCESS : 100;
}

static int show(unsigned percent) {
    char draft[4096], name[64], path[4096];
    snprintf(name, sizeof name, "draft.%d", getpid());
    FILE *file = fopen(path_of(draft, -1, name), "w");
    if (!file) return 999;
    fprintf(file, "%llu %u", allocated[current] / MIB, percent);
    fclose(file);
    snprintf(name, sizeof name, "process.%d", getpid());
    return rename(draft, path_of(path, visible[current], name)) || is_lost(visible[current]) ? 999 : SUCCESS;
}

int cuDeviceGetCount(int *cards) { return *cards = visible_count, SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, SUCCESS; }
int cuDeviceGetUuid_v2(unsigned char *uuid, int device) { return memset(uuid, 0, 16), uuid[15] = visible[device], SUCCESS; }
int cuDevicePrimaryCtxRetain(long *context, int device) { return *context = device + 1, SUCCESS; }
int cuCtxSetCurrent(long context) { return current = context - 1, SUCCESS; }
int cuMemAlloc_v2(u64 *address, size_t bytes) { return *address = 1, allocated[current] += bytes, show(0); }
int cuModuleLoadData(long *module) { return *module = 1, SUCCESS; }
int cuModuleGetFunction(long *function) { return *function = 1, SUCCESS; }
int cuLaunchKernel(void) { return show(50); }
int cuCtxSynchronize(void) { return usleep(50000), SUCCESS; }
