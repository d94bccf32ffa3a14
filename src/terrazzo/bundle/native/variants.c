/* Chooses a build for the machine, and finds and runs its variants. listings.py writes the index. */

enum { FIELDS = 6 };

/* A line of the index. Flavours come best first. */
typedef struct {
  union {
    char *fields[FIELDS];
    struct { char *kind, *name, *platform, *features, *caps, *facts; } flavour;
    struct { char *kind, *flavour, *kernel, *arguments, *file, *writes; } variant;
  };
  program *loaded;
} line;

typedef struct {
  char folder[PATH_MAX];
  const char *cpu_flavour;
  size_t count;
  line lines[];
} bundle;

EXPORT int API(open)(const char *folder, bundle **result) {
  char *text;
  size_t count = 0;
  TRY(read_file(folder, "index.tsv", &text));
  for (const char *at = text; *at; at++) count += *at == '\n';
  bundle *opened = calloc(1, sizeof *opened + count * sizeof(line));
  if (!opened) return NO_MEMORY();
  snprintf(opened->folder, sizeof opened->folder, "%s", folder);
  for (; opened->count < count; opened->count++) {
    char *rest = strsep(&text, "\n");
    for (int n = 0; n < FIELDS; n++) opened->lines[opened->count].fields[n] = rest ? strsep(&rest, "\t") : "";
  }
  *result = opened;
  return TERRAZZO_OK;
}

#define EACH_LINE(opened, type, each)                                         \
  for (line *each = (opened)->lines; each < (opened)->lines + (opened)->count; each++) \
    if (!strcmp(each->fields[0], type))

/* Adds to the message why a CPU's flavour cannot run here, if it cannot. */
static int suits_cpu(const line *each) {
  char word[64], cap[64] = "";
  const char *setting = getenv("TERRAZZO_CPU");
  int length, is_allowed = !setting || sscanf(setting, "%63s", cap) < 1;
  for (const char *at = each->flavour.caps; sscanf(at, "%63s%n", word, &length) == 1; at += length)
    is_allowed |= !strcasecmp(word, cap);
  if (!is_allowed) return ADD_TO_ERROR("; TERRAZZO_CPU=%s rules out %s", cap, each->flavour.name), 0;
  for (const char *at = each->flavour.features; sscanf(at, "%63s%n", word, &length) == 1; at += length)
    if (!has_feature(word)) return ADD_TO_ERROR("; %s needs %s", each->flavour.name, word), 0;
  return 1;
}

/* Call it with the lock held. All kernels take one flavour, since they share the layouts of packed weights. */
static int choose(bundle *opened, const terrazzo_device *device, gpu **unit, const char **flavour) {
  *unit = NULL;
  if (device && device->backend != TERRAZZO_CPU) TRY(find_gpu(device, unit));
  else if ((*flavour = opened->cpu_flavour)) return TERRAZZO_OK;
  (void)FAIL(0, "the bundle has no code for this %s", *unit ? "GPU, " : "CPU");
  if (*unit) ADD_TO_ERROR("%s", (*unit)->chip);
  EACH_LINE(opened, "flavour", each) {
    int is_for_cpus = !!*each->flavour.caps;
    if (strcmp(each->flavour.platform, PLATFORM) || is_for_cpus == !!*unit) continue;
    if (*unit ? strcmp(each->flavour.name, (*unit)->chip) : !suits_cpu(each)) continue;
    *flavour = each->flavour.name;
    if (!*unit) opened->cpu_flavour = *flavour;
    return TERRAZZO_OK;
  }
  ADD_TO_ERROR(". It was built for:");
  EACH_LINE(opened, "flavour", each) ADD_TO_ERROR(" %s", each->flavour.name);
  return TERRAZZO_CANNOT_RUN;
}

EXPORT int API(choose)(bundle *opened, const terrazzo_device *device, const char **flavour) {
  gpu *unit;
  take_lock();
  int status = choose(opened, device, &unit, flavour);
  drop_lock();
  return status;
}

/* A file is named after its contents, so the loader never mistakes a new one for one that it has. */
static int load(bundle *opened, line *found, gpu *unit, program **result) {
  for (*result = found->loaded; *result; *result = (*result)->next)
    if ((*result)->unit == unit) return TERRAZZO_OK;
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", opened->folder, found->variant.file);
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  entry main = library ? dlsym(library, "terrazzo_program") : NULL;
  const launch_table *table = main && unit ? dlsym(library, "terrazzo_launches") : &(launch_table){0};
  if (!main || !table) return FAIL(TERRAZZO_CANNOT_RUN, "%s; if the bundle was replaced, load it again", dlerror());
  program *code = calloc(1, sizeof *code + table->count * sizeof(loaded_kernel));
  if (!code) return NO_MEMORY();
  code->main = main, code->unit = unit, code->next = found->loaded;
  snprintf(code->folder, sizeof code->folder, "%.*s", (int)(strrchr(path, '/') - path), path);
  for (int n = 0; n < table->count; n++) code->kernels[n].outline = table->kernels + n;
  *result = found->loaded = code;
  return TERRAZZO_OK;
}

static int find(bundle *opened, const char *name, const char *arguments, const terrazzo_device *device,
                program **result) {
  gpu *unit;
  const char *flavour;
  TRY(choose(opened, device, &unit, &flavour));
#define EACH_VARIANT(each) \
  EACH_LINE(opened, "variant", each) if (!strcmp(each->variant.kernel, name) && !strcmp(each->variant.flavour, flavour))
  EACH_VARIANT(each) if (!strcmp(each->variant.arguments, arguments)) return load(opened, each, unit, result);
  (void)FAIL(0, "%s was not built for %s with\n  %s\nIts variants are:", name, flavour, arguments);
  EACH_VARIANT(each) ADD_TO_ERROR("\n  %s", each->variant.arguments);
  return TERRAZZO_BAD_VALUE;
}

EXPORT int API(find)(bundle *opened, const char *name, const char *arguments, const terrazzo_device *device,
                     program **result) {
  take_lock();
  int status = find(opened, name, arguments, device, result);
  drop_lock();
  return status;
}

EXPORT int API(run)(program *code, const uint64_t *slots, const terrazzo_device *device) {
  return code->unit ? run_on_gpu(code, slots, device) : run_on_cpu(code->main, slots);
}

/* `call` is the program, the number of slots, that of addresses, the slot of each address, and the slots. */
EXPORT int API(repeat)(const uint64_t *call, const uint64_t *addresses, const terrazzo_device *device) {
  uint64_t slots[call[1] + 1];
  memcpy(slots, call + 3 + call[2], 8 * call[1]);
  for (uint64_t n = 0; n < call[2]; n++) slots[call[3 + n]] = addresses[n];
  return API(run)((program *)call[0], slots, device);
}
