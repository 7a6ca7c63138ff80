//! Tables and numbers, as several commands print them, and the files of text that they read.

pub mod file;
pub mod format;
pub mod table;
