//! A child between its fork and its exec, as any thread of an application may have at any time.
#![expect(unsafe_code, reason = "`pre_exec` runs in a copy of a process with several threads")]

use std::io::{PipeWriter, Read, Write, pipe};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Has a copy of every descriptor that was open when it was made, until it is dropped.
///
/// Those of other tests too, so it is for a test that [is alone](crate::host::alone).
pub struct Heir {
    release: PipeWriter,
    parent: Option<JoinHandle<()>>,
}

impl Heir {
    /// Forks one.
    pub fn fork() -> Self {
        let [(mut forked, mut announce), (mut released, release)] =
            [pipe().unwrap(), pipe().unwrap()];
        let mut child = Command::new("true");
        // SAFETY: reading and writing a pipe neither allocate nor lock.
        unsafe {
            child.pre_exec(move || {
                announce.write_all(&[0]).and_then(|()| released.read_exact(&mut [0]))
            })
        };
        let parent = thread::spawn(move || assert!(child.status().unwrap().success()));
        forked.read_exact(&mut [0]).unwrap();
        Self { release, parent: Some(parent) }
    }

    /// Drops `old` while a child has its descriptors, and calls `renew` shortly before that lets go.
    pub fn between<T>(old: impl Sized, renew: impl FnOnce() -> T) -> T {
        let heir = Self::fork();
        drop(old);
        thread::scope(|scope| {
            scope.spawn(move || {
                thread::sleep(Duration::from_millis(200));
                drop(heir);
            });
            renew()
        })
    }
}

impl Drop for Heir {
    fn drop(&mut self) {
        self.release.write_all(&[0]).unwrap();
        self.parent.take().unwrap().join().unwrap();
    }
}
