/* All ten statistics of a run of floats, in one pass over memory.
 *
 * Callers pass raw addresses, so nothing here depends on torch. They must make sure that each
 * address holds `count` values of the type they name.
 */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include "_statistics.h"

typedef void (*Scan)(const Task *, Row *);

static void scan_portable(const Task *task, Row *row) { scan(task, row); }
static Scan chosen_scan = scan_portable;

#if defined(__GNUC__) && defined(__x86_64__) && !defined(_MSC_VER) && !defined(MODELHEALTH_PORTABLE)
#define CAN_PICK_AVX2
__attribute__((target("avx2")))
static void scan_avx2(const Task *task, Row *row) { scan(task, row); }
#endif

static const char *pick_instructions(void) {
#ifdef CAN_PICK_AVX2
    if (__builtin_cpu_supports("avx2")) {
        chosen_scan = scan_avx2;
        return "AVX2";
    }
#endif
    return "portable";
}

/* Add the task's row to the bytearray `rows`, and return its index. */
static PyObject *append_row(PyObject *rows, const Task *task) {
    Row row = {(double)task->count, 0, 0, 0, 0, INFINITY, -INFINITY, 0, 0, 0};
    Py_ssize_t used = PyByteArray_Size(rows), width = sizeof row;
    chosen_scan(task, &row);
    if (PyByteArray_Resize(rows, used + width) < 0) return NULL;
    memcpy(PyByteArray_AsString(rows) + used, &row, sizeof row);
    return PyLong_FromSsize_t(used / width);
}

static PyObject *run(Mode mode, PyObject *const *args, Py_ssize_t given) {
    if (given != (mode == MEASURE ? 4 : 5) || !PyByteArray_Check(args[0])) {
        PyErr_SetString(PyExc_TypeError, "expected a bytearray, a type, a count and addresses");
        return NULL;
    }
    long type = PyLong_AsLong(args[1]);
    Py_ssize_t count = PyLong_AsSsize_t(args[2]);
    char *values = PyLong_AsVoidPtr(args[3]);
    char *other = mode == MEASURE ? values : PyLong_AsVoidPtr(args[4]);
    if (PyErr_Occurred()) return NULL;
    if (type < 0 || type >= TYPE_COUNT || count < 0 || !values || !other) {
        PyErr_SetString(PyExc_ValueError, "unknown type, negative count or null address");
        return NULL;
    }
    Task task = {mode, (Type)type, (size_t)count, values, other};
    return append_row(args[0], &task);
}

static PyObject *measure(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    return run(MEASURE, args, given);
}

static PyObject *copy(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    return run(COPY, args, given);
}

static PyObject *subtract(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    return run(SUBTRACT, args, given);
}

#define FASTCALL(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {FASTCALL(measure), FASTCALL(copy), FASTCALL(subtract), {0}};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods,
};

PyMODINIT_FUNC PyInit__kernel(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    if (PyModule_AddStringConstant(module, "INSTRUCTIONS", pick_instructions()) < 0 ||
        PyModule_AddIntMacro(module, FLOAT32) < 0 || PyModule_AddIntMacro(module, BFLOAT16) < 0 ||
        PyModule_AddIntMacro(module, FLOAT64) < 0) {
        Py_DECREF(module);
        return NULL;
    }
    return module;
}
