//! A device whose driver's panic fails its own port, and no other.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use super::{
    BondStatus, Capabilities, Device, DeviceCounters, FilterBy, FlowControl, FlowHandle, FlowTable,
    Health, Input, Needs, Queues, Setup, Status,
};
use crate::base::panics;
use crate::flow::Rule;
use crate::header::MacAddr;
use crate::{Counts, Error, MacFilter, PortConfig, Result};

/// Has the methods of [`Device`]. After a panic the driver's state is in doubt, so it is only stopped and dropped.
pub(crate) struct GuardedDevice {
    /// `None` once it is closed. It is in a cell because [`FlowTable`] has methods that take `&self`.
    device: RefCell<Option<Box<dyn Device>>>,
    guard: Arc<Guard>,
    /// The last values read, which are reported after a panic.
    status: Status,
    counters: DeviceCounters,
}

/// Runs the code of one device's driver, and keeps its first panic.
pub(crate) struct Guard {
    name: String,
    panic: OnceLock<Error>,
}

impl Guard {
    pub(crate) fn run<T>(&self, call: impl FnOnce() -> T) -> Result<T> {
        panics::catch(&self.name, call).inspect_err(|panic| {
            self.panic.get_or_init(|| panic.clone());
        })
    }

    /// Drops them one by one, since a second panic while the first unwinds would abort the process.
    pub(crate) fn drop_each<T>(&self, items: impl IntoIterator<Item = T>) {
        for item in items {
            // A panic is logged and kept.
            let _ = self.run(|| drop(item));
        }
    }

    /// Fails if the driver has panicked.
    pub(crate) fn check(&self) -> Result<()> {
        self.panic.get().cloned().map_or(Ok(()), Err)
    }
}

impl GuardedDevice {
    pub(crate) fn new(name: &str, device: Box<dyn Device>) -> Self {
        Self {
            device: RefCell::new(Some(device)),
            guard: Arc::new(Guard { name: name.to_owned(), panic: OnceLock::new() }),
            status: Status::up(MacAddr([0; 6])),
            counters: DeviceCounters::new(None),
        }
    }

    /// For other code of this driver, such as that of its queues.
    pub(crate) fn guard(&self) -> Arc<Guard> {
        Arc::clone(&self.guard)
    }

    fn call<T>(&self, call: impl FnOnce(&mut dyn Device) -> T) -> Result<T> {
        self.guard.check()?;
        self.call_even_after_panic(call)
    }

    fn call_even_after_panic<T>(&self, call: impl FnOnce(&mut dyn Device) -> T) -> Result<T> {
        let mut device = self.device.borrow_mut();
        let device = device.as_deref_mut().expect("closing consumes the device");
        self.guard.run(|| call(device))
    }

    pub(crate) fn status(&mut self) -> Status {
        self.status = self.call(|device| device.status()).unwrap_or(Status {
            link_up: false,
            // Nobody must wait for the rest of a file.
            input: self.status.input.min(Input::Ended),
            ..self.status
        });
        self.status
    }

    pub(crate) fn card(&mut self) -> Option<String> {
        self.call(|device| device.card()).ok()?
    }

    pub(crate) fn bond(&mut self) -> Option<BondStatus> {
        self.call(|device| device.bond()).ok()?
    }

    pub(crate) fn prepare_to_yield(&mut self, next: &super::Args) {
        // The next service returns a panic.
        let _ = self.call(|device| device.prepare_to_yield(next));
    }

    pub(crate) fn counters(&mut self) -> DeviceCounters {
        if let Ok(counters) = self.call(|device| device.counters()) {
            self.counters = counters;
        }
        self.counters.clone()
    }

    pub(crate) fn capabilities(&mut self, wanted: &Needs) -> Result<Capabilities> {
        self.call(|device| device.capabilities(wanted))?
    }

    pub(crate) fn start(&mut self, setup: Setup<'_>) -> Result<Queues> {
        self.call(|device| device.start(setup))?
    }

    pub(crate) fn begin_outputs(&mut self) -> Result<()> {
        self.call(|device| device.begin_outputs())?
    }

    pub(crate) fn follow(&mut self, args: &super::Args) -> Result<()> {
        self.call(|device| device.follow(args))?
    }

    pub(crate) fn check_outputs(&mut self, sent: &Counts) -> Result<()> {
        self.call(|device| device.check_outputs(sent))?
    }

    pub(crate) fn stop(&mut self) {
        // `service` returns the panic.
        let _ = self.call_even_after_panic(|device| device.stop());
    }

    pub(crate) fn is_disconnecting(&mut self) -> bool {
        self.call(|device| device.is_disconnecting()).unwrap_or(false)
    }

    pub(crate) fn set_filter(&mut self, filter: &MacFilter) -> Result<FilterBy> {
        self.call(|device| device.set_filter(filter))?
    }

    pub(crate) fn adjust(&mut self, port: &PortConfig) -> Result<Health> {
        self.call(|device| device.adjust(port))?
    }

    pub(crate) fn flow_control(&mut self) -> Option<FlowControl> {
        self.call(|device| device.flow_control()).ok()?
    }

    pub(crate) fn set_flow_control(&mut self, wanted: FlowControl) -> Result<()> {
        self.call(|device| device.set_flow_control(wanted))?
    }

    pub(crate) fn flow_table(&mut self) -> Option<&mut dyn FlowTable> {
        if self.call(|device| device.flow_table().is_some()) == Ok(true) {
            Some(self)
        } else {
            None
        }
    }

    pub(crate) fn service(&mut self) -> Result<Health> {
        self.call(|device| device.service())?
    }

    /// Drops the device. Fails if its driver has panicked, then or before.
    pub(crate) fn close(self) -> Result<()> {
        let guard = self.guard();
        drop(self);
        guard.check().map_err(|panic| panic.about(&guard.name))
    }

    fn call_table<T>(&self, call: impl FnOnce(&mut dyn FlowTable) -> Result<T>) -> Result<T> {
        let outcome = self.call(|device| device.flow_table().map(call))?;
        outcome.unwrap_or_else(|| Err(Error::runtime("the device no longer runs rules")))
    }

    fn guarded(&self, attachment: FlowHandle) -> FlowHandle {
        Box::new(GuardedAttachment { attachment: Some(attachment), guard: self.guard() })
    }
}

impl FlowTable for GuardedDevice {
    fn level(&self, rule: &Rule) -> Result<u32> {
        self.call_table(|table| table.level(rule))
    }

    fn attach(&mut self, rule: &Rule) -> Result<FlowHandle> {
        Ok(self.guarded(self.call_table(|table| table.attach(rule))?))
    }

    fn check_admission(&self, rule: &Rule) -> Result<()> {
        self.call_table(|table| table.check_admission(rule))
    }

    fn admit(&mut self, rule: &Rule) -> Result<FlowHandle> {
        Ok(self.guarded(self.call_table(|table| table.admit(rule))?))
    }
}

impl Drop for GuardedDevice {
    fn drop(&mut self) {
        self.guard.drop_each(self.device.take());
    }
}

struct GuardedAttachment {
    attachment: Option<FlowHandle>,
    guard: Arc<Guard>,
}

impl Drop for GuardedAttachment {
    fn drop(&mut self) {
        self.guard.drop_each(self.attachment.take());
    }
}
