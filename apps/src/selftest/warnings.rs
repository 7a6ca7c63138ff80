//! The library's warnings, which go into the report.

use std::sync::mpsc::{self, Receiver, Sender};

use log::{Level, LevelFilter, Log, Metadata, Record};

struct Collector(Sender<String>);

impl Log for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Warn
    }

    fn log(&self, record: &Record<'_>) {
        let _ = self.0.send(record.args().to_string());
    }

    fn flush(&self) {}
}

/// Becomes the program's logger.
pub fn collect() -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    log::set_max_level(LevelFilter::Warn);
    log::set_logger(Box::leak(Box::new(Collector(sender)))).expect("selftest has no other logger");
    receiver
}
