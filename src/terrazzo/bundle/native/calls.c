/* Calls from C: checks the arguments, and names their variant as launcher/keys.py does. */

enum { KEY_BYTES = 8192 };

static char own_folder[PATH_MAX];
static bundle *own_bundle;
static pthread_once_t opened_once = PTHREAD_ONCE_INIT;

/* Now, before the working directory can change. The library is in lib/PLATFORM. */
__attribute__((constructor)) static void find_own_folder(void) {
  Dl_info self;
  char path[PATH_MAX];
  const char *end = dladdr(own_folder, &self) ? strrchr(self.dli_fname, '/') : NULL;
  if (!end) return;
  snprintf(path, sizeof path, "%.*s/../..", (int)(end - self.dli_fname), self.dli_fname);
  if (!realpath(path, own_folder)) own_folder[0] = 0;
}

static void open_own_bundle(void) { API(open)(own_folder, &own_bundle); }

static int require_own_bundle(void) {
  pthread_once(&opened_once, open_own_bundle);
  if (own_bundle) return TERRAZZO_OK;
  return FAIL(TERRAZZO_CANNOT_RUN, "cannot read %s/index.tsv; the library should stay in its bundle", own_folder);
}

EXPORT const char *API(target)(const terrazzo_device *device) {
  const char *flavour;
  return require_own_bundle() || API(choose)(own_bundle, device, &flavour) ? NULL : flavour;
}

static int read_tensor(const char *name, const terrazzo_tensor *tensor, char *key, uint64_t **slot) {
  int ndim = tensor->ndim, is_empty = 0;
  if (!tensor->dtype || ndim < 0 || ndim > TERRAZZO_MAX_AXES)
    return FAIL(TERRAZZO_BAD_VALUE, "%s should have a dtype, and 0 to %d axes", name, TERRAZZO_MAX_AXES);
  *(*slot)++ = (uint64_t)tensor->data;
  for (int axis = 0; axis < ndim; axis++) {
    if (tensor->shape[axis] < 0) return FAIL(TERRAZZO_BAD_VALUE, "%s has a negative size on axis %d", name, axis);
    is_empty |= !tensor->shape[axis];
    (*slot)[axis] = tensor->shape[axis], (*slot)[ndim + axis] = tensor->strides[axis];
  }
  *slot += 2 * ndim;
  if (!tensor->data && !is_empty) return FAIL(TERRAZZO_BAD_VALUE, "%s has no memory", name);
  int is_strided = ndim && !is_empty && tensor->strides[ndim - 1] != 1 && tensor->shape[ndim - 1] > 1;
  append(key, KEY_BYTES, "%s[%.*s%s]", tensor->dtype, ndim ? 2 * ndim - 1 : 0, ":,:,:,:,:,:,:,:", is_strided ? ":" : "");
  return TERRAZZO_OK;
}

EXPORT int API(call)(const char *name, const terrazzo_device *device, const terrazzo_argument *arguments, int count) {
  static const char *const SCALARS[] = {[TERRAZZO_INT] = "int", [TERRAZZO_FLOAT] = "float", [TERRAZZO_BOOL] = "bool"};
  if (!name || count < 0 || count > MAX_SLOTS || (count && !arguments))
    return FAIL(TERRAZZO_BAD_VALUE, "a call should have a kernel's name, and 0 to %d arguments", MAX_SLOTS);
  TRY(require_own_bundle());
  char key[KEY_BYTES] = "";
  uint64_t slots[1 + count * (1 + 2 * TERRAZZO_MAX_AXES)], *slot = slots;
  for (const terrazzo_argument *each = arguments; each < arguments + count; each++) {
    if (!each->name || (unsigned)each->kind > TERRAZZO_CONSTANT)
      return FAIL(TERRAZZO_BAD_VALUE, "argument %d should have a name and a kind", (int)(each - arguments));
    if ((each->kind == TERRAZZO_TENSOR || each->kind == TERRAZZO_CONSTANT) && !each->pointer) continue;
    append(key, KEY_BYTES, "%s%s=", *key ? " " : "", each->name);
    if (each->kind == TERRAZZO_TENSOR) {
      TRY(read_tensor(each->name, each->pointer, key, &slot));
    } else if (each->kind == TERRAZZO_CONSTANT) {
      append(key, KEY_BYTES, "%s", (const char *)each->pointer);
    } else {
      append(key, KEY_BYTES, "%s", SCALARS[each->kind]);
      if (each->kind == TERRAZZO_FLOAT) memcpy(slot++, &each->real, 8);
      else *slot++ = each->kind == TERRAZZO_BOOL ? !!each->integer : each->integer;
    }
  }
  program *code;
  TRY(API(find)(own_bundle, name, key, device, &code));
  return API(run)(code, slots, device);
}
