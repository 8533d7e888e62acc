#include "Checkpoints.hpp"

#include "Progress.hpp"

#include <Mila/Compute/Checkpoint/Safetensors.hpp>

namespace Mila::Python {
namespace {

using namespace Dnn::Compute;

constexpr const char* checkpointCapsule = "mila_compute.checkpoint";

template <class Visitor> void forEachItem(PyObject* items, const Visitor& visit) {
    const Object iterator = owned(PyObject_GetIter(items));
    while (const Object item{checked(PyIter_Next(iterator.get()))}) {
        visit(item.get());
    }
}

std::string textOf(PyObject* text) {
    Py_ssize_t size = 0;
    const char* start = checked(PyUnicode_AsUTF8AndSize(text, &size));
    return {start, static_cast<std::size_t>(size)};
}

ViewMap viewsOf(PyObject* tensors) {
    ViewMap views;
    forEachItem(tensors, [&views](PyObject* tensor) {
        PyObject* name = nullptr;
        PyObject* sizes = nullptr;
        const char* type = nullptr;
        unsigned long long address = 0;
        int onGpu = 0;
        parse(tensor, "UsOKp", &name, &type, &sizes, &address, &onGpu);
        AnyShape shape;
        forEachItem(sizes, [&shape](PyObject* size) { shape.push_back(checked(PyLong_AsSize_t(size))); });
        views.try_emplace(textOf(name), Detail::toPointer(address), Detail::Safetensors::typeNamed(type).value(),
                          onGpu != 0 ? MemoryKind::device : MemoryKind::cpu, shape);
    });
    return views;
}

/// None stands for no stream.
StreamRef streamOf(PyObject* handle) {
    return handle != Py_None ? StreamRef(static_cast<CUstream_st*>(checked(PyLong_AsVoidPtr(handle)))) : StreamRef();
}

/// Returns `action()`, with its errors as the exceptions that Python's own calls on files raise.
template <class Action> Object withFileErrors(const Action& action) {
    const auto raise = [](PyObject* type, const std::exception& error) { PyErr_Format(type, "%s", error.what()); };
    try {
        return action();
    } catch (const std::system_error& error) {
        const Object details =
            owned(Py_BuildValue("iN", error.code().value(), PyUnicode_DecodeFSDefault(error.what())));
        PyErr_SetObject(PyExc_OSError, details.get());
    } catch (const CheckpointError& error) {
        raise(PyExc_ValueError, error);
    } catch (const std::logic_error& error) {
        raise(PyExc_ValueError, error);
    }
    throw Raised();
}

Object describeStored(const StoredTensor& tensor) {
    const Object shape = owned(PyList_New(0));
    for (const std::size_t size : tensor.shape) {
        checked(PyList_Append(shape.get(), owned(PyLong_FromSize_t(size)).get()));
    }
    const Object name = owned(PyUnicode_FromStringAndSize(tensor.name.data(), std::ssize(tensor.name)));
    return owned(Py_BuildValue("OsO", name.get(), std::string(Detail::infoOf(tensor.type).safetensorsName).c_str(),
                               shape.get()));
}

} // namespace

Object Checkpoints::open(PyObject* arguments) {
    const char* path = nullptr;
    parse(arguments, "y", &path);
    return withFileErrors([path] {
        auto opened = unlocked([path] { return std::make_unique<Checkpoint>(path); });
        const Object tensors = owned(PyList_New(0));
        for (const StoredTensor& tensor : opened->tensors()) {
            checked(PyList_Append(tensors.get(), describeStored(tensor).get()));
        }
        const Object capsule = capsuleOf(std::move(opened), checkpointCapsule);
        return owned(PyTuple_Pack(2, capsule.get(), tensors.get()));
    });
}

Object Checkpoints::load(PyObject* arguments) {
    std::array<PyObject*, 5> given{};
    auto& [capsule, tensors, parts, stream, progress] = given;
    parse(arguments, "OOOOO", &capsule, &tensors, &parts, &stream, &progress);
    const auto* checkpoint = static_cast<Checkpoint*>(checked(PyCapsule_GetPointer(capsule, checkpointCapsule)));
    std::map<std::string, Slice> slices;
    forEachItem(owned(PyDict_Items(parts)).get(), [&slices](PyObject* item) {
        PyObject* name = nullptr;
        std::array<unsigned long long, 3> numbers{};
        parse(item, "U(KKK)", &name, numbers.data(), &numbers[1], &numbers[2]);
        slices[textOf(name)] = {numbers[0], numbers[1], numbers[2]};
    });
    const auto sliceOf = [&slices](const StoredTensor& tensor) {
        return slices.contains(tensor.name) ? std::optional(slices[tensor.name]) : std::nullopt;
    };
    const LoadOptions options{.slice = sliceOf, .stream = streamOf(stream), .progress = progressOf(progress)};
    return withFileErrors([&, targets = tensors] {
        unlocked([&, views = viewsOf(targets)] { checkpoint->loadInto(views, options); });
        return none();
    });
}

Object Checkpoints::save(PyObject* arguments) {
    const char* path = nullptr;
    unsigned long long shardBytes = 0;
    std::array<PyObject*, 4> given{};
    auto& [tensors, texts, stream, progress] = given;
    parse(arguments, "yOOKOO", &path, &tensors, &texts, &shardBytes, &stream, &progress);
    SaveOptions options{shardBytes, {}, streamOf(stream), progressOf(progress)};
    forEachItem(texts, [&options](PyObject* item) {
        PyObject* key = nullptr;
        PyObject* text = nullptr;
        parse(item, "UU", &key, &text);
        options.metadata[textOf(key)] = textOf(text);
    });
    return withFileErrors([&, sources = tensors] {
        unlocked([&, views = viewsOf(sources)] { saveCheckpoint(path, views, options); });
        return none();
    });
}

} // namespace Mila::Python
