/* The arithmetic of reductions. Nothing here needs the GIL, or aligned memory. */

#pragma once
#include <stdbool.h>
#include <stddef.h>

/* A kernel is a number that stands for an operator and a dtype. Returns -1 if there is none. */
int find_kernel(const char *operator, const char * dtype);

/* The size of its elements, or 0 if the number is no kernel's. */
size_t kernel_itemsize(long long kernel);

typedef struct {
    const char **operands;
    size_t count;
    char *total; /* It may be one of the operands. */
    size_t size; /* Of each, in bytes. */
    long long divisor;
} Operation;

/* `portable` keeps to the instructions that every processor has. */
void combine(int kernel, Operation operation, bool portable);

/* Between float32 and the half-precision dtype of `kernel`. */
void widen(int kernel, char *floats, const char *halves, size_t length);
void narrow(int kernel, char *halves, const char *floats, size_t length);

void detect_processor(void);
