/* What the examples share: checks of statuses, a stream, and GPU memory. */
#ifndef COMMON_H_
#define COMMON_H_

#include <cuda.h>
#include <precast.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

static inline void check(precast_status status) {
  if (status == PRECAST_OK) return;
  fprintf(stderr, "Precast: %s\n", precast_last_error());
  exit(1);
}

static inline void check_cuda(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  fprintf(stderr, "CUDA: error %d\n", (int)result);
  exit(1);
}

static inline void* allocate(size_t bytes) {
  CUdeviceptr address = 0;
  if (bytes) check_cuda(cuMemAlloc(&address, bytes));
  return (void*)address;
}

static inline void* upload(const void* data, size_t bytes, CUstream stream) {
  void* address = allocate(bytes);
  check_cuda(cuMemcpyHtoDAsync((CUdeviceptr)address, data, bytes, stream));
  return address;
}

/* Exact for small whole numbers. */
static inline uint16_t to_bfloat16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (uint16_t)(bits >> 16);
}

static inline float from_bfloat16(uint16_t half) {
  const uint32_t bits = (uint32_t)half << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* Precast works in the primary context, which is also the CUDA runtime's. */
static inline CUstream start_gpu(void) {
  CUdevice device;
  CUcontext context;
  CUstream stream;
  check_cuda(cuInit(0));
  check_cuda(cuDeviceGet(&device, 0));
  check_cuda(cuDevicePrimaryCtxRetain(&context, device));
  check_cuda(cuCtxSetCurrent(context));
  check_cuda(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

#endif /* COMMON_H_ */
