/* Finds a tensor's values through DLPack, so that nothing here depends on torch's headers.
 *
 * The structures follow version 1 of that ABI, as far as they are read.
 */
#include <Python.h>

#include "_statistics.h"

enum { ON_CPU = 1, CODE_FLOAT = 2, CODE_BFLOAT = 4 };

typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} View;

/* The table behind `Tensor.__dlpack_c_exchange_api__`. It describes a tensor without allocating. */
typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_owned, *import_owned;
    int (*describe)(void *tensor, View *view);
} ChildFolder;

/* Values that lie side by side in main memory, in any order of the axes. */
typedef struct {
    View view;
    Type type;
    size_t count;
    PyObject *capsule; /* keeps the view's shape and strides alive, or is NULL */
} Values;

static PyObject *IS_NEG, *STORAGE_OFFSET;

static int intern_names(void) {
    IS_NEG = PyUnicode_InternFromString("is_neg");
    STORAGE_OFFSET = PyUnicode_InternFromString("storage_offset");
    return IS_NEG && STORAGE_OFFSET;
}

/* A method's result as a number, or -1. */
static Py_ssize_t ask(PyObject *tensor, PyObject *method) {
    PyObject *answer = PyObject_CallMethodObjArgs(tensor, method, NULL);
    Py_ssize_t number = answer ? PyLong_AsSsize_t(answer) : -1;
    Py_XDECREF(answer);
    return number;
}

/* `export` is the exchange table or, for a torch that has none, a function that gives a capsule. */
static int describe(PyObject *export, PyObject *tensor, Values *found) {
    if (PyCapsule_CheckExact(export)) {
        const ChildFolder *table = PyCapsule_GetPointer(export, "dlpack_exchange_api");
        return table && table->major == 1 && table->describe &&
               table->describe(tensor, &found->view) == 0;
    }
    found->capsule = PyObject_CallFunctionObjArgs(export, tensor, NULL);
    const View *view = found->capsule ? PyCapsule_GetPointer(found->capsule, "dltensor") : NULL;
    if (view) found->view = *view;
    return view != NULL;
}

/* The number of values if some order of the axes covers them with no gap or overlap, else 0. */
static size_t dense_count(const View *view) {
    int64_t count = 1, covered = 1;
    for (int axis = 0; axis < view->ndim; axis++) count *= view->shape[axis];
    if (view->ndim && !view->strides) return 0;
    while (covered < count) {
        int axis = view->ndim - 1;
        while (axis >= 0 && (view->shape[axis] == 1 || view->strides[axis] != covered)) axis--;
        if (axis < 0) return 0;
        covered *= view->shape[axis];
    }
    return (size_t)count;
}

/* Whether the kernel can read the tensor. If not, an error may be set. */
static int find_values(PyObject *export, PyObject *tensor, Values *found) {
    View *view = &found->view;
    if (!describe(export, tensor, found) || view->device_type != ON_CPU || view->lanes != 1) return 0;
    if (view->code == CODE_FLOAT && view->bits == 32) found->type = FLOAT32;
    else if (view->code == CODE_FLOAT && view->bits == 64) found->type = FLOAT64;
    else if (view->code == CODE_BFLOAT && view->bits == 16) found->type = BFLOAT16;
    else return 0;
    if (!view->data || !(found->count = dense_count(view))) return 0;
    view->data += view->byte_offset;
    /* A view of freed storage has its offset for an address, which is always a low one. */
    uint64_t address = (uintptr_t)view->data;
    if (address >> 40 == 0) {
        Py_ssize_t offset = ask(tensor, STORAGE_OFFSET);
        if (offset < 0 || address == offset * SIZES[found->type]) return 0;
    }
    return ask(tensor, IS_NEG) == 0; /* DLPack does not tell of a pending negation */
}

static int lie_alike(const Values *first, const Values *second) {
    const View *one = &first->view, *other = &second->view;
    if (first->type != second->type || one->ndim != other->ndim) return 0;
    for (int axis = 0; axis < one->ndim; axis++) {
        if (one->shape[axis] != other->shape[axis]) return 0;
        if (one->shape[axis] > 1 && one->strides[axis] != other->strides[axis]) return 0;
    }
    return 1;
}
