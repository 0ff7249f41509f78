/* The statistics of a tensor, in one pass over its memory. See kernel.py for the interface. */
#define Py_LIMITED_API 0x030A0000
#include "_tensors.h"

typedef void (*Scan)(const Task *, Row *);

static void scan_portable(const Task *task, Row *row) { scan(task, row); }
static Scan chosen_scan = scan_portable;

#if defined(__GNUC__) && defined(__x86_64__) && !defined(_MSC_VER) && !defined(MODELHEALTH_PORTABLE)
#define CAN_PICK_AVX2
__attribute__((target("avx2,fma")))
static void scan_avx2(const Task *task, Row *row) { scan(task, row); }
#endif

static const char *pick_instructions(void) {
#ifdef CAN_PICK_AVX2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        chosen_scan = scan_avx2;
        return "AVX2";
    }
#endif
    return "portable";
}

/* Add the task's row to the bytearray `rows`, and return its index. */
static PyObject *append_row(PyObject *rows, const Task *task) {
    Row row = {(double)task->count, 0, 0, 0, 0, INFINITY, -INFINITY, 0, 0, 0, 0};
    Py_ssize_t used = PyByteArray_Size(rows), width = sizeof row;
    chosen_scan(task, &row);
    if (PyByteArray_Resize(rows, used + width) < 0) return NULL;
    memcpy(PyByteArray_AsString(rows) + used, &row, sizeof row);
    return PyLong_FromSsize_t(used / width);
}

enum { MODE, ROWS, CLASSES, EXPORT, OTHERWISE }; /* the arguments of `bind` */

static int is_one_of(PyObject *tensor, PyObject *classes) {
    for (Py_ssize_t index = 0; index < PyTuple_Size(classes); index++)
        if (PyTuple_GetItem(classes, index) == (PyObject *)Py_TYPE(tensor)) return 1;
    return 0;
}

static PyObject *add(PyObject *bound, PyObject *const *tensors, Py_ssize_t given) {
    Mode mode = (Mode)PyLong_AsLong(PyTuple_GetItem(bound, MODE));
    if (given != (mode == MEASURE ? 1 : 2)) {
        PyErr_SetString(PyExc_TypeError, mode == MEASURE ? "expected one tensor" : "expected two");
        return NULL;
    }
    Values found[2] = {0}, *last = &found[given - 1];
    int is_readable = 1;
    for (Py_ssize_t index = 0; index < given && is_readable; index++)
        is_readable = is_one_of(tensors[index], PyTuple_GetItem(bound, CLASSES)) &&
                      find_values(PyTuple_GetItem(bound, EXPORT), tensors[index], &found[index]);
    PyObject *index = NULL;
    if (is_readable && lie_alike(found, last)) {
        Task task = {mode, found->type, found->count, found->view.data, last->view.data};
        index = append_row(PyTuple_GetItem(bound, ROWS), &task);
    } else if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear(); /* sparse, nested and meta tensors refuse to be described */
        PyObject *second = given == 2 ? tensors[1] : NULL;
        index = PyObject_CallFunctionObjArgs(PyTuple_GetItem(bound, OTHERWISE), *tensors, second, NULL);
    }
    Py_XDECREF(found[0].capsule);
    Py_XDECREF(found[1].capsule);
    return index;
}

static PyMethodDef adding = {"add", (PyCFunction)(void (*)(void))add, METH_FASTCALL, NULL};

static PyObject *bind(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int mode;
    PyObject *rows, *classes, *export, *otherwise;
    if (!PyArg_ParseTuple(arguments, "iYO!OO", &mode, &rows, &PyTuple_Type, &classes, &export, &otherwise))
        return NULL;
    if (mode < MEASURE || mode > SUBTRACT) {
        PyErr_SetString(PyExc_ValueError, "unknown mode");
        return NULL;
    }
    return PyCFunction_NewEx(&adding, arguments, NULL);
}

static PyMethodDef methods[] = {{"bind", bind, METH_VARARGS, NULL}, {0}};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods,
};

PyMODINIT_FUNC PyInit__kernel(void) {
    PyObject *module = intern_names() ? PyModule_Create(&definition) : NULL;
    if (!module) return NULL;
    if (PyModule_AddStringConstant(module, "INSTRUCTIONS", pick_instructions()) < 0 ||
        PyModule_AddIntConstant(module, "WIDTH", sizeof(Row) / sizeof(double)) < 0 ||
        PyModule_AddIntMacro(module, MEASURE) < 0 || PyModule_AddIntMacro(module, COPY) < 0 ||
        PyModule_AddIntMacro(module, SUBTRACT) < 0) {
        Py_DECREF(module);
        return NULL;
    }
    return module;
}
