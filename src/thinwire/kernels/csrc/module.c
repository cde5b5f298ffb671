/* The Python binding. It takes packed structs and does not link against torch, so one abi3 build
 * serves every version. ../native.py checks each tensor before its pointer gets here. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#if PY_VERSION_HEX >= 0x030D0000
/* These headers ignore PY_SSIZE_T_CLEAN, but on Python 3.11 and 3.12 only this name accepts "y#". */
PyAPI_FUNC(int) _PyArg_ParseTuple_SizeT(PyObject *, const char *, ...);
#define PyArg_ParseTuple _PyArg_ParseTuple_SizeT
#endif
#ifndef _WIN32
#include <dlfcn.h>
#endif
#include <string.h>

#include "kernels.h"
#include "streaming.h"

static const Variant *supported[4];

static const Variant *find_variant(const char *name) {
    for (const Variant **variant = supported; *variant; variant++)
        if (strcmp((*variant)->name, name) == 0) return *variant;
    PyErr_Format(PyExc_ValueError, "this CPU cannot run the %s kernels", name);
    return NULL;
}

static PyObject *stale_build(void) {
    return PyErr_Format(PyExc_RuntimeError, "the compiled kernels are from another version: reinstall thinwire");
}

static PyObject *variants(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (const Variant **variant = supported; names && *variant; variant++) {
        PyObject *name = PyUnicode_FromString((*variant)->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

/* Writes one field of `count` rows, unless `values` is empty. Returns nonzero after an error. */
static int fill_column(PyObject *values, char *field, Py_ssize_t count, Py_ssize_t stride) {
    const int is_list = PyList_Check(values);
    const Py_ssize_t given = PySequence_Size(values);
    if (given > 0 && given != count) PyErr_SetString(PyExc_ValueError, "the columns differ in length");
    if (PyErr_Occurred()) return 1;
    for (Py_ssize_t row = 0; row < given; row++) {
        PyObject *item = is_list ? PyList_GetItem(values, row) : PyTuple_GetItem(values, row);
        const int64_t value = item ? PyLong_AsLongLong(item) : -1;
        if (value == -1 && PyErr_Occurred()) return 1;
        memcpy(field + row * stride, &value, sizeof value);
    }
    return 0;
}

/* The struct module takes four times as long, which is a tenth of a step on small tensors. */
static PyObject *fill_rows(PyObject *module, PyObject *arguments) {
    const char *blank;
    Py_ssize_t bytes, stride;
    PyObject *columns;
    if (!PyArg_ParseTuple(arguments, "y#nO!", &blank, &bytes, &stride, &PyTuple_Type, &columns)) return NULL;
    const Py_ssize_t fields = PyTuple_Size(columns);
    if (stride < 1 || stride < fields * 8 || bytes % stride)
        return PyErr_Format(PyExc_ValueError, "the rows cannot hold these columns");
    PyObject *table = PyBytes_FromStringAndSize(NULL, bytes);
    if (!table) return NULL;
    char *rows = memcpy(PyBytes_AsString(table), blank, bytes);
    for (Py_ssize_t field = 0; table && field < fields; field++)
        if (fill_column(PyTuple_GetItem(columns, field), rows + field * 8, bytes / stride, stride)) Py_CLEAR(table);
    return table;
}

static PyObject *run(PyObject *module, PyObject *arguments) {
    const char *name, *pass, *slots, *blocks = NULL;
    Py_ssize_t pass_bytes, slot_bytes, block_bytes = 0;
    int threads, status;
    if (!PyArg_ParseTuple(arguments, "sy#y#i|y#", &name, &pass, &pass_bytes, &slots, &slot_bytes, &threads, &blocks,
                          &block_bytes))
        return NULL;
    const Variant *variant = find_variant(name);
    if (!variant) return NULL;
    if (pass_bytes != sizeof(Pass) || slot_bytes % sizeof(Slot)) return stale_build();
    const size_t count = slot_bytes / sizeof(Slot);
    if (blocks && (size_t)block_bytes != count * sizeof(Blocks)) return stale_build();
    Py_BEGIN_ALLOW_THREADS
    status = tw_run(variant, (const Pass *)pass, (const Slot *)slots, (const Blocks *)blocks, count, threads);
    Py_END_ALLOW_THREADS
    return status < 0 ? PyErr_NoMemory() : PyBool_FromLong(!status);
}

static PyObject *tally(PyObject *module, PyObject *arguments) {
    const char *name, *job;
    Py_ssize_t job_bytes;
    int threads;
    if (!PyArg_ParseTuple(arguments, "sy#i", &name, &job, &job_bytes, &threads)) return NULL;
    const Variant *variant = find_variant(name);
    if (!variant) return NULL;
    if (job_bytes != sizeof(Tally)) return stale_build();
    Py_BEGIN_ALLOW_THREADS
    tw_tally(variant, (const Tally *)job, threads);
    Py_END_ALLOW_THREADS
    /* Not Py_RETURN_NONE: newer headers omit the reference that Python 3.11 still needs. */
    return Py_NewRef(Py_None);
}

static PyObject *lamb(PyObject *module, PyObject *arguments) {
    const char *pieces;
    Py_ssize_t bytes;
    int threads;
    if (!PyArg_ParseTuple(arguments, "y#i", &pieces, &bytes, &threads)) return NULL;
    if (bytes % sizeof(LambPiece)) return stale_build();
    Py_BEGIN_ALLOW_THREADS
    tw_lamb((const LambPiece *)pieces, bytes / sizeof(LambPiece), threads);
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

static PyObject *levels(PyObject *module, PyObject *arguments) {
    const char *job;
    Py_ssize_t bytes;
    int threads;
    if (!PyArg_ParseTuple(arguments, "y#i", &job, &bytes, &threads)) return NULL;
    if (bytes != sizeof(Levels)) return stale_build();
    Py_BEGIN_ALLOW_THREADS
    tw_levels((const Levels *)job, threads);
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

static PyObject *outer_step(PyObject *module, PyObject *arguments) {
    const char *job;
    Py_ssize_t bytes;
    int threads;
    if (!PyArg_ParseTuple(arguments, "y#i", &job, &bytes, &threads)) return NULL;
    if (bytes != sizeof(OuterStep)) return stale_build();
    Py_BEGIN_ALLOW_THREADS
    tw_outer_step((const OuterStep *)job, threads);
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

static PyObject *sum_of_squares(PyObject *module, PyObject *arguments) {
    const char *parts;
    Py_ssize_t bytes;
    float sum;
    if (!PyArg_ParseTuple(arguments, "y#", &parts, &bytes)) return NULL;
    if (bytes % sizeof(Part)) return stale_build();
    Py_BEGIN_ALLOW_THREADS
    sum = tw_sum_of_squares((const Part *)parts, bytes / sizeof(Part));
    Py_END_ALLOW_THREADS
    return PyFloat_FromDouble(sum);
}

static PyMethodDef methods[] = {
    {"variants", variants, METH_NOARGS, "The variants that this CPU can run, fastest first."},
    {"fill_rows", fill_rows, METH_VARARGS, "Copies rows, with each column's int64 values as their first fields."},
    {"run", run, METH_VARARGS, "Runs one pass over slots. Returns whether all it checked was finite."},
    {"tally", tally, METH_VARARGS, "Turns ballots into levels."},
    {"lamb", lamb, METH_VARARGS, "Measures or applies a step of LAMB."},
    {"levels", levels, METH_VARARGS, "Encodes or decodes chunks."},
    {"outer_step", outer_step, METH_VARARGS, "Takes a step of SGD on an anchor."},
    {"sum_of_squares", sum_of_squares, METH_VARARGS, "Adds the squares of some arrays in a fixed order."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    tw_supported(supported);
#ifndef _WIN32 /* where torch's OpenMP has no such entry point */
    tw_openmp_parallel = (ParallelFunction)dlsym(RTLD_DEFAULT, "GOMP_parallel");
#endif
    return PyModule_Create(&definition);
}
