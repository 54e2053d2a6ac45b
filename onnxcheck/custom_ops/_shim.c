/* The functions that ONNX Runtime calls. They are C, not ctypes callbacks, because a callback that Ctrl-C
 * interrupts returns garbage, and because a session can outlive the interpreter. library.py does the rest. */

#include "_stable_abi.h"

/* The leading members of OrtApi, OrtApiBase and OrtCustomOp in onnxruntime_c_api.h. All are append-only. */
enum { API_VERSION = 17, ORT_FAIL = 1, ANY_TYPE = 0, OMISSIBLE = 1, VARIADIC = 2, DEFAULT_MEMORY = 0 };
typedef void Status;
typedef struct { Status *(*CreateStatus)(int code, const char *message); } Api;
typedef struct { const Api *(*GetApi)(uint32_t version); } ApiBase;
typedef struct {
    uint32_t version;
    void *CreateKernel, *GetName, *GetExecutionProviderType, *GetInputType, *GetInputTypeCount,
        *GetOutputType, *GetOutputTypeCount, *KernelCompute, *KernelDestroy, *GetInputCharacteristic,
        *GetOutputCharacteristic, *GetInputMemoryType, *GetVariadicInputMinArity,
        *GetVariadicInputHomogeneity, *GetVariadicOutputMinArity, *GetVariadicOutputHomogeneity,
        *CreateKernelV2, *KernelComputeV2, *InferOutputShapeFn, *GetStartVersion, *GetEndVersion, *later[4];
    const char *name;
    Py_ssize_t inputs; /* 0 for any number */
    PyObject *create; /* (OrtKernelInfo *) -> kernel, where a kernel is (OrtKernelContext *) -> None */
} CustomOp;

static const Api *api;

/* Turns the pending Python exception into a status. */
static Status *failure(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyObject *name = PyType_GetName(type);
    PyObject *text = name ? PyUnicode_FromFormat("%U: %S", name, value) : NULL;
    PyObject *utf8 = text ? PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace") : NULL;
    Status *status = api->CreateStatus(ORT_FAIL, utf8 ? PyBytes_AsString(utf8) : "a Python kernel failed");
    PyErr_Clear();
    Py_DecRef(utf8), Py_DecRef(text), Py_DecRef(name);
    Py_DecRef(type), Py_DecRef(value), Py_DecRef(traceback);
    return status;
}

static Status *call(PyObject *function, const void *argument, PyObject **kept) {
    if (!Py_IsInitialized()) return api->CreateStatus(ORT_FAIL, "Python is shutting down");
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(function, "N", PyLong_FromVoidPtr((void *)argument));
    Status *status = result ? NULL : failure();
    if (kept) *kept = result;
    else Py_DecRef(result);
    PyGILState_Release(gil);
    return status;
}

static Status *create(const CustomOp *op, const Api *_, const void *info, PyObject **kernel) {
    return call(op->create, info, kernel);
}

static Status *compute(PyObject *kernel, void *context) { return call(kernel, context, NULL); }

static void destroy(PyObject *kernel) {
    if (!Py_IsInitialized()) return;
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_DecRef(kernel);
    PyGILState_Release(gil);
}

/* The schema lets any inputs and outputs through, and registry.py checks them. ONNX Runtime refuses an
 * omitted input in a variadic position, so a kernel with a fixed number declares each as optional. */
static const char *name(const CustomOp *op) { return op->name; }
static size_t input_count(const CustomOp *op) { return op->inputs ? op->inputs : 1; }
static int input_kind(const CustomOp *op, size_t index) { return op->inputs ? OMISSIBLE : VARIADIC; }
static size_t one_parameter(const CustomOp *op) { return 1; }
static const char *on_cpu(const CustomOp *op) { return NULL; }
static int any_type(const CustomOp *op, size_t index) { return ANY_TYPE; }
static int variadic(const CustomOp *op, size_t index) { return VARIADIC; }
static int default_memory(const CustomOp *op, size_t index) { return DEFAULT_MEMORY; }
static int zero(const CustomOp *op) { return 0; }

/* new_op(name, inputs, create) -> an OrtCustomOp's address. Never freed: any session may hold it. */
static PyObject *new_op(PyObject *module, PyObject *args) {
    CustomOp filled = {
        .version = API_VERSION, .GetName = name, .GetExecutionProviderType = on_cpu,
        .GetInputType = any_type, .GetInputTypeCount = input_count, .GetInputCharacteristic = input_kind,
        .GetOutputType = any_type, .GetOutputTypeCount = one_parameter, .GetOutputCharacteristic = variadic,
        .GetVariadicInputMinArity = zero, .GetVariadicInputHomogeneity = zero,
        .GetVariadicOutputMinArity = zero, .GetVariadicOutputHomogeneity = zero,
        .GetInputMemoryType = default_memory,
        .CreateKernelV2 = create, .KernelComputeV2 = compute, .KernelDestroy = destroy,
    };
    if (!PyArg_ParseTuple(args, "snO", &filled.name, &filled.inputs, &filled.create)) return NULL;
    CustomOp *op = malloc(sizeof filled);
    if (!op) return PyErr_NoMemory();
    *op = filled;
    Py_IncRef(args); /* owns the name and the function */
    return PyLong_FromVoidPtr(op);
}

/* The entry point that SessionOptions.register_custom_ops_library looks for. */
EXPORTED Status *RegisterCustomOps(void *options, const ApiBase *base) {
    api = base->GetApi(API_VERSION);
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *library = PyImport_ImportModule("onnxcheck.custom_ops.library");
    PyObject *result = !library ? NULL : PyObject_CallMethod(
        library, "add_ops", "NN", PyLong_FromVoidPtr(options), PyLong_FromVoidPtr((void *)base));
    Status *status = result ? NULL : failure();
    Py_DecRef(result), Py_DecRef(library);
    PyGILState_Release(gil);
    return status;
}

static PyMethodDef methods[] = {{"new_op", new_op, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {.head = {1}, .name = "_shim", .size = -1, .methods = methods};

EXPORTED PyObject *PyInit__shim(void) { return PyModule_Create2(&definition, PYTHON_ABI_VERSION); }
