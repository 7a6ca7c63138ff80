//! Passing a device's asynchronous errors to the endpoints that they concern.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};

use crossbeam::atomic::AtomicCell;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use crate::{Context, Error, Event, Fault, ObjectId, Result};

/// Where one queue pair's error is left, for its own thread to find.
pub(super) type Alarm = AtomicCell<Option<Fault>>;

/// A thread that sleeps until the device has an event.
pub(super) struct Watcher {
    board: Arc<Board>,
    thread: Option<JoinHandle<()>>,
}

struct Board {
    context: Arc<Context>,
    stop: OwnedFd,
    /// Held while events are read, so that one about an object that is gone cannot reach another at its address.
    subscribers: Mutex<Vec<Subscriber>>,
    is_lost: AtomicBool,
}

struct Subscriber {
    objects: [ObjectId; 3],
    alarm: Weak<Alarm>,
}

impl Watcher {
    pub(super) fn start(context: &Arc<Context>) -> Result<Self> {
        let stop = eventfd(0, EventfdFlags::CLOEXEC)
            .map_err(|errno| Error::Call { step: "eventfd", errno: errno.raw_os_error() })?;
        let board = Arc::new(Board {
            context: Arc::clone(context),
            stop,
            subscribers: Mutex::default(),
            is_lost: false.into(),
        });
        let shared = Arc::clone(&board);
        let thread =
            thread::Builder::new().name("pollmode-rdma".into()).spawn(move || shared.watch());
        let thread =
            thread.map_err(|_| Error::Call { step: "pthread_create", errno: libc::EAGAIN })?;
        Ok(Self { board, thread: Some(thread) })
    }

    /// An alarm for a queue pair and its two completion queues.
    pub(super) fn subscribe(&self, objects: [ObjectId; 3]) -> Arc<Alarm> {
        let (alarm, mut subscribers) = (Arc::default(), self.board.deliver());
        subscribers.retain(|subscriber| subscriber.alarm.strong_count() > 0);
        subscribers.push(Subscriber { objects, alarm: Arc::downgrade(&alarm) });
        alarm
    }

    /// Returns once every event that the device has raised so far has reached its alarm.
    pub(super) fn catch_up(&self) {
        self.board.catch_up();
    }

    pub(super) fn is_lost(&self) -> bool {
        self.board.is_lost.load(Ordering::Relaxed)
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let told = rustix::io::write(&self.board.stop, &1_u64.to_ne_bytes());
        if let Some(thread) = self.thread.take().filter(|_| told.is_ok()) {
            // A panic there has been reported already.
            let _ = thread.join();
        }
    }
}

impl Board {
    fn watch(&self) {
        let events = self.context.event_descriptor();
        // The descriptor of a device that is gone is always ready.
        while !self.is_lost.load(Ordering::Relaxed) {
            let mut watched =
                [PollFd::new(&self.stop, PollFlags::IN), PollFd::new(&events, PollFlags::IN)];
            if poll(&mut watched, None).is_ok() && !watched[0].revents().is_empty() {
                return;
            }
            self.catch_up();
        }
    }

    fn catch_up(&self) {
        drop(self.deliver());
    }

    fn deliver(&self) -> MutexGuard<'_, Vec<Subscriber>> {
        let subscribers = self.subscribers.lock().unwrap_or_else(PoisonError::into_inner);
        while let Some(event) = self.context.next_event() {
            let (object, fault) = match event {
                Event::QueueFailed(object) => (Some(object), Fault::Flushed),
                Event::CompletionQueueFailed(object) => (Some(object), Fault::Overrun),
                Event::DeviceFailed => (None, Fault::DeviceLost),
                Event::Other => continue,
            };
            self.is_lost.fetch_or(object.is_none(), Ordering::Relaxed);
            let concerns = |subscriber: &&Subscriber| {
                object.is_none_or(|object| subscriber.objects.contains(&object))
            };
            for alarm in subscribers
                .iter()
                .filter(concerns)
                .filter_map(|subscriber| subscriber.alarm.upgrade())
            {
                let mut known = alarm.load();
                fault.note(&mut known);
                alarm.store(known);
            }
        }
        subscribers
    }
}
