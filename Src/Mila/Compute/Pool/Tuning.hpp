// Every threshold of the pool, with its reason. A "share" is a divisor: 64 stands for a 64th. Times are an H100's, and
// figures for waste come from dry runs of 21 traces above 4 GiB, at four scales each.
#pragma once

#include <Mila/Compute/Pool/Address.hpp>

#include <chrono>

namespace Mila::Dnn::Compute::Detail::Tuning {

inline constexpr std::size_t kibibyte = 1024;

// Placing a block

/// Blocks under `smallBytes` gather in pockets of one device page, so that each does not pin a page between two large
/// ones. Twelve other rules for a block's place in its hole all wasted more.
inline constexpr std::size_t smallBytes = 256 * kibibyte;
inline constexpr std::size_t pocketBytes = 2 * mebibyte;

/// Host blocks up to `tinyBytes` share a slab, since a record of 128 bytes for each would outweigh them.
inline constexpr std::size_t tinyBytes = 512;
inline constexpr std::size_t slabBytes = 4 * kibibyte;

/// How many holes a search looks at. These keep a call's cost apart from the number of holes.
inline constexpr std::size_t holesInQuickSearch = 4;
inline constexpr std::size_t holesInThoroughSearch = 32;
inline constexpr std::size_t holesInStitchSearch = 256;

/// What a heap keeps for a workload that repeats. They bound the records, and the driver's page tables.
inline constexpr std::size_t mostStitches = 512;
inline constexpr std::size_t mostStitchedPages = 16384;
inline constexpr std::size_t mostRememberedPlaces = 32768;

// Growing. The driver takes about 65 us for a page, whatever its size, and the waste is in pages that are partly used.

/// A page is this share of the pool or of its block. A small pool takes a `smallPoolShare`, up to `usualPageBytes`.
/// Pages three times as large halve the driver's time, but waste up to 3% where these waste 1.8%.
inline constexpr std::size_t pageShareOfPool = 768;
inline constexpr std::size_t pageShareOfBlock = 256;
inline constexpr std::size_t smallPoolShare = 64;
inline constexpr std::size_t usualPageBytes = 6 * mebibyte;

/// No page is larger, so that what one huge block leaves can be returned in parts.
inline constexpr std::size_t largestPageBytes = 32 * mebibyte;
inline constexpr std::size_t mostLargestPages = 32768; ///< Beyond 1 TiB, as in a dry run, the records would matter.

/// The same where large pages are asked for. Another process takes about 0.1 ms to open a page, whatever its size.
inline constexpr std::size_t largePageBytes = 1024 * mebibyte;

/// A heap grows by at least this share of itself, so that a run of small requests does not call the driver for each.
inline constexpr std::size_t growthShareForPages = 1024;
inline constexpr std::size_t growthShareForSegments = 64;
inline constexpr std::size_t usualGrowthBytes = 6 * mebibyte;

/// The end of a segment that is too short for the next block is lost. So where segments can have any size, a heap
/// beyond this size gives a block one of its own, unless so many fit into a step.
inline constexpr std::size_t leastPackedHeapBytes = 64 * mebibyte;
inline constexpr std::size_t leastBlocksInSegment = 32;
inline constexpr std::size_t growthShareForFineSegments = 256;

/// A stitch that saves less than this share of the pool is not worth its mappings.
inline constexpr std::size_t negligibleShare = 1024;

/// From this growth on, the device is first asked whether it has the room. Asking takes about as long as one page.
inline constexpr std::size_t growthWorthAsking = 64 * mebibyte;

/// Once the host has said how much room it has, this share of it is pinned without asking again, up to a bound.
inline constexpr std::size_t unaskedShareOfRoom = 16;
inline constexpr std::size_t mostUnaskedBytes = 128 * mebibyte;

/// Beyond this many ranges, as with hundreds of graphs, ranges of the device's size would use up the address space.
inline constexpr std::size_t mostRoomyRanges = 64;
inline constexpr std::size_t modestRangeBytes = 1024 * mebibyte;
inline constexpr std::size_t leastRangeBytes = 64 * mebibyte;

/// Under a limit on addresses: the share of what is left that a range may take, and that stitches may keep.
inline constexpr std::size_t rangeShareOfAddresses = 16;
inline constexpr std::size_t stitchShareOfAddresses = 8;

/// Memory that cannot merge is released once the pool holds this share more than its live peak, and some for each
/// thread.
inline constexpr std::size_t idleShareForSegments = 2;
inline constexpr std::size_t idleShareForExtensible = 32;
inline constexpr std::size_t idleBytesForEachThread = 64 * mebibyte;

/// A page of an extensible block is at most this share of what lies before it, which bounds the waste at its end.
inline constexpr std::size_t pageShareOfExtensible = 64;

// What a lane keeps

/// A lane's first blocks are loans, so that a thread or stream that needs little gets no heap (16 KiB of records).
inline constexpr std::size_t loansBeforeHeap = 16;

/// A lane takes memory to keep in pieces as large as itself: from this up to a pocket, or to so many of its largest
/// kept blocks. With busy streams, pieces of one were 15% slower, and pieces of four held 10% more.
inline constexpr std::size_t leastPieceBytes = 16 * kibibyte;
inline constexpr std::size_t keptBlocksInPiece = 2;

/// Where a freed block must wait for its stream, a lane takes so much before it asks about that. Asking takes as long
/// as a dozen pairs.
inline constexpr std::size_t leastBytesBetweenPolls = 256 * kibibyte;

/// Holes that are taken from a lane are no smaller than a pocket, than this share of the commons, and where lanes
/// overlap than so many kept blocks. With a 256th, one trace wasted half as much again. With two blocks, lanes only
/// took them back.
inline constexpr std::size_t leastRecalledBytes = pocketBytes;
inline constexpr std::size_t recalledShare = 1024;
inline constexpr std::size_t keptBlocksInRecalledHole = 8;

/// Smaller holes are taken too, from lanes that have this many times more to spare than live, once all those have so
/// much.
inline constexpr std::size_t idleSpareOverLive = 4;
inline constexpr std::size_t mostIdleSpareBytes = 16 * mebibyte;

/// A trim takes every hole that is sure to hold a whole page of the system's.
inline constexpr std::size_t leastTrimmedBytes = 8 * kibibyte;

/// A loan takes three to five times as long as a lane's own block. Where lanes overlap and more than one allocation in
/// `loanCost` is a loan, they keep memory for blocks twice as large.
inline constexpr std::int64_t loanCost = 8;
inline constexpr std::int64_t contendedLoanCost = 256; ///< Threads that meet at the commons take 4 to 14 us for a pair.
inline constexpr std::int64_t loanBudget = 1000;

/// That stops at this share of a lane's part of the live peak, within these bounds. With 16 busy streams and a peak of
/// 4 GiB, keeping 8 MiB blocks held 13% more than keeping 4 MiB ones, and keeping all blocks three times as much.
inline constexpr std::size_t keptShareOfLane = 64;
inline constexpr std::size_t keptSizeAlwaysAllowed = 4 * mebibyte;
inline constexpr std::size_t mostKeptSize = 16 * mebibyte;

/// A lane that borrows so many times in a row is on its own again. The longest turns in the traces are shorter.
inline constexpr std::size_t loansOfLoneLane = 4096;

// Lanes that overlap

/// One round asks no more timelines than this, at about 1 us each.
inline constexpr std::size_t mostPollsInRound = 16;

/// Lanes count as overlapping until so many rounds in a row have found all of them idle.
inline constexpr int idleRoundsToForget = 8;

/// Threads count as overlapping if this share of so many loans comes back while another thread is borrowing.
inline constexpr std::size_t interleavedShare = 16;
inline constexpr std::size_t loansToJudgeThreads = 100;

/// After a loan has followed another timeline, lanes count as ordered for so many allocations: three steps of FSDP2.
inline constexpr std::int64_t allocationsInOrder = 4096;

/// Where lanes overlap and the pool holds this share more than its live peak, a new stitch costs so many allocations.
/// It takes 0.2 to 2 ms, so the cheapest stay out of the p99, and the dearest add about 25 ns to a pair.
inline constexpr std::size_t looseShare = 4;
inline constexpr std::int64_t cheapestStitch = 128;
inline constexpr std::int64_t dearestStitch = 8000;
inline constexpr std::int64_t mostSavedStitches = 32;
inline constexpr std::int64_t stitchBudget = 32000;

/// A block above this share of the pool gets the cheapest, and first reuses its own stream's busy memory. Four threads
/// that serve a model then held 1.57 times their live peak, and not 1.9.
inline constexpr std::size_t weightyShare = 64;

/// While the pool is tighter, the first stitches are free, up to so many times the live peak: a first step needs them.
inline constexpr std::size_t freeStitchesPerLiveByte = 2;

/// Beyond so many busy spans, and then at each doubling, their timelines are asked. Searches walk them.
inline constexpr std::size_t busySpansWithoutPolling = 256;

/// A timeline remembers so many others that it follows. PyTorch has as many streams of one priority.
inline constexpr std::size_t mostFollowed = 32;

/// A stream has at most so many fences pending, each an event. Later ones replace the last.
inline constexpr std::size_t pendingFences = 8;

/// A block that more closed timelines have used waits for all work instead, so that its list of users stays short.
inline constexpr std::size_t mostClosedUsers = 16;

/// A lane keeps the empty queues of so many timelines that its frees have waited for, which saves making them again.
inline constexpr std::size_t deferredQueuesKept = 4;

// At the limit

/// After the limit was met, lanes share all large blocks for so many allocations.
inline constexpr std::int64_t allocationsAtLimit = 65536;

/// After so many new stitches there, a wait on the device comes first. A capped pipeline then ran in 312 us a step, and
/// not 405.
inline constexpr std::size_t stitchesBeforeWaiting = 32;

/// A stitch of busy memory is first tried when that makes up this share of the block, and then at each doubling.
inline constexpr std::size_t busyShareOfFirstStitch = 4;

// Sleep

/// Pages that are nearly full are joined before they wake, up to this share of the pool. The link carries a 2 MiB page
/// in less time than the driver takes to make it.
inline constexpr std::size_t joinedPageShareOfPool = 32;

/// A hole under this size crosses the link with its neighbours: starting a transfer takes as long.
inline constexpr std::size_t leastSkippedBytes = 256 << 10;

// Waits of the host

/// Frees that wait for all work: a call without a stream waits for it once they pass this share of the live peak, or
/// the floor. It does so sooner where the pool would have to grow.
inline constexpr std::size_t backlogShare = 8;
inline constexpr std::size_t leastBacklog = 64 * mebibyte;
inline constexpr std::size_t backlogShareBeforeGrowing = 256;
inline constexpr std::size_t leastBacklogBeforeGrowing = 16 * mebibyte;

/// How long a host that is far ahead waits for its own freed pinned blocks. Their work may be waiting for this thread.
inline constexpr std::chrono::milliseconds longestWaitForOwnFrees{50};

/// CUDA reports a graph's end from a thread of its own, within this time of its last launch.
inline constexpr std::chrono::milliseconds graphEndDelay{5};

/// A trim that frees so many bytes of records has `malloc` pass them on to the system.
inline constexpr std::size_t recordsWorthReturning = 4 * mebibyte;

/// A wait for any of several streams must poll. Its pauses double, so that a short wait ends soon and a long one is
/// cheap.
inline constexpr std::chrono::microseconds firstPause{10};
inline constexpr std::chrono::microseconds longestPause{1000};

/// Between looks at another thread's release of pages: about one call of the driver's.
inline constexpr std::chrono::microseconds pauseForReleases{100};

// Steps and batches. These are round numbers, and were not tuned.

/// What one thread takes at a time, when several copy memory or give it back.
inline constexpr std::size_t transferChunkBytes = 4 * mebibyte;
inline constexpr std::size_t decommitChunkBytes = 32 * mebibyte;

/// A new range of addresses is so many times the one that was outgrown, and less where addresses are limited.
inline constexpr std::size_t rangeGrowth = 8;
inline constexpr std::size_t rangeGrowthUnderLimit = 2;

/// Records of blocks are made in batches that double, so that a lane with few blocks stays small.
inline constexpr std::size_t leastRecordsInBatch = 16;
inline constexpr std::size_t mostRecordsInBatch = 128;

/// With more blocks, a sparse table of them would outgrow the processor's cache.
inline constexpr std::size_t mostBlocksInSparseTable = 32768;

/// A lane counts as active if it made one of the last so many requests for each lane.
inline constexpr std::size_t recentRequestsForEachLane = 4;

/// Past so many timelines for each busy span, those whose work has ended are dropped.
inline constexpr std::size_t timelinesForEachBusySpan = 4;

} // namespace Mila::Dnn::Compute::Detail::Tuning
