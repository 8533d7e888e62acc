// It imports only the user's module, and so instantiates the library's templates without seeing any of its names.
import Layer;

template <class... Resources> bool workOnAll() { return ((Layer<float, Resources>(0, 10).roundTrip(3) == 3) && ...); }

int main() { return workOnAll<Cpu, Device, Pinned, Managed>() ? 0 : 1; }
