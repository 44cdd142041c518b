/* A fake libcuda.so.1 for fault injection. Device memory is host memory, and a kernel is a host
 * function. The call named by the environment variable FAKE_CUDA_FAILING_CALL fails. If
 * FAKE_CUDA_ABORT is set, loading the library aborts the process. As in CUDA, an operation needs a
 * current context, and an invalidated capture rejects all operations until it is ended. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NO_DEVICE = 100, NO_CONTEXT = 201, LAUNCH_FAILED = 719, CAPTURE_INVALIDATED = 901 };

typedef struct { void (*kernel)(void *); void *destination, *source; size_t size; } Operation;
typedef struct { Operation operations[16]; int operation_count, is_invalid; } Graph;

static __thread void *context;
static Graph *capture;
int graph_launch_count, allocation_count;

__attribute__((constructor)) static void abort_if_requested(void) {
  if (getenv("FAKE_CUDA_ABORT")) abort();
}

static int get_status(const char *call) {
  const char *failing_call = getenv("FAKE_CUDA_FAILING_CALL");
  return failing_call && !strcmp(failing_call, call) ? LAUNCH_FAILED : OK;
}
#define INJECT_FAULT if (get_status(__func__)) return LAUNCH_FAILED

static int submit_operation(Operation operation) {
  if (!context) return NO_CONTEXT;
  if (capture) {
    if ((capture->is_invalid |= get_status("capture"))) return CAPTURE_INVALIDATED;
    capture->operations[capture->operation_count++] = operation;
  } else if (operation.kernel) {
    operation.kernel(operation.source);
  } else {
    memcpy(operation.destination, operation.source, operation.size);
  }
  return OK;
}

static int track_allocation(void **output, void *memory) {
  *output = memory;
  allocation_count++;
  return OK;
}
static int free_allocation(void *memory) { free(memory); allocation_count--; return OK; }

int cuInit(unsigned flags) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? NO_DEVICE : get_status(__func__);
}
int cuDriverGetVersion(int *version) { *version = 13000; return OK; }
int cuDeviceGet(int *device, int index) { *device = index; return OK; }
int cuDeviceGetName(char *name, int size, int device) {
  snprintf(name, size, "Fake GPU");
  return OK;
}
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  enum { COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR = 76 };
  const char *text = getenv("FAKE_CUDA_COMPUTE_CAPABILITY");
  int capability = text ? atoi(text) : 86;
  if (attribute != COMPUTE_CAPABILITY_MAJOR && attribute != COMPUTE_CAPABILITY_MINOR) return 1;
  *value = attribute == COMPUTE_CAPABILITY_MAJOR ? capability / 10 : capability % 10;
  return OK;
}
int cuDevicePrimaryCtxRetain(void **output, int device) {
  INJECT_FAULT;
  *output = &capture;
  return OK;
}
int cuCtxSetCurrent(void *current) { INJECT_FAULT; context = current; return OK; }

int cuMemAlloc(void **memory, size_t size) {
  INJECT_FAULT;
  return track_allocation(memory, malloc(size));
}
int cuMemHostAlloc(void **memory, size_t size, unsigned flags) {
  return track_allocation(memory, malloc(size));
}
int cuMemFree(void *memory) { return free_allocation(memory); }
int cuMemFreeHost(void *memory) { return free_allocation(memory); }

int cuStreamCreate(void **stream, unsigned flags) { return track_allocation(stream, malloc(1)); }
int cuStreamDestroy(void *stream) { return free_allocation(stream); }
int cuStreamSynchronize(void *stream) {
  return capture ? CAPTURE_INVALIDATED : get_status(__func__);
}
int cuMemcpyHtoDAsync(void *destination, void *source, size_t size, void *stream) {
  return submit_operation((Operation){NULL, destination, source, size});
}
int cuMemcpyDtoHAsync(void *destination, void *source, size_t size, void *stream) {
  return submit_operation((Operation){NULL, destination, source, size});
}
int cuLaunchHostFunc(void *stream, void (*kernel)(void *), void *data) {
  return submit_operation((Operation){kernel, NULL, data, 0});
}

int cuStreamBeginCapture(void *stream, int mode) {
  INJECT_FAULT;
  capture = calloc(1, sizeof(Graph));
  return OK;
}
int cuStreamEndCapture(void *stream, void **graph) {
  Graph *captured = capture;
  capture = NULL;
  if (!captured->is_invalid && !get_status(__func__)) return track_allocation(graph, captured);
  free(captured);
  return CAPTURE_INVALIDATED;
}
int cuGraphInstantiateWithFlags(void **executable, Graph *graph, unsigned long long flags) {
  INJECT_FAULT;
  return track_allocation(executable, memcpy(malloc(sizeof(Graph)), graph, sizeof(Graph)));
}
int cuGraphDestroy(void *graph) { return free_allocation(graph); }
int cuGraphExecDestroy(void *graph) { return free_allocation(graph); }
int cuGraphLaunch(Graph *graph, void *stream) {
  INJECT_FAULT;
  int result = OK;
  for (int i = 0; i < graph->operation_count && !result; i++)
    result = submit_operation(graph->operations[i]);
  graph_launch_count++;
  return result;
}

/* cuda-bindings resolves all the functions above through this entry point. */
int cuGetProcAddress_v2(const char *name, void **address, int version, size_t flags,
                        int *query_result) {
  *address = dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
  if (query_result) *query_result = !*address;
  return OK;
}
