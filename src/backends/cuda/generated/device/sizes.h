// What these kernels and their launches agree on.
#pragma once

namespace rabbet::detail::cuda {

constexpr int map_threads = 256;
constexpr int square_side = 16;  ///< In tiles, of which each thread has one.

/// A few long rows cannot fill the device, so one launch reduces parts of them, and a second merges the parts.
enum ReductionPhase : unsigned char { whole_rows, parts_of_rows, merging_parts };

constexpr int chunks_in_flight = 4;  ///< For each thread of a reduction.
constexpr int partial_bytes = 16;    ///< Room for any reduction's state.

constexpr int scan_threads = 256;
constexpr int scan_items = 4;  ///< That a thread takes at a time.
constexpr int scan_tile = scan_items * scan_threads;

constexpr int sort_threads = 1024;
constexpr int sort_tile = 2 * sort_threads;

constexpr int attention_threads = 128;
constexpr int attention_rows = 64;  ///< Of a tile of queries, keys or values.

/// In shared memory such a row is padded with zeros to a multiple of 16 columns. 16 more bytes avoid bank conflicts.
constexpr int attention_row_bytes(int columns) { return (columns + 15) / 16 * 32 + 16; }

constexpr int slab_threads = 256;
constexpr int slab_most_merges = 4;
/// The lanes for one pixel of a slab: a power of two.
constexpr int slab_lanes(int channels) { return channels <= 8 ? 1 : 2 * slab_lanes((channels + 1) / 2); }

}  // namespace rabbet::detail::cuda
