/* A compiled custom-op library: test.native.Twice doubles a float[3]. The wheel ships no header, so the
   functions of ONNX Runtime's C API are taken from its table by position. */
#include <stddef.h>
#include <stdint.h>

typedef void *(*Function)();
static Function *api;

static void *create(void) { return &api; }
static const char *name(void) { return "Twice"; }
static size_t none(void) { return 0; }
static size_t one(void) { return 1; } /* a count, and also the code of float */

static void compute(void *kernel, void *context) {
    void *input, *output;
    float *x, *y;
    int64_t size = 3;
    api[90](context, (size_t)0, &input);                   /* KernelContext_GetInput */
    api[91](context, (size_t)0, &size, (size_t)1, &output); /* KernelContext_GetOutput */
    api[51](input, &x);                                    /* GetTensorMutableData */
    api[51](output, &y);
    for (int i = 0; i < size; i++) y[i] = 2 * x[i];
}

static struct {
    uint32_t version;
    void *functions[32];
} op = {8, {create, name, none, one, one, one, one, compute, none, none, none}};

void *RegisterCustomOps(void *options, Function *base) {
    void *domain;
    api = base[0](17);               /* GetApi */
    api[26]("test.native", &domain); /* CreateCustomOpDomain */
    api[27](domain, &op);            /* CustomOpDomain_Add */
    return api[28](options, domain); /* AddCustomOpDomain */
}
