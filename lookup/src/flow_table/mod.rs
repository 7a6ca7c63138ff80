//! Exact matches.
