//! Reading what the kernel says of this machine.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use itertools::Itertools;

/// The root under which `/proc` and `/sys` are read.
pub struct Host(pub PathBuf);

impl Host {
    pub fn read<T: FromStr>(&self, file: impl AsRef<Path>) -> Option<T> {
        fs::read_to_string(self.0.join(file)).ok()?.trim().parse().ok()
    }

    pub fn text(&self, file: impl AsRef<Path>) -> String {
        self.read(file).unwrap_or_default()
    }

    /// What follows `label` on its line of `file`.
    pub fn field(&self, file: &str, label: &str) -> Option<String> {
        self.text(file).lines().find_map(|line| {
            Some(line.strip_prefix(label)?.trim_start_matches([' ', '\t', ':']).to_owned())
        })
    }

    pub fn list(&self, folder: impl AsRef<Path>) -> Vec<String> {
        let entries = fs::read_dir(self.0.join(folder)).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).sorted().collect()
    }

    /// The last part of the path that a link leads to.
    pub fn link(&self, file: impl AsRef<Path>) -> Option<String> {
        Some(fs::read_link(self.0.join(file)).ok()?.file_name()?.to_string_lossy().into_owned())
    }

    pub fn is_up(&self, interface: &str) -> bool {
        const IFF_UP: u32 = 1;
        let flags = self.text(format!("sys/class/net/{interface}/flags"));
        u32::from_str_radix(flags.trim_start_matches("0x"), 16)
            .is_ok_and(|flags| flags & IFF_UP != 0)
    }
}
