#include <mila_compute.h>

#include <stdio.h>
#include <string.h>

int main(void) {
    mila_resource* memory = NULL;
    void* block = NULL;
    void* huge = NULL;
    mila_statistics figures;
    if (mila_resource_open(MILA_MEMORY_CPU, 0, &memory) || mila_allocate(memory, 5, NULL, &block) ||
        mila_copy(block, memory, "Mila", NULL, 5, NULL) || mila_get_statistics(memory, &figures) ||
        mila_allocate(memory, SIZE_MAX / 2, NULL, &huge) != MILA_ERROR_OUT_OF_MEMORY) {
        return 1;
    }
    printf("%s %s: %s\n", (const char*)block, mila_version(), mila_last_error());
    mila_free(memory, block, 5, NULL);
    mila_resource_close(memory);
    return figures.live_bytes == 5 && strstr(mila_last_error(), "CPU memory") != NULL ? 0 : 1;
}
