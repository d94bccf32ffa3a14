/* Which NUMA node each of a pool's threads belongs to. host/numa.py chooses the nodes, and cuts weights to match. */
#include <sched.h>

#include "job.h"

static int64_t cpus_in(const tzrt_cpus *cpus) {
  int64_t count = 0;
  for (size_t n = 0; n < COUNT(cpus->bits); n++) count += __builtin_popcountll(cpus->bits[n]);
  return count;
}

tzrt_seat tzrt_seat_of(const tzrt_nodes *nodes, int64_t thread, int64_t threads) {
  tzrt_seat seat = {.thread = thread, .node_end = nodes ? 0 : threads};
  if (!nodes) return seat;
  int64_t total = 0, so_far = 0;
  for (int64_t n = 0; n < nodes->count; n++) total += cpus_in(&nodes->cpus[n]);
  for (int64_t n = 0; seat.node_end <= thread; n++) {
    so_far += cpus_in(seat.cpus = &nodes->cpus[n]);
    seat.node_begin = seat.node_end;
    seat.node_end = cut(threads, so_far, total);
  }
  return seat;
}

#ifdef __linux__
_Static_assert(sizeof(tzrt_cpus) == sizeof(cpu_set_t), "a node's CPUs are a cpu_set_t");

/* Narrows this thread's affinity to a node, and never widens it. Within the node, the scheduler stays free. */
static bool narrow_affinity(const tzrt_cpus *cpus, cpu_set_t *before) {
  cpu_set_t both;
  if (sched_getaffinity(0, sizeof *before, before)) return false;
  CPU_AND(&both, before, (const cpu_set_t *)cpus);
  return CPU_COUNT(&both) && !sched_setaffinity(0, sizeof both, &both);
}

void tzrt_bind_to_node(const tzrt_seat *seat) {
  if (seat->cpus) narrow_affinity(seat->cpus, &(cpu_set_t){0});
}

void tzrt_visit_node(const tzrt_seat *seat) {
  cpu_set_t before;
  if (!seat->cpus || CPU_ISSET(sched_getcpu(), (const cpu_set_t *)seat->cpus)) return;
  if (narrow_affinity(seat->cpus, &before)) sched_setaffinity(0, sizeof before, &before);
}
#else
void tzrt_bind_to_node(const tzrt_seat *seat) {}
void tzrt_visit_node(const tzrt_seat *seat) {}
#endif
