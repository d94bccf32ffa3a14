/* The mock drivers pass each call, as words, to the machine in machine.py. */
#include <stdint.h>
#include <string.h>

int (*machine)(const char *action, const uint64_t *words);

#define W(value) ((uint64_t)(value))
#define ASK(action, ...) machine(action, (const uint64_t[16]){__VA_ARGS__})
