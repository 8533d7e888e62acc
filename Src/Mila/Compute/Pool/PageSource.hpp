#pragma once

#include <Mila/Compute/Platform/Progress.hpp>
#include <Mila/Compute/Pool/Address.hpp>

#include <atomic>
#include <optional>
#include <span>

namespace Mila::Dnn::Compute {

/// Where a pool gets its memory. It is called only to grow, stitch and trim, from any thread.
///
/// A call that fails changes nothing. It throws `std::bad_alloc` if memory has run out.
class PageSource {
public:
    /// The source's name for the physical memory of one page.
    using Handle = std::uint64_t;

    /// What the calls below do.
    enum class Layout : std::uint8_t {
        exact, ///< `reserve` allocates, once for each block and at the block's size.
        segments, ///< `reserve` allocates; the pool divides each allocation.
        range, ///< `reserve` takes addresses; `create` and `map` back them page by page.
        stitchedRange ///< As `range`, and a page can be mapped at several addresses.
    };

    /// Whether a pool can give back its pages and keep their addresses. That needs one of the two range layouts.
    enum class Sleep : std::uint8_t {
        never,
        withContents, ///< `transfer` reaches the pages' bytes.
        empty ///< The pages have no bytes.
    };

    /// A move of the pages' bytes to or from the host.
    struct Transfer {
        bool toHost = true;
        std::span<const Detail::Span> spans; ///< In order of address, if `prepare` is given.
        /// Reads or writes the bytes of a part of a span, which the host finds at `bytes`. Several threads call it.
        /// The same thread will next take up to `following` bytes that come after the part.
        std::function<void(std::size_t span, Detail::Span part, std::byte* bytes, std::size_t following)> copy;
        /// Must have returned before the pages below `end` are touched.
        std::function<void(Address end)> prepare = [](Address /*end*/) {};
        Progress progress{};
        bool toNewPages = false; ///< The host's side has yet to be touched, and is slower than any link.
        /// Where a file is read: the bytes that a thread takes at a time, up to 4 MiB. Otherwise zero.
        std::size_t grain = 0;
    };

    /// What a pool must know of its source.
    struct Shape {
        Layout layout = Layout::segments;
        std::size_t granularity = 2 * Detail::mebibyte; ///< Of every size; a power of two.
        std::size_t capacity = 0; ///< No larger request can succeed.
        bool releaseWaits = false; ///< `unreserve` waits for all work.
        bool lostInFork = false; ///< A forked child cannot use the source, and never calls it.
        Sleep sleep = Sleep::never;
        bool largePages = false; ///< Each growth is one page, if that can be.
    };

    explicit PageSource(Shape shape) noexcept : shape_(shape) {}
    PageSource(const PageSource&) = delete;
    PageSource& operator=(const PageSource&) = delete;
    virtual ~PageSource() = default;

    /// Takes memory or addresses, as the layout says, and gives them back.
    virtual Address reserve(std::size_t bytes) = 0;
    virtual void unreserve(Address address, std::size_t bytes) noexcept = 0;

    /// Makes and destroys the physical memory of a page.
    virtual Handle create(std::size_t /*bytes*/) { return 0; }
    virtual void destroy(Handle /*page*/) noexcept {}

    /// Puts a page at a reserved address, and takes it away.
    virtual void map(Address /*address*/, std::size_t /*bytes*/, Handle /*page*/) {}
    virtual void unmap(Address /*address*/, std::size_t /*bytes*/) noexcept {}

    /// Called on a run of newly mapped pages, before any is used.
    virtual void enable(Address /*address*/, std::size_t /*bytes*/) {}

    /// Called in a trim on free memory in a page that stays. Its contents are not needed. It must not block.
    virtual void discard(Address /*address*/, std::size_t /*bytes*/) noexcept {}

    /// Carries out a transfer, and waits for it. By default the host touches the pages itself.
    virtual void transfer(const Transfer& transfer);

    /// Called after a trim, to finish any release that the system refused.
    virtual void tidy() noexcept {}

    /// What the system could still give, where that is known.
    virtual std::optional<std::size_t> freeBytes() { return std::nullopt; }

    /// What is left under a limit on the addresses that `reserve` takes, if there is one.
    virtual std::optional<std::size_t> addressRoom() { return std::nullopt; }

    [[nodiscard]] const Shape& shape() const noexcept { return shape_; }
    [[nodiscard]] std::uint64_t driverCalls() const noexcept { return driverCalls_.load(); }

protected:
    void countCalls() noexcept { ++driverCalls_; }

private:
    Shape shape_;
    std::atomic<std::uint64_t> driverCalls_{0};
};

} // namespace Mila::Dnn::Compute
