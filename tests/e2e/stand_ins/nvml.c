/* A libnvidia-ml.so.1 with three cards, of which the second has fallen off the bus. */
#include <stdio.h>

enum { SUCCESS = 0, GPU_IS_LOST = 15 };
struct memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 3;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) {
    *card = index + 1;
    return index == 1 ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetUUID(long card, char *text, unsigned size) {
    snprintf(text, size, "GPU-stand-in-%ld", card - 1);
    return SUCCESS;
}

int nvmlDeviceGetName(long card, char *text, unsigned size) {
    snprintf(text, size, "NVIDIA A%ld00", card);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(long card, struct memory *memory) {
    memory->total = memory->free = (unsigned long long)card << 30;
    return SUCCESS;
}
