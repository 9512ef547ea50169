// Stands in for libcuda, so that Triton's real launcher can run with no GPU.
// The test appends a function that does nothing for every other symbol that Triton uses.

int (*on_launch)(const void *config, void *function, void **parameters);
const void *last_image;
int modules;

int cuLaunchKernelEx(const void *config, void *function, void **parameters, void **extra) {
  return on_launch(config, function, parameters);
}

int cuModuleLoadData(void **module, const void *image) {
  *module = (void *)(long)++modules;
  last_image = image;
  return 0;
}

int cuModuleUnload(void *module) { return --modules, 0; }
int cuModuleGetFunction(const void **function, void *module, const char *name) {
  return *function = last_image, 0;
}
int cuCtxGetCurrent(void **context) { return *context = &modules, 0; }
int cuFuncGetAttribute(int *value, int attribute, void *function) { return *value = 1024, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 49152, 0; }
