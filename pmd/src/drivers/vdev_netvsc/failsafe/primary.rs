//! The member that comes and goes: looking for it, starting it, and letting go of it.

use std::time::{Duration, Instant};

use crate::driver::{Device, DeviceCounters, Health, Queues, Setup};
use crate::{Error, MacFilter, Result, logging};

const SEARCH_PERIOD: Duration = Duration::from_millis(200);
/// Each attempt to start restarts the port, so after a failure the wait doubles, up to this.
const LONGEST_WAIT: Duration = Duration::from_mins(1);

/// Where the primary comes from.
pub(crate) trait Hotplug: Send {
    /// What the names of its counters begin with.
    const KIND: &str;

    /// What to call it in the log.
    fn describe(&self) -> String;

    /// What to tell a user who expected it to be there.
    fn why_absent(&self) -> &'static str;

    /// Opens it, if it is there.
    fn open(&mut self) -> Result<Option<Box<dyn Device>>>;
}

pub(super) struct Primary<H> {
    device: Option<Box<dyn Device>>,
    hotplug: H,
    is_started: bool,
    next_search: Instant,
    wait_after_failure: Duration,
    /// What the devices that are closed had counted.
    past: DeviceCounters,
    removals: u64,
}

impl<H: Hotplug> Primary<H> {
    pub(super) fn open(mut hotplug: H) -> Result<Self> {
        let device = hotplug.open()?;
        if device.is_none() {
            let (name, why) = (hotplug.describe(), hotplug.why_absent());
            logging::warn!("{name} is not there, and the port is slower without it: {why}");
        }
        Ok(Self {
            device,
            hotplug,
            is_started: false,
            next_search: Instant::now() + SEARCH_PERIOD,
            wait_after_failure: SEARCH_PERIOD,
            past: DeviceCounters::new(Some(0)),
            removals: 0,
        })
    }

    /// The device, if the port has its queues.
    pub(super) fn started(&mut self) -> Option<&mut (dyn Device + 'static)> {
        self.device.as_deref_mut().filter(|_| self.is_started)
    }

    /// Its datapath, if a start would use it. The report at the end of a run shows that of a stopped port.
    pub(super) fn datapath(&mut self) -> Option<&'static str> {
        let status = self.device.as_mut()?.status();
        status.datapath.filter(|_| status.link_up)
    }

    /// Gives no queues if it is away or has no link, or if it fails and `may_fall_back`.
    pub(super) fn start(
        &mut self,
        setup: Setup<'_>,
        filter: &MacFilter,
        may_fall_back: bool,
    ) -> Result<Option<Queues>> {
        self.service();
        let Some(device) = self.device.as_deref_mut() else { return Ok(None) };
        if !device.status().link_up {
            return Ok(None);
        }
        let error = match device.set_filter(filter).and_then(|_| device.start(setup)) {
            Ok(queues) => {
                (self.is_started, self.wait_after_failure) = (true, SEARCH_PERIOD);
                return Ok(Some(queues));
            }
            Err(error) => error,
        };
        // It may have been removed just now.
        self.service();
        if self.device.is_some() && !may_fall_back {
            return Err(error);
        }
        self.give_up(&error);
        Ok(None)
    }

    pub(super) fn stop(&mut self) {
        self.started().into_iter().for_each(Device::stop);
        self.is_started = false;
    }

    /// Says whether a started port must restart, to get its queues or to be rid of them.
    pub(super) fn service(&mut self) -> Health {
        if self.device.is_none() && Instant::now() >= self.next_search {
            self.search();
        }
        let Some(device) = &mut self.device else { return Health::Good };
        let (health, status) = (device.service(), device.status());
        match health {
            Ok(Health::Good) if !status.removed && status.link_up == self.is_started => {}
            _ if self.is_started => return Health::Restart,
            Err(error) => self.give_up(&error),
            Ok(_) if status.removed => {
                logging::warn!("{} was taken away; the port goes on", self.hotplug.describe());
                self.removals += 1;
                self.close();
            }
            Ok(_) => return Health::Restart,
        }
        Health::Good
    }

    fn search(&mut self) {
        self.next_search = Instant::now() + SEARCH_PERIOD;
        match self.hotplug.open() {
            Ok(None) => {}
            Ok(device) => {
                logging::info!("{} has come", self.hotplug.describe());
                self.device = device;
            }
            Err(error) => self.give_up(&error),
        }
    }

    fn give_up(&mut self, error: &Error) {
        self.close();
        let (name, wait) = (self.hotplug.describe(), self.wait_after_failure);
        logging::warn!("the port does without {name} for {wait:?}: {error}");
        self.next_search = Instant::now() + wait;
        self.wait_after_failure = LONGEST_WAIT.min(2 * wait);
    }

    fn close(&mut self) {
        if let Some(mut device) = self.device.take() {
            self.past.add(device.counters());
        }
    }

    pub(super) fn counters(&mut self) -> DeviceCounters {
        let mut all = DeviceCounters::new(Some(0));
        all.extra.push(("removals".to_owned(), self.removals));
        all.add(self.past.clone());
        self.device.iter_mut().for_each(|device| all.add(device.counters()));
        all.extra.iter_mut().for_each(|(name, _)| *name = format!("{}_{name}", H::KIND));
        all
    }
}
