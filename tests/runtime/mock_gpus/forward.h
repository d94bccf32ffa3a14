/* The mock drivers pass each call, as words, to the machine in machine.py. */
#include <stdint.h>
#include <string.h>

int (*machine)(const char *action, const uint64_t *words);
int is_idle; /* whether every call succeeds at once and does nothing, for timing the caller */

#define W(value) ((uint64_t)(value))
#define ASK(action, ...) (is_idle ? 0 : machine(action, (const uint64_t[16]){__VA_ARGS__}))
