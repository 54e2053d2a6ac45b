/* The little of Python's stable ABI, as of 3.11, that _shim.c uses. With this in place of Python.h, building it takes
 * no header and no C library, and so any machine can build it for any other. Python promises never to change these. */

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define IMPORTED __declspec(dllimport)
#define EXPORTED __declspec(dllexport)
int DllMainCRTStartup(void *library, unsigned long reason, void *reserved) { return 1; }
#else
#define IMPORTED extern
#define EXPORTED __attribute__((visibility("default")))
#endif

enum { PYTHON_ABI_VERSION = 3, METH_VARARGS = 1 };
typedef intptr_t Py_ssize_t;
typedef int PyGILState_STATE;
typedef struct { Py_ssize_t references; void *type; } PyObject;
typedef struct { const char *name; PyObject *(*function)(PyObject *, PyObject *); int flags; const char *doc; } PyMethodDef;
typedef struct {
    PyObject head;
    void *init;
    Py_ssize_t index;
    PyObject *copy;
    const char *name, *doc;
    Py_ssize_t size;
    PyMethodDef *methods;
    void *slots, *traverse, *clear, *free;
} PyModuleDef;

/* One to a line: the build for Windows reads their names from here. */
IMPORTED int PyArg_ParseTuple(PyObject *, const char *, ...);
IMPORTED char *PyBytes_AsString(PyObject *);
IMPORTED void PyErr_Clear(void);
IMPORTED void PyErr_Fetch(PyObject **, PyObject **, PyObject **);
IMPORTED PyObject *PyErr_NoMemory(void);
IMPORTED void PyErr_NormalizeException(PyObject **, PyObject **, PyObject **);
IMPORTED PyGILState_STATE PyGILState_Ensure(void);
IMPORTED void PyGILState_Release(PyGILState_STATE);
IMPORTED PyObject *PyImport_ImportModule(const char *);
IMPORTED PyObject *PyLong_FromVoidPtr(void *);
IMPORTED PyObject *PyModule_Create2(PyModuleDef *, int);
IMPORTED PyObject *PyObject_CallFunction(PyObject *, const char *, ...);
IMPORTED PyObject *PyObject_CallMethod(PyObject *, const char *, const char *, ...);
IMPORTED PyObject *PyType_GetName(PyObject *);
IMPORTED PyObject *PyUnicode_AsEncodedString(PyObject *, const char *, const char *);
IMPORTED PyObject *PyUnicode_FromFormat(const char *, ...);
IMPORTED void Py_DecRef(PyObject *);
IMPORTED void Py_IncRef(PyObject *);
IMPORTED int Py_IsInitialized(void);

/* From the C library that Python has loaded. A compiler may call the last two of its own accord. */
void *malloc(size_t);
void *memcpy(void *, const void *, size_t);
void *memset(void *, int, size_t);
