/* The two passes as Python functions, on the stable ABI. _scanner.pyi describes them. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdlib.h>

#include "columns.h"

static const char CAPSULE_NAME[] = "tracegraph scan";

/* A scan, with the `bytes` that its spans point into. */
typedef struct {
    Scan scan;
    PyObject *data;
} Handle;

static void handle_free(Handle *handle) {
    scan_free(&handle->scan);
    Py_DECREF(handle->data);
    free(handle);
}

static void capsule_free(PyObject *capsule) {
    handle_free(PyCapsule_GetPointer(capsule, CAPSULE_NAME));
}

/* One or more spans as the text of a JSON array. An absent value is null. */
static PyObject *json_array(Position text, const Span *parts, size_t count) {
    static const char null[] = "null";
    size_t size = 1;
    for (size_t i = 0; i < count; i++) {
        size += 1 + (parts[i].length ? parts[i].length : strlen(null));
    }
    PyObject *result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (!result) return NULL;
    char *out = PyBytes_AsString(result);
    for (size_t i = 0; i < count; i++) {
        size_t length = parts[i].length ? parts[i].length : strlen(null);
        *out++ = i ? ',' : '[';
        memcpy(out, parts[i].length ? (const char *)text + parts[i].start : null, length);
        out += length;
    }
    *out = ']';
    return result;
}

/* A list with a JSON array for each symbol. */
static PyObject *symbol_list(Position text, const Symbols *table) {
    PyObject *list = PyList_New((Py_ssize_t)table->symbols.count);
    for (size_t i = 0; list && i < table->symbols.count; i++) {
        Symbol symbol = ITEMS(table->symbols, Symbol)[i];
        const Span *parts = &ITEMS(table->parts, Span)[symbol.first_part];
        PyObject *item = json_array(text, parts, symbol.part_count);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) < 0) Py_CLEAR(list);
    }
    return list;
}

static PyObject *scan(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *data;
    int lines;
    if (!PyArg_ParseTuple(arguments, "Sp", &data, &lines)) return NULL;
    Handle *handle = calloc(1, sizeof *handle);
    if (!handle) return PyErr_NoMemory();
    handle->data = Py_NewRef(data);
    Scan *found = &handle->scan;
    found->text = (Position)PyBytes_AsString(data);
    found->end = found->text + PyBytes_Size(data);

    bool is_valid;
    Py_BEGIN_ALLOW_THREADS
    is_valid = scan_events(found, lines);
    Py_END_ALLOW_THREADS

    PyObject *capsule = is_valid ? PyCapsule_New(handle, CAPSULE_NAME, capsule_free) : NULL;
    if (!capsule) {
        handle_free(handle);
        return is_valid ? NULL : Py_NewRef(Py_None);
    }
    return Py_BuildValue("NnNNN", capsule, (Py_ssize_t)found->used_bytes,
                         PyBool_FromLong(found->closed),
                         symbol_list(found->text, &found->signatures),
                         symbol_list(found->text, &found->layouts));
}

/* Numpy arrays on a bytearray can be written to. */
static PyObject *array_bytes(const Array *array, size_t item_bytes) {
    return PyByteArray_FromStringAndSize(array->items, (Py_ssize_t)(array->count * item_bytes));
}

static PyObject *column_tuple(Position text, const Column *column) {
    if (!column->rows.count) return Py_NewRef(Py_None);
    const Array *texts = &column->texts.parts;
    return Py_BuildValue("NNNi", array_bytes(&column->rows, sizeof(int64_t)),
                         array_bytes(&column->data, sizeof(int64_t)),
                         texts->count ? json_array(text, texts->items, texts->count)
                                      : Py_NewRef(Py_None),
                         (int)column->first_layout);
}

static PyObject *columns_tuple(Position text, const Columns *columns) {
    PyObject *list = PyList_New((Py_ssize_t)columns->column_count);
    for (size_t i = 0; list && i < columns->column_count; i++) {
        PyObject *item = column_tuple(text, &columns->columns[i]);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) < 0) Py_CLEAR(list);
    }
    if (!list) return NULL;
    return Py_BuildValue("NNNN", array_bytes(&columns->signature, sizeof(int32_t)),
                         array_bytes(&columns->start_ns, sizeof(int64_t)),
                         array_bytes(&columns->duration_ns, sizeof(int64_t)), list);
}

static PyObject *gather(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *keeps, *picks;
    int column_count;
    if (!PyArg_ParseTuple(arguments, "OSSi", &capsule, &keeps, &picks, &column_count)) return NULL;
    const Handle *handle = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
    if (!handle) return NULL;
    const Scan *found = &handle->scan;
    Plan plan = {
        .keeps = (const unsigned char *)PyBytes_AsString(keeps),
        .picks = (const Pick *)PyBytes_AsString(picks),
        .pick_count = (size_t)PyBytes_Size(picks) / sizeof(Pick),
        .column_count = column_count < 0 ? 0 : (size_t)column_count,
    };
    if ((size_t)PyBytes_Size(keeps) != found->signatures.symbols.count ||
        !plan_fits(&plan, found)) {
        PyErr_SetString(PyExc_ValueError, "the plan does not fit the scan");
        return NULL;
    }

    Columns columns = {0};
    bool ok;
    Py_BEGIN_ALLOW_THREADS
    ok = gather_columns(found, &plan, &columns);
    Py_END_ALLOW_THREADS

    PyObject *result = ok ? columns_tuple(found->text, &columns) : PyErr_NoMemory();
    columns_free(&columns);
    return result;
}

static PyMethodDef functions[] = {
    {"scan", scan, METH_VARARGS, "Check a batch of events, and find its signatures and layouts."},
    {"gather", gather, METH_VARARGS, "Make columns of a scanned batch."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_scanner",
    .m_doc = "From the JSON text of trace events to columns, without the interpreter lock.",
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__scanner(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    if (PyModule_AddIntMacro(module, KEEP_NOTHING) || PyModule_AddIntMacro(module, KEEP_ROW) ||
        PyModule_AddIntMacro(module, KEEP_ID) || PyModule_AddIntMacro(module, KEEP_WHOLE_ARGS) ||
        PyModule_AddIntMacro(module, FIRST_ARG_COLUMN)) {
        Py_CLEAR(module);
    }
    return module;
}
