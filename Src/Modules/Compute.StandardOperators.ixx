// The library's templates are instantiated in the importer, and their operators are looked up there.
// With these, an importer needs no standard header that its own code does not.
module;
#include <array>
#include <functional>
#include <map>
#include <memory>
#include <memory_resource>
#include <new>
#include <optional>
#include <string>
#include <typeinfo>
#include <vector>

export module Compute.StandardOperators;

#ifdef __GLIBCXX__
export using ::operator new;

export namespace std {
using std::operator==;
using std::operator<=>;
using std::operator+;
using std::operator-;
using std::initializer_list;
using std::strong_ordering;
using std::type_info;
} // namespace std

export namespace std::pmr {
using std::pmr::operator==;
} // namespace std::pmr

#if _GLIBCXX_RELEASE < 16 // From then on they are friends of the iterator.
export namespace __gnu_cxx {
using __gnu_cxx::operator==;
using __gnu_cxx::operator<=>;
using __gnu_cxx::operator+;
using __gnu_cxx::operator-;
} // namespace __gnu_cxx
#endif
#endif
