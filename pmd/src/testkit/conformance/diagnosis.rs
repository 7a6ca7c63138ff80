//! What a failed check says, beyond its assertion.

use std::fmt::Write;

use super::frames::{self, Frame};
use crate::{DropReason, Port, logging};

/// Fails unless the same frames `arrived` as were `sent`, and says how the first that differs does.
#[track_caller]
pub(super) fn expect_same(arrived: &[Frame], sent: &[Frame]) {
    if arrived == sent {
        return;
    }
    let nth = arrived.iter().zip(sent).take_while(|(one, other)| one == other).count();
    let how = match (arrived.get(nth), sent.get(nth)) {
        (None, _) => "is missing".to_owned(),
        (Some(frame), _) if frame.len() >= 14 && frame[6..12] != frames::SOURCE => {
            format!("is another station's, of type {:02x}{:02x}", frame[12], frame[13])
        }
        (Some(_), None) => "is one too many".to_owned(),
        (Some(frame), Some(_)) if sent.contains(frame) => "is out of its place".to_owned(),
        (Some(frame), Some(wanted)) => format!(
            "has {} bytes for {}, and differs from byte {} on",
            frame.len(),
            wanted.len(),
            frame.iter().zip(wanted).take_while(|(one, other)| one == other).count()
        ),
    };
    panic!("{} frames arrived for {}, and frame {nth} {how}", arrived.len(), sent.len());
}

/// Logs the counts of these ports if it is dropped by a panic.
pub(super) struct CountsOnFailure(pub(super) [Port; 2]);

impl Drop for CountsOnFailure {
    fn drop(&mut self) {
        for port in self.0.iter().filter(|_| std::thread::panicking()) {
            let (info, stats) = (port.info(), port.stats());
            let mut line =
                format!("{} has its link {}", info.name, if info.link_up { "up" } else { "down" });
            for (side, counts) in [("rx", &stats.rx), ("tx", &stats.tx)] {
                let drops = DropReason::ALL.iter().map(|&why| (why.name(), counts.dropped(why)));
                for (name, count) in
                    drops.filter(|&(_, count)| count > 0).chain([("packets", counts.packets)])
                {
                    let _ = write!(line, ", {side} {name} {count}");
                }
            }
            for (name, count) in stats.extra.iter().filter(|(_, count)| *count > 0) {
                let _ = write!(line, ", {name} {count}");
            }
            logging::warn!("{line}");
        }
    }
}
