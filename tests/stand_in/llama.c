/* Stands in for the engine where the engine is not the subject. It has the same exported names,
   tensor layout and embedded-code headers, and computes nothing. */
#include <stddef.h>

struct tensor { int type; const char *buffer; char shape[136]; struct tensor *src[10]; char rest[24]; char name[64]; };

const char *ggml_op_desc(const struct tensor *t) { return t->type ? "FLASH_ATTN_EXT" : "MUL_MAT"; }
const char *ggml_get_name(const struct tensor *t) { return t->name; }
const char *ggml_backend_buffer_name(const char *buffer) { return buffer; }
/* The stand-in's model is a single tensor. */
const void *llama_get_model_tensor(const void *model, const char *name) { return model; }
void ggml_backend_cpu_init(void) {}
const char *ggml_backend_cpu_buffer_type(void) { return "CPU"; }
int ggml_cpu_has_avx(void) { return 0; }
#ifdef USES_AVX2
int ggml_cpu_has_avx2(void) { return 1; }
__attribute__((constructor)) static void start(void) { __asm__("vpxor %ymm0, %ymm0, %ymm0"); }
#endif
#ifdef NEEDS_AMX
int ggml_cpu_has_amx_int8(void) { return 1; }
#endif

#ifdef TWO_GPUS
size_t ggml_backend_dev_count(void) { return 2; }
const char *ggml_backend_dev_get(size_t index) { return index ? "CUDA1" : "CUDA0"; }
const char *ggml_backend_dev_name(const char *device) { return device; }
const char *ggml_backend_dev_description(const char *device) { return "A card"; }
#endif

#ifdef CUDA_ARCH
int cudaMalloc(void);
int cublasCreate_v2(void);
int ggml_backend_cuda_init(void) { return cudaMalloc() + cublasCreate_v2(); }
#ifndef CUDA_CODE
#define CUDA_CODE 2 /* a cubin; 1 is PTX */
#endif
__attribute__((section(".nv_fatbin"), used)) static const unsigned fatbin[20] = {
    0xBA55ED50, 0x00100001, 64, 0, /* one entry: */ CUDA_CODE, 64, 0, 0, 0, 0, 0, CUDA_ARCH};
#endif
