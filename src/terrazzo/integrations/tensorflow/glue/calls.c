#include "calls.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

// The programs and the ops, which Python hands over before it registers any kernel.
typedef struct {
  const char *name;
  TF_DataType dtype;
  tzrt_program entry;
} Compiled;

// Each ends with a null name.
static const Compiled *programs;
static const Op *ops;

EXPORTED void terrazzo_set_tables(const Compiled *compiled, const Op *rows) { programs = compiled, ops = rows; }

static const Op *op_named(const char *name, size_t length) {
  for (const Op *op = ops; op->name; op++)
    if (*op->name == *name && !strncmp(op->name, name, length) && !op->name[length]) return op;
  return NULL;
}

int64_t variant_of(const char *op) { return op_named(op, strlen(op))->variant; }

bool is_fine(const Call *call) { return TF_GetCode(call->status) == TF_OK; }

void refuse(Call *call, const char *format, ...) {
  if (!is_fine(call)) return;
  char message[4 * sizeof(Text)];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  TF_SetStatus(call->status, TF_INVALID_ARGUMENT, message);
}

double attribute(const Call *call, int place) { return call->node->attributes[place]; }

static void append(Call *call, List *list, int64_t word) {
  if (list->count == list->capacity) {
    size_t capacity = 2 * list->capacity + 64;
    int64_t *words = realloc(list->words, capacity * sizeof word);
    if (!words) return require_room(false, call->status);
    list->words = words, list->capacity = capacity;
  }
  list->words[list->count++] = word;
}

// Shapes

Text shown(const Shape *shape) {
  Text result = {"["};
  size_t used = 1, longest_item = sizeof ", -9223372036854775807...]";
  int axis = 0;
  for (; axis < shape->rank && used + longest_item < sizeof result; axis++)
    used += sprintf(result.text + used, "%s%" PRId64, axis ? ", " : "", shape->sizes[axis]);
  strcat(result.text, axis < shape->rank ? "...]" : "]");
  return result;
}

// Unsigned, since the other axes of an empty tensor may multiply to anything.
int64_t product(const Shape *shape, int first_axis, int end_axis) {
  uint64_t result = 1;
  for (int axis = first_axis; axis < end_axis; axis++) result *= shape->sizes[axis];
  return result;
}

int64_t size_from_end(const Shape *shape, int place) {
  return place <= shape->rank ? shape->sizes[shape->rank - place] : 1;
}

bool is_same(const Shape *a, const Shape *b) {
  return a->rank == b->rank && !memcmp(a->sizes, b->sizes, a->rank * sizeof *a->sizes);
}

void require_same(Call *call, const Shape *first, const Shape *other, int index) {
  if (!is_same(first, other))
    refuse(call, "input 0 has shape %s and input %d has %s; they should be equal", shown(first).text, index,
           shown(other).text);
}

void add_axis(Call *call, Shape *shape, int64_t size) {
  if (shape->rank < MAX_RANK) shape->sizes[shape->rank++] = size;
  else refuse(call, "the result would have more than %d axes", MAX_RANK);
}

void add_axes(Call *call, Shape *shape, const Shape *source, int first_axis, int end_axis) {
  for (int axis = first_axis; axis < end_axis; axis++) add_axis(call, shape, source->sizes[axis]);
}

int axis_within(Call *call, int64_t axis, int rank) {
  if (-rank <= axis && axis < rank) return axis < 0 ? axis + rank : axis;
  refuse(call, "the axis is %" PRId64 "; for %d axes it should be in [%d, %d)", axis, rank, -rank, rank);
  return 0;
}

// Tensors

// The context holds the memory for the rest of the call.
static Tensor read_and_release(TF_Tensor *handle) {
  if (!handle) return (Tensor){.dtype = TF_FLOAT, .shape = {1}};
  Tensor tensor = {TF_TensorData(handle), TF_TensorType(handle), TF_TensorElementCount(handle), {TF_NumDims(handle)}};
  for (int axis = 0; axis < tensor.shape.rank; axis++) tensor.shape.sizes[axis] = TF_Dim(handle, axis);
  TF_DeleteTensor(handle);
  return tensor;
}

static Tensor noted(Call *call, Tensor tensor, bool is_written) {
  Access access = {tensor.data, tensor.count * TF_DataTypeSize(tensor.dtype), is_written};
  call->accesses[call->access_count++ % (sizeof call->accesses / sizeof access)] = access;
  return tensor;
}

static _Thread_local Call *current;

bool is_in_an_op(void) { return current; }

// TensorFlow calls this before an update of a variable whose value is still held elsewhere.
static void copy_variable(TF_OpKernelContext *, TF_Tensor *source, TF_Tensor *destination) {
  Tensor from = noted(current, read_and_release(source), false);
  Tensor to = noted(current, read_and_release(destination), true);
  copy_tensor(current, &to, &from);
}

static Tensor variable(Call *call, int index) {
  TF_Tensor *handle = NULL;
  TF_Status *unread = TF_NewStatus();
  if (is_fine(call))
    TF_GetInputTensorFromVariable(call->context, index, true, false, false, copy_variable, &handle, unread);
  TF_DeleteStatus(unread);
  if (!handle && is_fine(call)) TF_SetStatus(call->status, TF_FAILED_PRECONDITION, "the variable has no value");
  Tensor tensor = read_and_release(handle);
  if (tensor.dtype != call->node->dtype) refuse(call, "the variable's dtype should be that of the op");
  return tensor;
}

Tensor host_input(Call *call, int index) {
  TF_Tensor *handle = NULL;
  if (is_fine(call)) TF_GetInput(call->context, index, &handle, call->status);
  return read_and_release(handle);
}

Tensor input(Call *call, int index) {
  bool is_variable = TF_InputDatatype(call->context, index) == TF_RESOURCE;
  return noted(call, is_variable ? variable(call, index) : host_input(call, index), is_variable);
}

int64_t integer_at(const Tensor *integers, int64_t index) {
  switch (integers->dtype) {
    case TF_INT32: return ((int32_t *)integers->data)[index];
    case TF_INT16: return ((int16_t *)integers->data)[index];
    case TF_INT8: return ((int8_t *)integers->data)[index];
    case TF_UINT8: return ((uint8_t *)integers->data)[index];
    default: return ((int64_t *)integers->data)[index];
  }
}

int64_t host_scalar(Call *call, int index, const char *name) {
  Tensor scalar = host_input(call, index);
  if (scalar.count == 1) return integer_at(&scalar, 0);
  refuse(call, "%s has shape %s; it should be a scalar", name, shown(&scalar.shape).text);
  return 0;
}

Shape host_vector(Call *call, int index, const char *name, int length) {
  Tensor vector = host_input(call, index);
  Shape values = {};
  if (length >= 0 && (vector.shape.rank != 1 || vector.count != length))
    refuse(call, "%s has shape %s; it should be [%d]", name, shown(&vector.shape).text, length);
  if (vector.shape.rank > 1) refuse(call, "%s has shape %s; it should be a vector", name, shown(&vector.shape).text);
  for (int64_t each = 0; each < vector.count && is_fine(call); each++)
    add_axis(call, &values, integer_at(&vector, each));
  return values;
}

// TensorFlow would abort at a bad shape.
static int64_t bytes_of(Call *call, TF_DataType dtype, const Shape *shape) {
  int64_t bytes = TF_DataTypeSize(dtype);
  for (int axis = 0; axis < shape->rank; axis++)
    if (shape->sizes[axis] < 0 || __builtin_mul_overflow(bytes, shape->sizes[axis], &bytes))
      refuse(call, "the result would have shape %s, which is negative or too large", shown(shape).text);
  return bytes;
}

static bool adopt(Call *call, TF_Tensor *handle, Tensor *output) {
  *output = noted(call, read_and_release(handle), true);
  return is_fine(call) && output->count;
}

bool allocate_output(Call *call, int index, const Shape *shape, Tensor *output) {
  TF_DataType dtype = TF_ExpectedOutputDataType(call->context, index);
  int64_t bytes = bytes_of(call, dtype, shape);
  if (!is_fine(call)) return adopt(call, NULL, output);
  return adopt(call, TF_AllocateOutput(call->context, index, dtype, shape->sizes, shape->rank, bytes, call->status),
               output);
}

bool allocate_in_place(Call *call, const Shape *shape, Tensor *output) {
  int inputs = TF_NumInputs(call->context);
  bytes_of(call, TF_ExpectedOutputDataType(call->context, 0), shape);
  if (!is_fine(call)) return adopt(call, NULL, output);
  return adopt(call, TF_ForwardInputOrAllocateOutput(call->context, (int[]){0, 1}, inputs > 1 ? 2 : 1, 0, shape->sizes,
                                                     shape->rank, NULL, call->status), output);
}

static void *allocate_bytes(Call *call, tzrt_stream *stream, int64_t bytes) {
  void *data = is_fine(call) ? allocate_block(stream, bytes) : NULL;
  if (is_fine(call)) require_room(data, call->status);
  append(call, &call->temporaries, (intptr_t)data);
  return data;
}

bool allocate_temporary(Call *call, TF_DataType dtype, const Shape *shape, Tensor *temporary) {
  void *data = allocate_bytes(call, compute, bytes_of(call, dtype, shape));
  *temporary = noted(call, (Tensor){data, dtype, data ? product(shape, 0, shape->rank) : 0, *shape}, true);
  return temporary->count;
}

// Launches

// What precedes a program's slots in the queue.
typedef struct {
  const char *op;  // a profile shows it
  tzrt_program program;
  char *workspace;
  int64_t workspace_bytes, job_words;
} Header;

enum { HEADER_WORDS = sizeof(Header) / sizeof(int64_t) };

void pass_integer(Call *call, int64_t value) {
  while (call->slots.count < HEADER_WORDS && is_fine(call)) append(call, &call->slots, 0);
  append(call, &call->slots, value);
}

void pass_words(Call *call, size_t count, const int64_t *words) {
  for (size_t each = 0; each < count; each++) pass_integer(call, words[each]);
}

void pass_strided(Call *call, void *data, int rank, const int64_t *sizes, const int64_t *strides) {
  pass_integer(call, (intptr_t)data);
  pass_words(call, rank, sizes);
  pass_words(call, rank, strides);
}

void pass_dense(Call *call, void *data, int rank, const int64_t *sizes) {
  int64_t strides[rank], stride = 1;
  for (int axis = rank - 1; axis >= 0; stride *= sizes[axis--]) strides[axis] = stride;
  pass_strided(call, data, rank, sizes, strides);
}

static int64_t aligned(int64_t bytes) { return (bytes | 63) + 1; }

// Only the compute stream's thread uses these.
static Header running;
static void *(*allocate_unreserved)(tzrt_context *, int64_t, const char *);

static void *allocate_reserved(tzrt_context *context, int64_t bytes, const char *name) {
  if (aligned(bytes) > running.workspace_bytes) return allocate_unreserved(context, bytes, name);
  running.workspace_bytes -= aligned(bytes);
  return running.workspace + running.workspace_bytes;
}

EXPORTED int32_t terrazzo_run_op(tzrt_context *context, const uint64_t *slots) {
  running = *(const Header *)slots, slots += HEADER_WORDS;
  if (context->allocate != allocate_reserved)
    allocate_unreserved = context->allocate, context->allocate = allocate_reserved;
  uint64_t memory_and_job[] = {0, INT64_MAX, 1, (uintptr_t)slots, running.job_words, 1};
  return running.program(context, running.job_words ? memory_and_job : slots);
}

static tzrt_program program_named(const char *name, TF_DataType dtype) {
  const Compiled *each = programs;
  while (each->name && (each->dtype != dtype || strcmp(each->name, name))) each++;
  return each->entry;
}

static void enqueue(Call *call, Header header) {
  List *slots = &call->slots;
  unsigned most = sizeof call->accesses / sizeof(Access),
           accesses = call->access_count < most ? call->access_count : most;
  header.op = call->node->op->name;
  if (is_fine(call)) {
    memcpy(slots->words, &header, sizeof header);
    LOGGED(compute, header.op, call->accesses, accesses,
           require_room(!tzrt_stream_launch(compute, terrazzo_run_op, slots->words, slots->count * sizeof(int64_t)),
                        call->status));
  }
  slots->count = 0;
}

void launch(Call *call, const char *program, TF_DataType dtype) {
  enqueue(call, (Header){.program = program_named(program, dtype)});
}

void launch_job(Call *call, const char *program, TF_DataType dtype) {
  enqueue(call, (Header){.program = program_named(program, dtype), .job_words = call->slots.count - HEADER_WORDS});
}

// A run that launches nothing finds how much workspace a program takes.
typedef struct {
  tzrt_context services;
  Call *call;
  int64_t bytes;
} DryRun;

static void skip_launch(tzrt_context *, tzrt_task, void *, int64_t) {}
static void skip_release(tzrt_context *) {}
static int64_t count_workers(tzrt_context *) { return tzrt_get_num_threads() ?: 1; }

// The memory is real, since a program may write a plan into its workspace.
static void *allocate_dry(tzrt_context *context, int64_t bytes, const char *) {
  DryRun *dry = (DryRun *)context;
  dry->bytes += aligned(bytes);
  return allocate_bytes(dry->call, NULL, bytes);
}

static void free_temporaries(Call *call, size_t kept, tzrt_stream *stream) {
  while (call->temporaries.count > kept) tzrt_free(stream, (void *)call->temporaries.words[--call->temporaries.count]);
}

// The workspace is reserved now, so that the op itself reports a lack of memory.
void launch_with_workspace(Call *call, const char *name) {
  if (!is_fine(call)) return;
  tzrt_program program = program_named(name, call->node->dtype);
  size_t kept = call->temporaries.count;
  DryRun dry = {{skip_launch, count_workers, allocate_dry, skip_release}, call};
  int32_t error = program(&dry.services, (uint64_t *)call->slots.words + HEADER_WORDS);
  if (error) TF_SetStatus(call->status, is_fine(call) ? TF_INTERNAL : TF_RESOURCE_EXHAUSTED, dry.services.message);
  free_temporaries(call, kept, NULL);
  enqueue(call, (Header){NULL, program, allocate_bytes(call, compute, dry.bytes), dry.bytes});
  free_temporaries(call, kept, compute);
}

FAMILY(synchronize) { finish_ops(call->status); }

// Kernels, as TensorFlow calls them

static void run_kernel(void *node, TF_OpKernelContext *context) {
  Call call = {context, TF_NewStatus(), node};
  current = &call;
  // Variables are an op's first inputs, and there are at most three.
  int variables = 0;
  while (variables < TF_NumInputs(context) && TF_InputDatatype(context, variables) == TF_RESOURCE) variables++;
  TF_VariableInputLockHolder *locks = NULL;
  if (variables)
    TF_MaybeLockVariableInputMutexesInOrder(context, true, false, (int[]){0, 1, 2}, variables, copy_variable, &locks,
                                            call.status);
  if (is_fine(&call)) report_failure(call.status);
  if (is_fine(&call)) call.node->op->family(&call);
  TF_ReleaseVariableInputLockHolder(locks);
  current = NULL;
  if (!is_fine(&call)) TF_OpKernelContext_Failure(context, call.status);
  free_temporaries(&call, 0, compute);
  free(call.temporaries.words);
  free(call.slots.words);
  TF_DeleteStatus(call.status);
}

// Only the serialised NodeDef has the op's name: field 2, after the node's own name in field 1.
static const Op *op_of(TF_OpKernelConstruction *node, TF_Status *status) {
  TF_Buffer *definition = TF_OpKernelConstruction_GetNodeDef(node, status);
  if (!definition) return NULL;
  const uint8_t *at = definition->data;
  if (*at == (1 << 3 | 2)) {
    size_t length = 0;
    for (int shift = 0; !shift || *at & 128; shift += 7) length |= (size_t)(*++at & 127) << shift;
    at += 1 + length;
  }
  const Op *op = op_named((const char *)at + 2, at[1]);
  TF_DeleteBuffer(definition);
  return op;
}

static double read_attribute(TF_OpKernelConstruction *node, const char *name, TF_Status *status) {
  int64_t integer;
  TF_OpKernelConstruction_GetAttrInt64(node, name, &integer, status);
  if (TF_GetCode(status) == TF_OK) return integer;
  TF_Bool flag;
  TF_OpKernelConstruction_GetAttrBool(node, name, &flag, status);
  if (TF_GetCode(status) == TF_OK) return flag;
  float real;
  TF_OpKernelConstruction_GetAttrFloat(node, name, &real, status);
  if (TF_GetCode(status) == TF_OK) return real;
  char format[8] = "";
  TF_OpKernelConstruction_GetAttrString(node, name, format, sizeof format - 1, status);
  return !strcmp(format, "NCHW");
}

static void *create_node(TF_OpKernelConstruction *construction) {
  TF_Status *status = TF_NewStatus();
  Node *node = calloc(1, sizeof *node);
  if (node && (node->op = op_of(construction, status))) {
    const Op *op = node->op;
    if (op->type_attribute) TF_OpKernelConstruction_GetAttrType(construction, op->type_attribute, &node->dtype, status);
    for (int each = 0; each < MAX_ATTRIBUTES && op->attributes[each]; each++)
      node->attributes[each] = read_attribute(construction, op->attributes[each], status);
  } else {
    require_room(false, status);
    TF_OpKernelConstruction_Failure(construction, status);
  }
  TF_DeleteStatus(status);
  return node;
}

// Registers one kernel. The lists of attributes that `dtypes` constrain, and of inputs on the host, end with null.
EXPORTED void terrazzo_register(const char *op, const char **attributes, const TF_DataType *dtypes,
                                const char **on_host) {
  TF_Status *status = TF_NewStatus();
  TF_KernelBuilder *builder = TF_NewKernelBuilder(op, DEVICE_TYPE, create_node, run_kernel, free);
  while (*attributes) TF_KernelBuilder_TypeConstraint(builder, *attributes++, *dtypes++, status);
  while (*on_host) TF_KernelBuilder_HostMemory(builder, *on_host++);
  TF_RegisterKernelBuilder(op, builder, status);
  TF_DeleteStatus(status);
}
