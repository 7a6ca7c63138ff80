//! The frames that the card itself has dropped, as the PF reports them.

use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::channel::Channel;
use super::virtchnl::{Operation, Selection, Stats};
use crate::Result;
use crate::driver::DeviceCounters;

/// A reset loses the counts since the last reading.
const PERIOD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Counters {
    /// What was missed, and what the card discarded or refused of ours.
    totals: [u64; 3],
    /// The last reading since the function was started, and its time.
    last: Option<([u32; 3], Instant)>,
    pub(super) faults: u64,
}

impl Counters {
    /// Forgets what the card counted while it was not ours.
    pub(super) fn restart(&mut self, channel: &mut Channel) -> Result<()> {
        self.last = None;
        self.read(channel)
    }

    pub(super) fn is_due(&self) -> bool {
        self.last.is_none_or(|(_, time)| time.elapsed() > PERIOD)
    }

    pub(super) fn read(&mut self, channel: &mut Channel) -> Result<()> {
        let whole = Selection::new(channel.resources.vsi, 0, 0);
        let stats: Stats = channel.query(Operation::GetStats, whole.as_bytes())?;
        // The card's counters have 32 bits, and i40e passes on their wrapping (`i40e_stat_update32`).
        let now = [stats.rx_discards, stats.tx_discards, stats.tx_errors].map(|it| it.get() as u32);
        if let Some((before, _)) = self.last.replace((now, Instant::now())) {
            for (nth, total) in self.totals.iter_mut().enumerate() {
                *total += u64::from(now[nth].wrapping_sub(before[nth]));
            }
        }
        Ok(())
    }

    pub(super) fn totals(&self) -> DeviceCounters {
        let [missed, discards, errors] = self.totals;
        let extra = [
            ("tx_card_discards", discards),
            ("tx_card_errors", errors),
            ("device_faults", self.faults),
        ];
        DeviceCounters {
            missed: Some(missed),
            extra: extra.map(|(name, count)| (name.to_owned(), count)).into(),
        }
    }
}
