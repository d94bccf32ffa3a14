/* Whatever a stream or a graph runs has a program's signature. These are the programs that are not compiled from
 * Python: copies, fills, and the steps of a graph. runtime/streams/cpu.py packs their slots. */
#include <string.h>

#include "internal.h"

/* Copies and fills. The first slot is the number of bytes, which a profile shows. */

typedef struct {
  int64_t size, to_stride, from_stride; /* strides are in bytes */
} axis;

typedef struct {
  size_t bytes;
  char *to;
  const char *from;
  size_t contiguous_bytes, axis_count;
  axis axes[]; /* the outermost first */
} copy;

static void copy_from_axis(const copy *whole, size_t level, char *to, const char *from) {
  if (level == whole->axis_count) {
    memmove(to, from, whole->contiguous_bytes);
    return;
  }
  const axis *along = &whole->axes[level];
  for (int64_t index = 0; index < along->size; index++)
    copy_from_axis(whole, level + 1, to + index * along->to_stride, from + index * along->from_stride);
}

void tzrt_copy_callback(void *slots) {
  const copy *whole = slots;
  copy_from_axis(whole, 0, whole->to, whole->from);
}

int32_t tzrt_copy_program(tzrt_context *context, const uint64_t *slots) {
  tzrt_copy_callback((void *)slots);
  return TERRAZZO_OK;
}

int32_t tzrt_stream_copy(tzrt_stream *stream, void *to, const void *from, size_t bytes) {
  return tzrt_stream_launch(stream, tzrt_copy_program, &(copy){bytes, to, from, bytes, 0}, sizeof(copy));
}

typedef struct {
  size_t bytes;
  char *to;
  uint32_t pattern;
} fill;

int32_t tzrt_fill_program(tzrt_context *context, const uint64_t *slots) {
  const fill whole = *(const fill *)slots;
  size_t done = 0;
  for (; done + sizeof whole.pattern <= whole.bytes; done += sizeof whole.pattern)
    memcpy(whole.to + done, &whole.pattern, sizeof whole.pattern);
  memcpy(whole.to + done, &whole.pattern, whole.bytes % sizeof whole.pattern);
  return TERRAZZO_OK;
}

int32_t tzrt_stream_fill(tzrt_stream *stream, void *to, uint32_t pattern, size_t bytes) {
  return tzrt_stream_launch(stream, tzrt_fill_program, &(fill){bytes, to, pattern}, sizeof(fill));
}

/* Graphs */

typedef struct {
  tzrt_program program;
  const uint64_t *slots;
} step;

typedef struct {
  size_t step_count;
  const step *steps;
  size_t branch_count;
  tzrt_stream *const *branches; /* the streams that the steps queue work on */
  uint64_t may_hold_threads;    /* whether no step waits, or runs Python, which may want OpenMP's threads itself */
} graph;

/* The steps stop at the first failure. Once one has needed OpenMP's threads, the rest share one parallel region. */
static int32_t run_steps(tzrt_context *context, const uint64_t *slots) {
  graph rest = *(const graph *)slots;
  for (uint64_t regions = cpu_context(context)->regions_ended; rest.step_count; rest.step_count--, rest.steps++) {
    if (rest.may_hold_threads && cpu_context(context)->regions_ended != regions) {
      rest.may_hold_threads = false;
      return tzrt_call_in_one_region(context, run_steps, (const uint64_t *)&rest);
    }
    TRY(tzrt_call_traced(context, rest.steps->program, rest.steps->slots));
  }
  return TERRAZZO_OK;
}

/* The branches are waited for even after a failure. */
int32_t tzrt_graph_program(tzrt_context *context, const uint64_t *slots) {
  const graph *plan = (const graph *)slots;
  char dropped[TZRT_MESSAGE_BYTES];
  int32_t status = run_steps(context, slots);
  for (size_t n = 0; n < plan->branch_count; n++) {
    if (status) tzrt_stream_finish(plan->branches[n], dropped);
    else status = tzrt_stream_finish(plan->branches[n], context->message);
  }
  return status;
}

/* The slots are a stream, then a graph to queue on it. */
int32_t tzrt_branch_program(tzrt_context *context, const uint64_t *slots) {
  return tzrt_stream_launch((tzrt_stream *)slots[0], tzrt_graph_program, slots + 1, sizeof(graph));
}

/* The slots are a stream and an event. */
int32_t tzrt_record_program(tzrt_context *context, const uint64_t *slots) {
  tzrt_event_record((tzrt_event *)slots[1], (tzrt_stream *)slots[0]);
  return TERRAZZO_OK;
}

/* The slots are a stream, or null for the thread that runs the graph, and an event. */
int32_t tzrt_wait_program(tzrt_context *context, const uint64_t *slots) {
  const tzrt_event *event = (const tzrt_event *)slots[1];
  if (slots[0]) return tzrt_stream_wait_event((tzrt_stream *)slots[0], event);
  tzrt_event_synchronize(event);
  return TERRAZZO_OK;
}
