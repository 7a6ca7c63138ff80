//! The card's registers, and the commands that it takes through them. Each access leaves the guest.

use crate::driver::barrier;
use crate::driver::vfio::{Bar, PciDevice, Register};
use crate::header::MacAddr;
use crate::{Error, Result};

/// In BAR 0, each with a register every eight bytes.
pub(super) const INTERRUPT_MASKS: usize = 0x000;
pub(super) const TX_PRODUCERS: usize = 0x600;
pub(super) const RX_PRODUCERS: [usize; 2] = [0x800, 0xa00];
/// In BAR 1.
const REVISIONS: usize = 0x00;
const UPT_VERSIONS: usize = 0x08;
const CONFIG_ADDRESS: [usize; 2] = [0x10, 0x18];
const COMMAND: usize = 0x20;
const MAC: [usize; 2] = [0x28, 0x30];
const EVENTS: usize = 0x40;
/// Every register of either BAR is below this.
const END: usize = 0x1000;

#[derive(Clone, Copy)]
#[repr(u32)]
pub(super) enum Command {
    Activate = 0xcafe_0000,
    Quiesce = 0xcafe_0001,
    Reset = 0xcafe_0002,
    UpdateRxMode = 0xcafe_0003,
    UpdateVlanFilters = 0xcafe_0005,
    UpdateFeatures = 0xcafe_0009,
    GetStats = 0xf00d_0001,
    GetLink = 0xf00d_0002,
    GetMacLow = 0xf00d_0003,
    GetMacHigh = 0xf00d_0004,
}

#[derive(Clone)]
pub(super) struct Registers {
    queues: Bar,
    control: Bar,
}

fn at(bar: &Bar, offset: usize) -> Register<u32> {
    bar.register(offset).expect("the BAR has room for every register")
}

impl Registers {
    pub(super) fn map(pci: &PciDevice) -> Result<Self> {
        let (queues, control) = (pci.map_bar(0)?, pci.map_bar(1)?);
        queues.register::<u32>(END - 4).and(control.register::<u32>(END - 4))?;
        Ok(Self { queues, control })
    }

    /// Chooses the first revision of the interface.
    pub(super) fn choose_revision(&self) -> Result<()> {
        for versions in [REVISIONS, UPT_VERSIONS].map(|offset| at(&self.control, offset)) {
            if versions.read() & 1 == 0 {
                return Err(Error::runtime("the card does not offer revision 1 of vmxnet3")
                    .with_remedy("leave it with Linux's driver, and use `net_af_xdp`"));
            }
            versions.write(1);
        }
        Ok(())
    }

    /// Whether it is QEMU's, which offers no later revision, and gives every frame to the first queue.
    pub(super) fn is_qemu(&self) -> bool {
        at(&self.control, REVISIONS).read() == 1
    }

    /// Stops the card, and has it forget its rings.
    pub(super) fn reset(&self) {
        self.command(Command::Quiesce);
        self.set_config_address(0);
        self.command(Command::Reset);
    }

    pub(super) fn has_gone(&self) -> bool {
        at(&self.control, REVISIONS).read() == u32::MAX
    }

    /// The card has done it, and seen all earlier writes, by the time that this returns.
    pub(super) fn command(&self, command: Command) -> u32 {
        let register = at(&self.control, COMMAND);
        barrier::to_device();
        register.write(command as u32);
        let result = register.read();
        barrier::from_device();
        result
    }

    pub(super) fn set_config_address(&self, address: u64) {
        self.write_pair(CONFIG_ADDRESS, address);
    }

    pub(super) fn permanent_address(&self) -> MacAddr {
        let words =
            [Command::GetMacLow, Command::GetMacHigh].map(|half| self.command(half).to_le_bytes());
        MacAddr(std::array::from_fn(|nth| words.as_flattened()[nth]))
    }

    pub(super) fn set_address(&self, MacAddr(address): MacAddr) {
        self.write_pair(
            MAC,
            u64::from_le_bytes(std::array::from_fn(|nth| *address.get(nth).unwrap_or(&0))),
        );
    }

    pub(super) fn acknowledge(&self, events: u32) {
        at(&self.control, EVENTS).write(events);
    }

    /// The `nth` of the registers of BAR 0 that begin at `first`.
    pub(super) fn of_queue(&self, first: usize, nth: usize) -> Register<u32> {
        at(&self.queues, first + 8 * nth)
    }

    fn write_pair(&self, [low, high]: [usize; 2], value: u64) {
        at(&self.control, low).write(value as u32);
        at(&self.control, high).write((value >> 32) as u32);
    }
}
