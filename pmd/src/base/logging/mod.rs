//! Logging that never holds up a port.
//!
//! The library queues its lines, and a thread passes them to the program's `log` logger. If that blocks, as when
//! nobody reads standard error, the newest 1024 lines are kept. The rest are counted, and a line says how many.

pub(crate) mod macros;
mod queue;

use std::fmt;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

use log_facade::{Level, LevelFilter, Log, Metadata, Record};

use crate::logging;

pub(crate) use macros::{
    queued_debug as debug, queued_error as error, queued_info as info, queued_warn as warn,
};
use queue::Queue;

/// A process has one logger, so its runtimes share the queue.
static QUEUE: Queue = Queue::new(write);
static WRITES_TO_STDERR: AtomicBool = AtomicBool::new(false);

/// Sends the whole program's log, and the messages of its panics, through the queue to standard error.
///
/// If the program has a logger already, this only sets the level. Call [`flush`] before the program ends.
pub fn to_stderr(level: LevelFilter) {
    log_facade::set_max_level(level);
    if log_facade::set_logger(&QueuedStderr).is_ok() {
        WRITES_TO_STDERR.store(true, Ordering::Relaxed);
        std::panic::set_hook(Box::new(|panic| {
            let thread = std::thread::current();
            let (name, what) =
                (thread.name().unwrap_or("unnamed"), crate::base::panics::describe(panic));
            logging::error!("thread `{name}` {what}{}", crate::base::panics::backtrace());
            // The process may be about to abort.
            flush();
        }));
    }
}

/// Waits until the lines that are queued have been written, or none has been for a second.
///
/// Closing a [`Runtime`](crate::Runtime) or stopping a [`Service`](crate::Service) does this too.
pub fn flush() {
    QUEUE.flush();
}

/// How many lines this process has lost.
#[doc(hidden)]
pub fn lost_lines() -> u64 {
    QUEUE.lost()
}

/// What the macros call.
pub(crate) fn submit(
    level: Level,
    (module, file, line): (&'static str, &'static str, u32),
    text: fmt::Arguments<'_>,
) {
    if level <= log_facade::STATIC_MAX_LEVEL && level <= log_facade::max_level() {
        QUEUE.push(Line { level, text: text.to_string(), source: Some((module, file, line)) });
    }
}

struct Line {
    level: Level,
    text: String,
    /// The module, file and line in the library.
    source: Option<(&'static str, &'static str, u32)>,
}

/// Runs on the queue's thread, and may block. Returns whether the line was written.
fn write(&Line { level, ref text, source }: &Line) -> bool {
    if WRITES_TO_STDERR.load(Ordering::Relaxed) {
        let label = match level {
            Level::Error => "error",
            Level::Warn => "warning",
            Level::Info => "note",
            Level::Debug | Level::Trace => "debug",
        };
        return io::stderr().write_all(format!("{label}: {text}\n").as_bytes()).is_ok();
    }
    let module = source.map_or(module_path!(), |(module, ..)| module);
    let pass_on = || {
        log_facade::logger().log(
            &Record::builder()
                .level(level)
                .target(module)
                .module_path_static(Some(module))
                .file_static(source.map(|(_, file, _)| file))
                .line(source.map(|(.., line)| line))
                .args(format_args!("{text}"))
                .build(),
        );
    };
    catch_unwind(AssertUnwindSafe(pass_on)).is_ok()
}

struct QueuedStderr;

impl Log for QueuedStderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= log_facade::max_level()
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let text = record.args().to_string();
            QUEUE.push(Line { level: record.level(), text, source: None });
        }
    }

    fn flush(&self) {
        flush();
    }
}
