#include "Checkpoints.hpp"

#include "Progress.hpp"

#include <Mila/Compute/Checkpoint/Safetensors.hpp>

#include <set>

namespace Mila::Python {
namespace {

using namespace Dnn::Compute;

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

Object objectOf(std::string_view text) {
    return owned(PyUnicode_FromStringAndSize(text.data(), static_cast<Py_ssize_t>(text.size())));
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

/// Has Python make a tensor. The caller need not hold Python's lock.
AnyView makeTarget(PyObject* make, MemoryKind kind, const StoredTensor& stored, ElementType type,
                   const AnyShape& shape) {
    const Locked meanwhile;
    const Object sizes = owned(PyList_New(0));
    for (const std::size_t size : shape) {
        checked(PyList_Append(sizes.get(), owned(PyLong_FromSize_t(size)).get()));
    }
    const Object address = call(make, objectOf(stored.name), objectOf(Detail::infoOf(type).safetensorsName), sizes);
    return {checked(PyLong_AsVoidPtr(address.get())), type, kind, shape};
}

/// The tensor of that name, or a `KeyError`.
const StoredTensor* storedAs(const Checkpoint& checkpoint, PyObject* name) {
    try {
        return &checkpoint.at(textOf(name));
    } catch (const std::out_of_range& error) {
        PyErr_Format(PyExc_KeyError, "%s", error.what());
        throw Raised();
    }
}

void chooseTensors(LoadOptions& options, const Checkpoint& checkpoint, PyObject* names) {
    std::set<const StoredTensor*> chosen;
    forEachItem(names, [&](PyObject* name) { chosen.insert(storedAs(checkpoint, name)); });
    options.select = [chosen = std::move(chosen)](const StoredTensor& tensor) { return chosen.contains(&tensor); };
}

void chooseSlices(LoadOptions& options, const Checkpoint& checkpoint, PyObject* parts) {
    std::map<const StoredTensor*, Slice> slices;
    forEachItem(parts, [&](PyObject* item) {
        PyObject* name = nullptr;
        std::array<Py_ssize_t, 3> numbers{};
        parse(item, "U(nnn)", &name, numbers.data(), &numbers[1], &numbers[2]);
        if (std::ranges::min(numbers) < 0) {
            throw std::out_of_range("the slice of tensor '" + textOf(name) + "' has a negative number");
        }
        const auto at = [&numbers](std::size_t index) { return static_cast<std::size_t>(numbers[index]); };
        slices[storedAs(checkpoint, name)] = {at(0), at(1), at(2)};
    });
    options.slice = [slices = std::move(slices)](const StoredTensor& tensor) {
        return slices.contains(&tensor) ? std::optional(slices.at(&tensor)) : std::nullopt;
    };
}

} // namespace

Object Checkpoints::load(PyObject* arguments) {
    const char* path = nullptr;
    const char* type = nullptr;
    std::array<PyObject*, 5> given{};
    auto& [make, names, parts, stream, progress] = given;
    parse(arguments, "yOzOOOO", &path, &make, &type, &names, &parts, &stream, &progress);
    return withFileErrors([&] {
        const Checkpoint checkpoint = unlocked([path] { return Checkpoint(path); });
        LoadOptions options{.convertTo = type != nullptr ? Detail::Safetensors::typeNamed(type) : std::nullopt,
                            .stream = streamOf(stream),
                            .progress = progressOf(progress)};
        if (names != Py_None) {
            chooseTensors(options, checkpoint, names);
        }
        chooseSlices(options, checkpoint, parts);
        const MemoryKind kind = stream != Py_None ? MemoryKind::device : MemoryKind::cpu;
        unlocked([&] { checkpoint.loadWith(std::bind_front(makeTarget, make, kind), options); });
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
