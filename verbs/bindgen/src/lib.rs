//! `rdma-sys` builds with bindgen 0.59, which fails on libclang 16 and later. This stands in for it.

pub use current::*;
